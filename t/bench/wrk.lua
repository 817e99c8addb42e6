-- One run of wrk.

local system = require("support.system")

local REPORT = [[
function done(summary, latency)
    local e = summary.errors
    print("result", summary.requests, summary.duration, e.status, e.connect + e.read + e.write + e.timeout,
        latency:percentile(50), latency:percentile(99))
end
]]

-- The requests are made beforehand, or wrk would be slower than what it measures.
local ADDRESSES = [[
math.randomseed(%d)
local requests = {}
function init()
    for n = 1, %d do
        local address = ("10.%%d.%%d.%%d"):format(n / 65536, n / 256 %% 256, n %% 256)
        requests[n] = ("GET %%s HTTP/1.1\r\nHost: x\r\nX-Real-IP: %%s\r\n\r\n"):format(wrk.path, address)
    end
end
function request()
    return requests[math.random(#requests)]
end
]]

local runs = 0

-- Options: connections and seconds; `pause_ms` between a connection's requests; `addresses` to draw from.
return function(nginx, path, options)
    runs = runs + 1
    local script = REPORT
    if options.pause_ms then
        script = script .. ("function delay() return %d end\n"):format(options.pause_ms)
    end
    if options.addresses then
        script = script .. ADDRESSES:format(runs, options.addresses)
    end
    local file, url = system.write(nginx.dir .. "/wrk.lua", script), system.quote(nginx:url(path))
    local output = system.run(("wrk -t1 -c%d -d%ds -s %s %s"):format(options.connections, options.seconds, file, url))
    local requests, micros, refused, broken, p50, p99 = output:match("result" .. ("%s+(%d+)"):rep(6))
    assert(tonumber(broken) == 0, output)
    return {
        requests = tonumber(requests),
        seconds = micros / 1e6,
        refused = tonumber(refused),
        p50 = p50 / 1000,
        p99 = p99 / 1000,
    }
end
