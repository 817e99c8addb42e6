-- What one shard of a store can decide, and what its failover costs.

local stores = require("support.stores")
local system = require("support.system")
local world = require("support.world")
local wrk = require("bench.wrk")

local FAILOVERS = 3
local DIRECTIVES = [[
ratelimitly_fail close;
ratelimitly_zone a bucket=a$http_x_real_ip rate=1000r/h;
ratelimitly_zone b bucket=b$http_x_real_ip rate=1000r/h;
ratelimitly_zone c bucket=c$http_x_real_ip rate=1000r/h;
ratelimitly_zone q bucket=q$http_x_real_ip quota=1000 period=day;
scope one   { ratelimitly zone=a; }
scope three { ratelimitly zone=a; ratelimitly zone=b; ratelimitly zone=c; }
scope quota { ratelimitly zone=q; }
]]

local function capacity(scope, copies)
    local redis, addresses = world.redis(), {}
    for i = 1, copies do
        addresses[i] = world.server({ store = redis.flag }).address
    end
    local peer = { key = world.keys.aes, protocol = 2, address = table.concat(addresses, " ") }
    local nginx = world.nginx({ directives = world.reach(peer) .. DIRECTIVES })
    local before = system.cpu_us(redis.process.pid)
    local run = wrk(nginx, "/" .. scope, { connections = 256, seconds = 5, addresses = 100000 })
    local seconds = (system.cpu_us(redis.process.pid) - before) / 1e6
    assert(run.refused == 0, "some requests got no decision")
    print(("| %s | %d | %.0f | %.0f |"):format(scope, copies, run.requests / run.seconds, run.requests / seconds))
    world.clean_up()
end

return function()
    print("\n| Zones | Copies | req/s | For a second of the store's processor |\n|---|---|---|---|")
    for _, scope in ipairs({ "one", "three", "quota" }) do
        capacity(scope, 1)
        capacity(scope, 2)
    end
    print("\n| Failover | Seconds | Past the rate | Past the quota |\n|---|---|---|---|")
    for _, case in ipairs({
        { "Sentinel, killed", stores.fail_over, stores.sentinels },
        { "Cluster, killed", stores.fail_over, stores.cluster },
        { "Sentinel, planned", stores.hand_over, stores.sentinels },
    }) do
        local title, cause, start = unpack(case)
        for _ = 1, FAILOVERS do
            local seconds, admitted = cause(start())
            local rate, quota = admitted[1] - stores.LIMIT, admitted[2] - stores.LIMIT
            print(("| %s | %.1f | %d | %d |"):format(title, seconds, rate, quota))
            world.clean_up()
        end
    end
end
