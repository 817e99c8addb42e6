-- `make bench`: this project beside limit_req and Redis, on loopback and behind a relay.
-- BENCH="rounds=5 seconds=1 connections=1 only=redis,ours,exactness,memory,shard,replay,instructions,shedding"
-- changes what is run.
-- Only a run with no settings draws the charts, and one of the shedding alone draws its own.

package.path = "t/?.lua;" .. package.path
local chart = require("bench.chart")
local contenders = require("bench.contenders")
local exactness = require("bench.exactness")
local instructions = require("bench.instructions")
local memory = require("bench.memory")
local replay = require("bench.replay")
local shard = require("bench.shard")
local shedding = require("bench.shedding")
local speed = require("bench.speed")
local system = require("support.system")
local world = require("support.world")

local CHART = "docs/performance.svg"
local HEAD = [[
| | Round trip | req/s | To limit_req | To Redis | p50 ms | p99 ms | p99 to Redis | nginx CPU µs | Requests a datagram |
|---|---|---|---|---|---|---|---|---|---|]]

io.stdout:setvbuf("line")

local settings = { rounds = 15, seconds = 2, connections = 64, only = "" }
for _, argument in ipairs(arg) do
    local name, value = argument:match("^(%w+)=(.*)")
    assert(settings[name or ""], "unknown setting: " .. argument)
    settings[name] = name == "only" and value or assert(tonumber(value), argument .. " is not a number")
end

local function is_chosen(name)
    return settings.only == "" or ("," .. settings.only .. ","):find("," .. name .. ",", 1, true)
end

local function ratio(format, own, figure, peer)
    return peer and peer ~= own and format:format(speed.spread(own, figure, peer)) or ""
end

local function row(contender, runs)
    local own, redis = runs[contender.name], runs[contender.redis_peer]
    local limit_req = not contender.paced and runs[contender.local_peer or "limit_req"]
    local per_datagram = speed.spread(own, "per_datagram")
    return "| "
        .. table.concat({
            contender.title,
            contender.far and contenders.ROUND_TRIP_MS .. " ms" or "",
            ("%.0f"):format(speed.spread(own, "rate")),
            ratio("%.2f (%.2f to %.2f)", own, "rate", limit_req),
            ratio("%.2f (%.2f to %.2f)", own, "rate", redis),
            ("%.2f"):format(speed.spread(own, "p50")),
            ("%.2f"):format(speed.spread(own, "p99")),
            ratio("%.2f", own, "p99", redis),
            ("%.1f"):format(speed.spread(own, "cpu")),
            per_datagram < math.huge and ("%.0f"):format(per_datagram) or "",
        }, " | ")
        .. " |"
end

local function draw(runs)
    local bars = {}
    for _, contender in ipairs(contenders.list) do
        if contender.charted then
            table.insert(bars, {
                group = contender.far and ("Servers %d ms away"):format(contenders.ROUND_TRIP_MS) or "On one host",
                label = contender.title,
                value = speed.spread(runs[contender.name], "rate", runs[contender.local_peer or "limit_req"]),
                ours = contender.title:find("^ratelimitly"),
            })
        end
    end
    system.write(CHART, chart("Requests a second, as a share of nginx's own limit_req", bars))
    print("\nThe chart is in " .. CHART)
end

local function main()
    local machine = system.read("/proc/cpuinfo"):match("model name%s*: ([^\n]+)") or "unknown processor"
    local heading = "%s, %s cores; %d rounds of %d s, %d connections\n"
    print(
        heading:format(
            machine,
            system.run("nproc"):match("%d+"),
            settings.rounds,
            settings.seconds,
            settings.connections
        )
    )

    local chosen = require("pl.tablex").filter(contenders.list, function(contender)
        return is_chosen(contender.name)
    end)
    contenders.start(chosen)
    local runs = speed.run(chosen, settings)
    print(HEAD)
    for _, contender in ipairs(chosen) do
        print(row(contender, runs))
    end
    if is_chosen("exactness") then
        print()
        exactness()
    end
    world.clean_up()
    if is_chosen("memory") then
        memory()
    end
    if is_chosen("shard") then
        shard()
    end
    if is_chosen("replay") then
        replay(math.min(settings.rounds, 3))
    end
    if is_chosen("instructions") then
        instructions(math.min(settings.rounds, 5))
    end
    if #arg == 0 then
        draw(runs)
    end
    if is_chosen("shedding") then
        shedding(#arg == 0 or settings.only == "shedding")
    end
end

local ok, err = xpcall(main, debug.traceback)
world.clean_up()
assert(ok, err)
