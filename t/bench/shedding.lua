-- What a real backend with a bounded pool goes on serving under open-loop load, with and without protection.

local lines = require("bench.lines")
local system = require("support.system")
local tablex = require("pl.tablex")
local traffic = require("support.traffic")
local world = require("support.world")

local CHART = "docs/shedding.svg"
local CAPACITY, LOADS = 200, { 0.5, 0.8, 1.1, 1.5, 2, 3, 5 }
-- Runs that go on at once, each with its own backend.
local AT_ONCE = 4

local DIRECTIVES = [[
    ratelimitly_tracker backend service=shop;
    ratelimitly_guard   brisk   tracker=backend threshold=%dms %s;
    ratelimitly_guard   alive   tracker=backend threshold=2s %s;
    scope api      { ratelimitly guard=brisk; ratelimitly_report backend; }
    scope checkout { ratelimitly guard=alive; ratelimitly_report backend; }
    scope open     { }
]]

-- At 200 a second, 40 requests in progress take the threshold of 200 ms.
local CONTENDERS = {
    { label = "ratelimitly", colour = "#0969da", path = "/api" },
    { label = "limit_conn, tuned by hand", colour = "#bf8700", dashes = "6 6", path = "/open", most = 40 },
    { label = "shed=all", colour = "#8250df", path = "/api", guard = "shed=all" },
    { label = "No protection", colour = "#8c959f", path = "/open" },
}

local function plain(rate, more)
    return tablex.update({ path = "/api", rate = rate }, more or {})
end

local LATE = { 0.08, 0.04, 0, 5 }
local SMALL = { pool = 4, service = 0.1, spread = 0, threshold = 200 }

-- Each is judged by its first clients.
local CASES = {
    { "1.5 times capacity", "goodput", { clients = { plain(300) } } },
    { "3 times capacity", "goodput", { clients = { plain(600) } } },
    { "5 times capacity", "goodput", { clients = { plain(1000) } } },
    { "Capacity halves", "goodput", { clients = { plain(160) }, service = LATE, threshold = 200, from = 8 } },
    { "A twentieth instant", "goodput", { clients = { plain(570), plain(30, { path = "/api?cheap" }) } } },
    {
        "The important of two classes",
        "served",
        tablex.update({ clients = { plain(20, { path = "/checkout" }), plain(100) }, from = 8 }, SMALL),
    },
    { "From 3 s after a spike", "served", { clients = { plain({ 100, 1000, 2, 5 }) }, from = 8, seconds = 15 } },
    {
        "From 3 s after a slowdown",
        "served",
        { clients = { plain(100) }, service = { 0.04, 0.5, 2, 5 }, from = 8, seconds = 15 },
    },
    { "Healthy, 80% busy", "served", { clients = { plain(160) } } },
    { "Healthy, a long tail", "served", { clients = { plain(400) }, pool = 64, spread = 1.2, patience = 30 } },
    {
        "Healthy, 200 slow readers and 200 idle streams",
        "served",
        {
            clients = {
                plain(100),
                plain(20, { path = "/api?big", stays = 10 }),
                plain(20, { path = "/api?stream", stays = 10 }),
            },
        },
    },
    { "The median at the threshold", "served", { clients = { plain(200) }, pool = 256, service = 0.165, spread = 1 } },
    {
        "A quiet tenant under fair",
        "served",
        {
            clients = { plain(20, { path = "/api?who=quiet" }), plain(1000, { path = "/api?who=loud" }) },
            guard = "fair=$arg_who",
        },
    },
}

local function begin(plan)
    local guard, limit = plan.guard or "", plan.most and "limit_conn backend " .. plan.most .. ";"
    local directives = DIRECTIVES:format(plan.threshold or 100, guard, guard == "shed=all" and guard or "")
    local site = traffic.start({
        directives = world.reach(world.server({ key = world.keygen() }), "standard") .. directives,
        http = "limit_conn_zone $server_port zone=backend:1m; limit_conn_log_level info;",
        server = limit,
    }, plan.hosts)
    for _, host in ipairs(site.hosts) do
        host:allow_log("ratelimitly: timeout")
    end
    return site:begin(tablex.update({ seconds = 35, from = 5 }, plan))
end

-- Returns the results of each plan's first clients.
local function run(plans)
    local results = {}
    for first = 1, #plans, AT_ONCE do
        for _, site in ipairs(tablex.imap(begin, tablex.sub(plans, first, first + AT_ONCE - 1))) do
            table.insert(results, site:results()[1])
        end
        world.clean_up()
    end
    return results
end

local function print_row(label, results, cell)
    print(("| %s | %s |"):format(label, table.concat(tablex.imap(cell, results), " | ")))
end

local function with_p99(result, threshold_ms)
    local p99 = result.p99 < math.huge and ("%.1f"):format(result.p99 * 1000 / threshold_ms) or "-"
    return ("%.2f (%s)"):format(result.goodput, p99)
end

local function compare(label, rate, more)
    local results = run(tablex.imap(function(contender)
        local plan = { clients = { plain(rate, { path = contender.path }) }, threshold = 200 }
        return tablex.update(tablex.update(plan, more), { guard = contender.guard, most = contender.most })
    end, CONTENDERS))
    print_row(label, results, function(result)
        return with_p99(result, 200)
    end)
    return results
end

local function sweep(draws)
    print_row("Load: goodput (p99 to the threshold)", CONTENDERS, function(contender)
        return contender.label
    end)
    print("|---|---|---|---|---|")
    local drawn = tablex.deepcopy(CONTENDERS)
    for i, load in ipairs(LOADS) do
        for j, result in ipairs(compare(load, load * CAPACITY, {})) do
            drawn[j].values = drawn[j].values or {}
            drawn[j].values[i] = result.goodput
        end
    end
    compare("1.5, and then the capacity halves", 1.5 * CAPACITY, { service = LATE, from = 8 })
    if draws then
        local title = "Requests served in time, as a share of the backend's capacity"
        system.write(CHART, lines(title, "Load, in times that capacity", LOADS, drawn))
    end
end

local function cases()
    print("\n| Case | One host | Three hosts |\n|---|---|---|")
    local plans = {}
    for _, case in ipairs(CASES) do
        table.insert(plans, tablex.update({ hosts = 1 }, case[3]))
        table.insert(plans, tablex.update({ hosts = 3 }, case[3]))
    end
    local results = run(plans)
    for i, case in ipairs(CASES) do
        print_row(case[1] .. ": " .. case[2], { results[2 * i - 1], results[2 * i] }, function(result)
            return case[2] == "served" and ("%.3f"):format(result.served) or with_p99(result, case[3].threshold or 100)
        end)
    end
end

return function(draws)
    print()
    sweep(draws)
    cases()
end
