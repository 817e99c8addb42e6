-- Sends the same traffic through each gateway's own limiter and through ours.
local gateways = require("support.gateways")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local join = gateways.join

local RULES = {
    { key = "$http_x_team", count = "${http_x_count ?? 2}", time_window = 86400, header_prefix = "Team" },
    { key = "$remote_addr", count = 100, time_window = 86400 },
}

local CASES = {
    [gateways.kong] = {
        { day = 2 },
        { day = 2, month = 9, limit_by = "credential" },
        { day = 2, limit_by = "ip", error_code = 503, error_message = "Slow <down>" },
        { day = 2, limit_by = "service", hide_client_headers = true },
        { day = 2, limit_by = "header", header_name = "X-Team" },
        { day = 2, limit_by = "path", path = "/{{route}}/here" },
    },
    [gateways.apisix] = {
        { count = 2, time_window = 86400 },
        { count = 2, time_window = 86400, key = "consumer_name", rejected_code = 429, rejected_msg = "Slow <down>" },
        { count = 2, time_window = 86400, key_type = "var_combination", key = "$http_x_team $http_apikey" },
        { count = 2, time_window = 86400, key_type = "constant", key = "all", show_limit_quota_header = false },
        { count = "$http_x_count", time_window = 86400, key = "http_x_team" },
        { count = 2, time_window = 86400, group = "{{route}}" },
        { rules = RULES },
    },
}

-- Each is a path, headers and a source address.
local TRAFFIC = {
    { "/here", { apikey = "alice1", ["X-Team"] = "red", ["X-Count"] = 2 } },
    { "/here", { apikey = "alice1", ["X-Team"] = "red", ["X-Count"] = 2 }, "127.0.0.2" },
    { "/here", { apikey = "alice1", ["X-Team"] = "red", ["X-Count"] = 2 } },
    { "/there", { apikey = "bob1", ["X-Team"] = "blue", ["X-Count"] = "many" } },
    { "/there", { apikey = "bob1", Accept = "text/html" }, "127.0.0.2" },
    { "/there", { apikey = "bob1", Accept = "text/html" }, "127.0.0.2" },
    { "/here", { apikey = "alice1", ["X-Team"] = "red", ["X-Count"] = 2, Accept = "application/xml" } },
    { "/here", {} },
}

-- What must be the same. Reset times differ, because our windows are not the calendar's.
local function shape(response)
    local names, figures = tablex.keys(response.headers), {}
    for name, value in pairs(response.headers) do
        figures[name] = (name:find("limit") and not name:find("reset") or name == "content-type") and value or nil
    end
    table.sort(names)
    return { response.status, response.body:gsub(("%x"):rep(32), "REQUEST ID"), names, figures }
end

local function on_route(name, fields)
    return tablex.map(function(value)
        return type(value) == "string" and system.fill(value, { route = name }) or tablex.deepcopy(value)
    end, fields)
end

for _, gateway in ipairs(gateways.both) do
    describe(("in %s, %s and ratelimitly give the same"):format(gateway.name, gateway.own), function()
        after_each(world.clean_up)

        it("statuses, bodies, header names, limits and remainders", function()
            local connection, routes = gateways.reach(world.server()), {}
            for i, fields in ipairs(CASES[gateway]) do
                routes["own" .. i] = { auth = true, [gateway.own] = on_route("own" .. i, fields) }
                routes["ours" .. i] = { auth = true, ratelimitly = join(connection, on_route("ours" .. i, fields)) }
            end
            local node = gateway.start(routes):allow_log("failed to get rate limit rules", "ratelimitly: invalid")
            local refusals = {}
            for step, request in ipairs(TRAFFIC) do
                for i in ipairs(CASES[gateway]) do
                    local own = node:get("/own" .. i .. request[1], request[2], request[3])
                    local ours = node:get("/ours" .. i .. request[1], request[2], request[3])
                    assert.same(shape(own), shape(ours), ("case %d, request %d"):format(i, step))
                    refusals[i] = refusals[i] or own.status == 429 or own.status == 503 or nil
                end
                -- Kong's limiter counts a request a little later, in a timer, and nothing shows when.
                system.sleep(0.3)
            end
            assert.equal(#CASES[gateway], tablex.size(refusals))
        end)

        it("response in an outage, whichever the setting", function()
            local silent, routes = gateways.reach(world.responder({ script = "" }), "5ms"), {}
            for _, tolerant in ipairs({ true, false }) do
                local fields = join(gateway.daily(1), { [gateway.tolerance] = tolerant })
                routes["own" .. tostring(tolerant)] =
                    { [gateway.own] = join(fields, gateway.on_redis(system.free_port())) }
                routes["ours" .. tostring(tolerant)] = { ratelimitly = join(fields, silent) }
            end
            local node = gateway.start(routes):allow_log("[Cc]onnection refused", "ratelimitly: timeout")
            for tolerant, status in pairs({ ["true"] = 200, ["false"] = 500 }) do
                local ours = node:get("/ours" .. tolerant)
                assert.equal(status, ours.status)
                assert.same(shape(node:get("/own" .. tolerant)), shape(ours))
            end
        end)
    end)
end

describe("with calendar, Kong's rate-limiting and ratelimitly give the same statuses and headers", function()
    after_each(world.clean_up)

    local function figures(response)
        local found = { status = response.status }
        for name, value in pairs(response.headers) do
            found[name] = (name:find("limit") or name == "retry-after") and value or nil
        end
        return found
    end

    for name, case in pairs({
        ["a minute, in the middle of a year"] = {
            ends = "2030-03-10 12:31",
            { minute = 2 },
            { minute = 2, day = 3 },
            { year = 2 },
            { minute = 2, year = 3 },
        },
        ["a month"] = {
            ends = "2030-12-01",
            { hour = 2 },
            { day = 2 },
            { month = 2 },
            { day = 2, month = 2, year = 3 },
        },
        ["a year"] = { ends = "2031-01-01", { year = 2 }, { day = 1, year = 2 } },
    }) do
        it("across the end of " .. name, function()
            local ends = math.floor(system.now()) + 14
            local offset = tonumber(system.run("date -u +%s -d " .. system.quote(case.ends))) - ends
            local env = system.fake_clock(("FAKETIME=%+d"):format(offset))
            local connection, routes = gateways.reach(world.server({ env = env })), {}
            for i, fields in ipairs(case) do
                routes["own" .. i] = { ["rate-limiting"] = fields }
                routes["ours" .. i] = { ratelimitly = join(connection, fields, { calendar = true }) }
            end
            local conf = "nginx_main_env = FAKETIME; env DONT_FAKE_MONOTONIC"
            local node, seen = gateways.kong.start(routes, { env = env, conf = conf }), {}
            assert(system.now() < ends - 3, "Kong took too long to start")
            for second = -3, 2 do
                system.sleep(ends + second + 0.3 - system.now())
                for i in ipairs(case) do
                    local own = figures(node:get("/own" .. i))
                    -- Kong counts every month down from 30 days, though its count lasts all December.
                    if case[i].month and not case[i].year and second >= 0 then
                        own["ratelimit-reset"] = tostring(own["ratelimit-reset"] + 86400)
                        own["retry-after"] = own["retry-after"] and own["ratelimit-reset"]
                    end
                    assert.same(own, figures(node:get("/ours" .. i)), ("case %d, second %d"):format(i, second))
                    seen[#seen + 1] = i == 1 and own.status or nil
                end
            end
            assert.same({ 200, 200, 429, 200, 200, 429 }, seen)
        end)
    end
end)

describe("APISIX's ai-rate-limiting and ratelimitly", function()
    after_each(world.clean_up)

    it("refuse the same calls, streamed or not", function()
        local routes, stores = {}, { server = gateways.reach(world.server()), embedded = { server = "embedded" } }
        local limits = { 399, 400, 401, 800, 1000, 1201 }
        for _, limit in ipairs(limits) do
            local window = 30 * 86400
            routes["own" .. limit] = { ai = "openai", ["ai-rate-limiting"] = { limit = limit, time_window = window } }
            for name, connection in pairs(stores) do
                local fields = { count = limit, time_window = window, cost_from = "ai" }
                routes[name .. limit] = { ai = "openai", ratelimitly = join(connection, fields) }
            end
        end
        local node = gateways.apisix.start(routes)
        local function calls(path)
            local found = {}
            for i = 1, 6 do
                found[i] = gateways.chat(node, path, "tokens=400", i % 2 == 0 and { stream = true } or nil).status
                -- Its own limiter charges in a timer.
                system.sleep(0.05)
            end
            return found
        end
        for _, limit in ipairs(limits) do
            local own = calls("/own" .. limit)
            assert.same({ 200, 503 }, { own[math.ceil(limit / 400)], own[math.ceil(limit / 400) + 1] })
            assert.same({ own, own }, { calls("/server" .. limit), calls("/embedded" .. limit) }, limit)
        end
    end)
end)
