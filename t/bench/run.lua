-- `make bench`: this project beside no limiter, limit_req and Redis, interleaved in one nginx.
-- BENCH="rounds=5 seconds=2 connections=1,64,640 only=none,ours" changes what is run.

package.path = "t/?.lua;" .. package.path
local contenders = require("bench.contenders")
local system = require("support.system")
local world = require("support.world")

-- A run in which more requests than this got no real decision does not count.
local MAX_UNDECIDED = 0.0001
local MAX_ATTEMPTS = 3

local settings = { rounds = "15", seconds = "1", connections = "1,64,640", only = "" }
for _, argument in ipairs(arg) do
    local name, value = argument:match("^(%w+)=(.*)")
    settings[assert(settings[name] and name, "unknown setting: " .. argument)] = value
end

local WRK_SCRIPT = [[
function done(summary, latency)
    local e = summary.errors
    print("result", summary.requests, summary.duration, e.connect + e.read + e.write + e.status + e.timeout,
        latency:percentile(50), latency:percentile(99))
end
]]

local function measure(nginx, name, connections, seconds)
    local worker, script = nginx:workers()[1], system.write(nginx.dir .. "/wrk.lua", WRK_SCRIPT)
    local before = system.cpu_us(worker)
    local output =
        system.run(("wrk -t1 -c%d -d%ds -s %s %s"):format(connections, seconds, script, nginx:url("/" .. name)))
    local requests, micros, failed, p50, p99 = output:match("result" .. ("%s+(%d+)"):rep(5))
    return {
        rate = requests / micros * 1e6,
        p50 = p50 / 1000,
        p99 = p99 / 1000,
        cpu = (system.cpu_us(worker) - before) / requests,
        undecided = failed / requests,
    }
end

local function counted_run(nginx, name, connections)
    for attempt = 1, MAX_ATTEMPTS do
        local run = measure(nginx, name, connections, settings.seconds)
        if run.undecided <= MAX_UNDECIDED then
            run.discarded = attempt - 1
            return run
        end
        print(("(a run of %s does not count: %.3f%% got no decision)"):format(name, run.undecided * 100))
    end
    error(("%s got too few decisions in %d runs in a row"):format(name, MAX_ATTEMPTS))
end

-- The median, least and greatest of one figure.
local function spread(runs, figure)
    local values = {}
    for i, run in ipairs(runs) do
        values[i] = run[figure]
    end
    table.sort(values)
    return (values[math.ceil(#values / 2)] + values[math.floor(#values / 2) + 1]) / 2, values[1], values[#values]
end

local function print_table(connections, chosen, runs)
    print(("\n### Connections: %d\n"):format(connections))
    print("| | req/s (least to most) | p50 ms | p99 ms | nginx CPU us/req | no decision | runs discarded |")
    print("|---|---|---|---|---|---|---|")
    for _, contender in ipairs(chosen) do
        local own = runs[contender.name]
        local rates = ("%.0f (%.0f to %.0f)"):format(spread(own, "rate"))
        local p50, p99, cpu = spread(own, "p50"), spread(own, "p99"), spread(own, "cpu")
        local worst, discarded = select(3, spread(own, "undecided")), 0
        for _, run in ipairs(own) do
            discarded = discarded + run.discarded
        end
        local row = "| %s | %s | %.3f | %.3f | %.1f | %.4f%% | %d |"
        print(row:format(contender.title, rates, p50, p99, cpu, worst * 100, discarded))
    end
    print("\n| Median ratio | req/s (least to most) | p50 | p99 | nginx CPU |\n|---|---|---|---|---|")
    for _, pair in ipairs(contenders.ratios) do
        local cells = {}
        for i, figure in ipairs(runs[pair[1]] and runs[pair[2]] and { "rate", "p50", "p99", "cpu" } or {}) do
            -- Taken within each round, so that a machine that drifts in speed cancels out.
            local ratios = {}
            for round, run in ipairs(runs[pair[1]]) do
                ratios[round] = { ratio = run[figure] / runs[pair[2]][round][figure] }
            end
            cells[i] = (figure == "rate" and "%.2f (%.2f to %.2f)" or "%.2f"):format(spread(ratios, "ratio"))
        end
        if #cells > 0 then
            print(("| %s | %s |"):format(pair[3], table.concat(cells, " | ")))
        end
    end
    io.stdout:flush()
end

local function main()
    local nginx, chosen = contenders.start(), {}
    for _, contender in ipairs(contenders.list) do
        if settings.only == "" or ("," .. settings.only .. ","):find("," .. contender.name .. ",", 1, true) then
            table.insert(chosen, contender)
            -- Warms the JIT and the pools.
            measure(nginx, contender.name, 64, 1)
        end
    end
    local machine = system.read("/proc/cpuinfo"):match("model name%s*: ([^\n]+)") or "unknown processor"
    local cores = system.run("nproc"):match("%d+")
    print(("%s, %s cores; %s rounds of %s s"):format(machine, cores, settings.rounds, settings.seconds))

    for connections in settings.connections:gmatch("%d+") do
        local runs = {}
        for round = 1, tonumber(settings.rounds) do
            for turn = 1, #chosen do
                -- Every other round runs backwards, so that nobody always follows the same contender.
                local contender = chosen[round % 2 == 1 and turn or #chosen + 1 - turn]
                runs[contender.name] = runs[contender.name] or {}
                runs[contender.name][round] = counted_run(nginx, contender.name, connections)
            end
        end
        print_table(connections, chosen, runs)
    end
end

local ok, err = xpcall(main, debug.traceback)
world.clean_up()
assert(ok, err)
