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
