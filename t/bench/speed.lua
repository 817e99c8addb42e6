-- Runs contenders in turn, and takes medians of their figures and ratios.

local system = require("support.system")
local wrk = require("bench.wrk")

-- A run in which more requests than this got no real decision does not count.
local MAX_UNDECIDED = 0.0001
local MAX_ATTEMPTS = 3
local ADDRESSES = 100000
-- 64 connections then send about 5,000 requests a second.
local PACED = { connections = 64, pause_ms = 12, addresses = ADDRESSES }

local _M = {}

-- The datagrams that nginx has sent for decisions, and its requests that got none.
local function counters(nginx)
    local text, failures = nginx:get("/metrics").body, 0
    for count in text:gmatch("\nratelimitly_failures_total%S+ (%d+)") do
        failures = failures + count
    end
    local first = text:match("\nratelimitly_decision_duration_seconds_count (%d+)")
    return first + text:match("\nratelimitly_replays_total (%d+)"), failures
end

local function cpu_us(nginx)
    local sum = 0
    for _, worker in ipairs(nginx:workers()) do
        sum = sum + system.cpu_us(worker)
    end
    return sum
end

local function measure(contender, settings)
    local nginx = contender.nginx
    local datagrams_before, failures_before = counters(nginx)
    local cpu_before = cpu_us(nginx)
    local options = contender.paced and PACED
        or { connections = settings.connections, addresses = contender.spread and ADDRESSES }
    options.seconds = settings.seconds
    local run = wrk(nginx, "/" .. contender.name, options)
    run.cpu = (cpu_us(nginx) - cpu_before) / run.requests
    run.rate = run.requests / run.seconds

    local datagrams, failures = counters(nginx)
    run.per_datagram = run.requests / (datagrams - datagrams_before)
    run.undecided = (contender.refuses and failures - failures_before or run.refused) / run.requests
    return run
end

local function counted_run(contender, settings)
    for _ = 1, MAX_ATTEMPTS do
        local run = measure(contender, settings)
        if run.undecided <= MAX_UNDECIDED then
            return run
        end
        print(("(a run of %s does not count: %.3f%% got no decision)"):format(contender.name, run.undecided * 100))
    end
    error(("%s got too few decisions in %d runs in a row"):format(contender.name, MAX_ATTEMPTS))
end

-- Returns each contender's runs, by its name.
function _M.run(contenders, settings)
    local runs = {}
    for _, contender in ipairs(contenders) do
        -- Warms the JIT and the pools.
        measure(contender, settings)
        runs[contender.name] = {}
    end
    for round = 1, settings.rounds do
        for turn = 1, #contenders do
            -- Every other round runs backwards, so that nobody always follows the same contender.
            local contender = contenders[round % 2 == 1 and turn or #contenders + 1 - turn]
            runs[contender.name][round] = counted_run(contender, settings)
        end
    end
    return runs
end

-- The median, least and greatest of one figure. With `peer`, it is of the ratio within each round,
-- so that a machine that drifts in speed cancels out.
function _M.spread(runs, figure, peer)
    local values = {}
    for round, run in ipairs(runs) do
        values[round] = run[figure] / (peer and peer[round][figure] or 1)
    end
    table.sort(values)
    return (values[math.ceil(#values / 2)] + values[math.floor(#values / 2) + 1]) / 2, values[1], values[#values]
end

return _M
