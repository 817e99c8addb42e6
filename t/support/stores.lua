-- Stores that outlive a node, and a steady load on two nginx and two copies in front of one.

local fleets = require("support.fleet")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local _M = { LIMIT = 12000 }

-- A primary and a replica under three Sentinels, which give it up after a second.
function _M.sentinels()
    local primary = world.redis()
    local replica = world.redis({ conf = "replicaof 127.0.0.1 " .. primary.port })
    replica:await("info replication", "master_link_status:up")
    local conf = "sentinel monitor main 127.0.0.1 %d 2\nsentinel down-after-milliseconds main 1000\n"
        .. "sentinel failover-timeout main 2000"
    local sentinels, addresses = {}, {}
    for i = 1, 3 do
        sentinels[i] = world.redis({ sentinel = true, conf = conf:format(primary.port) })
        addresses[i] = sentinels[i].address
    end
    for _, sentinel in ipairs(sentinels) do
        sentinel:await("info sentinel", "slaves=1,sentinels=3")
    end
    return {
        primary = primary,
        sentinels = sentinels,
        flag = ("--store redis+sentinel://%s/main"):format(table.concat(addresses, ",")),
    }
end

-- Three shards, which give up a node after a second. The URL names one that does not have our slot.
function _M.cluster()
    local nodes, bus = {}, {}
    for i = 1, 4 do
        bus[i] = system.free_port()
        nodes[i] = world.redis({ conf = "cluster-enabled yes\ncluster-node-timeout 1000\ncluster-port " .. bus[i] })
    end
    local seed, primary, replica = nodes[1], nodes[2], nodes[4]
    local ours = tonumber(seed:call("cluster keyslot ratelimitly"))
    for i, range in ipairs({ { 0, ours - 1 }, { ours, ours }, { ours + 1, 16383 } }) do
        nodes[i]:call(("cluster addslotsrange %d %d"):format(unpack(range)))
        nodes[i]:call("cluster set-config-epoch " .. i)
    end
    for i = 1, 3 do
        for other = i + 1, 4 do
            nodes[other]:call(("cluster meet 127.0.0.1 %d %d"):format(nodes[i].port, bus[i]))
        end
    end
    local id = primary:call("cluster myid"):match("%x+")
    replica:await("cluster nodes", id)
    replica:call("cluster replicate " .. id)
    replica:await("info replication", "master_link_status:up")
    for _, node in ipairs(nodes) do
        node:await("cluster info", "cluster_state:ok")
        node:await("cluster nodes", "slave " .. id)
    end
    return { primary = primary, seed = seed, flag = seed.flag }
end

-- Starts to move our slot from a cluster's primary to its seed. Returns a function that finishes that.
function _M.move_slot(cluster)
    local from, to = cluster.primary, cluster.seed
    local slot = tonumber(from:call("cluster keyslot ratelimitly"))
    local function set_slot(node, state, other)
        node:call(("cluster setslot %d %s %s"):format(slot, state, other:call("cluster myid"):match("%x+")))
    end
    set_slot(to, "importing", from)
    set_slot(from, "migrating", to)
    return function()
        while tonumber(from:call("cluster countkeysinslot " .. slot)) > 0 do
            local keys = from:call(("cluster getkeysinslot %d 500"):format(slot)):gsub("\n", " ")
            from:call(("migrate 127.0.0.1 %d '' 0 5000 keys %s"):format(to.port, keys))
        end
        set_slot(to, "node", to)
    end
end

-- A plain request and an operation take different ways through the store. The rate refills a token in 358 s.
local ZONES = ([[
    ratelimitly_fail close;
    ratelimitly_zone rate bucket=rate rate=%dr/1193h;
    ratelimitly_zone quota bucket=quota quota=%d period=month period_start=%s;
]]):format(_M.LIMIT, _M.LIMIT, os.date("!%Y-%m-%d", os.time() - 86400))

local SCRIPT = [[
local turn = 0
function delay() return %d end
function request()
    turn = turn + 1
    return wrk.format("GET", turn %% 2 == 0 and "/rate" or "/quota")
end
]]

local Load = {}
Load.__index = Load

-- Each zone gets up to 600 requests a second.
function _M.load(store, policy)
    local self = setmetatable({ fleet = fleets.start(ZONES, { store = store.flag, policy = policy }) }, Load)
    self:run(6, 10)
    self:await_more()
    return self
end

function Load:run(connections, pause_ms)
    self.senders = tablex.imap(function(host)
        local script = system.write(host.dir .. "/wrk.lua", SCRIPT:format(pause_ms))
        return world.spawn(("wrk -t1 -c%d -d300s -s %s %s"):format(connections, script, host:url("/")))
    end, self.fleet.hosts)
end

function Load:pause()
    for _, sender in ipairs(self.senders) do
        sender:stop()
    end
end

-- The requests with this outcome on both hosts, in one zone or in both.
function Load:count(outcome, zone)
    local sum, series =
        0, ('\nratelimitly_requests_total{scope="%s",outcome="%s"} (%%d+)'):format(zone or "%l+", outcome)
    for _, host in ipairs(self.fleet.hosts) do
        for count in host:scrape().body:gmatch(series) do
            sum = sum + count
        end
    end
    return sum
end

-- Those that got no decision.
function Load:undecided()
    return self:count("unavailable[%l_]*")
end

function Load:await_more(count)
    local goal = self:count("allowed") + (count or 100)
    system.await("more requests to be admitted", function()
        return self:count("allowed") >= goal
    end, 30)
end

-- Sends all it can until both zones are spent, and returns what each has admitted.
function Load:finish()
    self:pause()
    self:run(32, 0)
    system.await("both zones to be spent", function()
        system.sleep(0.1)
        return self:count("limited", "rate") > 100 and self:count("limited", "quota") > 100
    end, 90)
    self:pause()
    return { self:count("allowed", "rate"), self:count("allowed", "quota") }
end

-- Kills the store's primary under load. Returns the seconds until requests are admitted again, and
-- what each zone has admitted in the end.
function _M.fail_over(store)
    local load = _M.load(store, "standard unit=100ms")
    load.fleet:allow_log("ratelimitly: timeout", "ratelimitly: .* recovered", "ratelimitly: overload")
    local killed = system.now()
    store.primary.process:signal("KILL")
    system.sleep(0.3)
    load:await_more(1)
    return system.now() - killed, load:finish(), load
end

-- The same for a primary that lives, and that the Sentinels are told to replace.
-- The seconds are until they name another.
function _M.hand_over(store)
    local load = _M.load(store, "standard unit=100ms")
    load.fleet:allow_log("ratelimitly: timeout", "ratelimitly: .* recovered")
    local asked, sentinel = system.now(), store.sentinels[1]
    sentinel:call("sentinel failover main")
    system.await("another primary", function()
        return not sentinel:call("sentinel get-master-addr-by-name main"):find(store.primary.port)
    end)
    return system.now() - asked, load:finish(), load
end

return _M
