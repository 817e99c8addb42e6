-- `replay` beside the least that any tool does with a log: counting its addresses with awk.

local cjson = require("cjson")
local system = require("support.system")
local world = require("support.world")

local LIMITS = [[
ratelimitly_server embedded;
ratelimitly_zone per_ip bucket=ip:$ratelimitly_client rate=20r/m;
scope api { ratelimitly zone=per_ip; }
]]
local COMBINED = '%s - - [%s] "GET /api/items/%d?page=%d HTTP/1.1" 200 %d "-" '
    .. '"Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"\n'
local START, DAY = 1798502400, 86400

local CASES = {
    { lines = 1e6, clients = 1e5 },
    { lines = 1e6, clients = 1e5, gzip = true },
    { lines = 1e7, clients = 1e5 },
    { lines = 1e7, clients = 1e5, gzip = true },
    { lines = 1e7, clients = 1e6 },
}

-- A made-up day. Most clients send a few requests at a time, some come often, and now and then one scrapes.
local function write_log(path, lines, clients)
    math.randomseed(1)
    local file, client, left = assert(io.open(path, "w")), 0, 0
    for line = 0, lines - 1 do
        local share = line / lines
        local second = math.floor(DAY * (share + 0.09 * math.sin(share * 2 * math.pi)))
        if left == 0 then
            client, left = math.floor(clients * math.random() ^ 1.5), math.ceil(math.random() ^ -0.28 * 2) - 2
        end
        left = math.max(left - 1, 0)
        local hour = math.floor(second / 3600)
        local who = hour % 7 == 3 and math.random() < hour / 200 and clients + hour or client
        local address = ("10.%d.%d.%d"):format(who / 65536, who / 256 % 256, who % 256)
        local time = os.date("!%d/%b/%Y:%H:%M:%S +0000", START + second)
        file:write(COMBINED:format(address, time, math.random(99999), math.random(9), math.random(9999)))
    end
    file:close()
end

-- Returns its seconds, the most memory that it held, and its output.
local function measure(command)
    local began, most_kb, process = system.now(), 0, world.spawn(command)
    while process:alive() do
        most_kb = tonumber((system.read("/proc/" .. process.pid .. "/status") or ""):match("VmHWM:%s*(%d+)")) or most_kb
        system.sleep(0.005)
    end
    return system.now() - began, most_kb, process:output()
end

local function row(case, dir, rounds)
    local log, runs = dir .. (case.gzip and "/log.gz" or "/log"), {}
    for round = 1, rounds do
        local awk = measure("sh -c " .. system.quote(("zcat -f %s | awk '{n[$1]++}'"):format(log)))
        local seconds, kb, json = measure(("ratelimitly replay %s/limits.conf --scope api --json %s"):format(dir, log))
        local report = cjson.decode(json)
        assert(report.requests == case.lines, json)
        runs[round] = { ratio = awk / seconds, seconds = seconds, kb = kb, clients = report.zones.per_ip.clients }
    end
    table.sort(runs, function(a, b)
        return a.ratio < b.ratio
    end)
    local median = runs[math.ceil(rounds / 2)]
    return ("| %d, %s | %d | %.2f (%.2f to %.2f) | %.1f | %.0f |"):format(
        case.lines,
        case.gzip and "gzipped" or "plain",
        median.clients,
        median.ratio,
        runs[1].ratio,
        runs[rounds].ratio,
        median.seconds,
        median.kb / 1024
    )
end

return function(rounds)
    print("\n| Lines | Clients | Speed to awk's | Seconds | Most memory, MB |\n|---|---|---|---|---|")
    local dir = world.dir()
    system.write(dir .. "/limits.conf", LIMITS)
    for _, case in ipairs(CASES) do
        if case.gzip then
            system.run(("gzip -f %s/log"):format(dir))
        else
            write_log(dir .. "/log", case.lines, case.clients)
        end
        print(row(case, dir, rounds))
    end
    world.clean_up()
end
