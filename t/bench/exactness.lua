-- What two workers behind the relay admit, beside what an exact token bucket would.

local contenders = require("bench.contenders")
local world = require("support.world")
local wrk = require("bench.wrk")

local DIRECTIVES = [[
ratelimitly_fail close;
ratelimitly_zone lease bucket=lease rate=${arg_limit}r/s lease=1s;
ratelimitly_zone cache bucket=cache rate=${arg_limit}r/s cache=1s;
scope lease { ratelimitly zone=lease; }
scope cache { ratelimitly zone=cache; }
]]

local LOAD = { connections = 256, pause_ms = 50, seconds = 10 }

local function offer(nginx, setting, limit)
    local run = wrk(nginx, ("/%s?limit=%d"):format(setting, limit), LOAD)
    local exact = math.min(run.requests, limit * (1 + run.seconds))
    local line =
        "Two workers under `%s`, offered %.2f times a limit of %d a second: %.3f of an exact limiter's, %d refused."
    local offered = run.requests / run.seconds
    print(line:format(setting, offered / limit, limit, (run.requests - run.refused) / exact, run.refused))
end

return function()
    local relay = world.relay(world.server({ key = world.keygen() }), contenders.ROUND_TRIP_MS)
    local nginx = world.nginx({ workers = 2, directives = world.reach(relay, "standard") .. DIRECTIVES })
    nginx:allow_log("ratelimitly: limited")
    for _, setting in ipairs({ "lease", "cache" }) do
        offer(nginx, setting, 1000)
        -- wrk waits for each answer, so what it offers depends on how many requests wait.
        local unlimited = wrk(nginx, ("/%s?limit=100000000"):format(setting), LOAD)
        offer(nginx, setting, unlimited.requests / unlimited.seconds / 0.8)
    end
end
