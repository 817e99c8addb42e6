-- What only the Kong plugin does. `make gateways` runs it in a real Kong.
local gateways = require("support.gateways")
local world = require("support.world")

local join, kong, statuses = gateways.join, gateways.kong, gateways.statuses

describe("the Kong plugin", function()
    local server, connection

    local function ours(fields)
        return { ratelimitly = join(connection, fields) }
    end

    before_each(function()
        server = world.server()
        connection = gateways.reach(server)
    end)

    after_each(world.clean_up)

    it("counts by each limit_by, and by the address where the request has no such thing", function()
        local function by(kind, more)
            return join(ours({ day = 1, limit_by = kind, header_name = "X-Team", path = "/path/here" }), more or {})
        end
        local node = kong.start({
            consumer = by("consumer", { auth = true }),
            credential = by("credential", { auth = true }),
            anonymous = by("consumer"),
            ip = by("ip"),
            service = by("service"),
            header = by("header"),
            path = by("path"),
        })
        local long = ("x"):rep(4000)
        for i, step in ipairs({
            { 200, "/consumer", { apikey = "alice1" } },
            { 429, "/consumer", { apikey = "alice2" } },
            { 200, "/consumer", { apikey = "bob1" } },
            { 200, "/credential", { apikey = "alice1" } },
            { 200, "/credential", { apikey = "alice2" } },
            { 429, "/credential", { apikey = "alice2" }, "127.0.0.2" },
            { 200, "/anonymous" },
            { 429, "/anonymous" },
            { 200, "/anonymous", nil, "127.0.0.2" },
            { 200, "/ip" },
            { 429, "/ip", { ["X-Forwarded-For"] = "192.0.2.1" } },
            { 200, "/ip", nil, "127.0.0.2" },
            { 200, "/service" },
            { 429, "/service", nil, "127.0.0.2" },
            { 200, "/header", { ["X-Team"] = "red" } },
            { 429, "/header", { ["X-Team"] = "red" }, "127.0.0.2" },
            { 200, "/header", { ["X-Team"] = "127.0.0.1" } },
            { 200, "/header" },
            { 429, "/header" },
            { 200, "/header", { ["X-Team"] = long .. 1 } },
            { 429, "/header", { ["X-Team"] = long .. 1 } },
            { 200, "/header", { ["X-Team"] = long .. 2 } },
            { 200, "/path/here" },
            { 429, "/path/here", nil, "127.0.0.2" },
            { 200, "/path/there" },
            { 200, "/path/there", nil, "127.0.0.2" },
        }) do
            assert.equal(step[1], node:get(step[2], step[3], step[4]).status, "step " .. i)
        end
    end)

    it("tells every period's quota, the tightest one's, and the wait", function()
        local node = kong.start({ a = ours({ hour = 2, day = 2, month = 30 }) })
        local function quota()
            local headers = node:get("/a").headers
            return {
                hour = headers["x-ratelimit-remaining-hour"] .. " of " .. headers["x-ratelimit-limit-hour"],
                month = headers["x-ratelimit-remaining-month"] .. " of " .. headers["x-ratelimit-limit-month"],
                tightest = headers["ratelimit-remaining"] .. " of " .. headers["ratelimit-limit"],
                reset = headers["ratelimit-reset"],
                wait = headers["retry-after"],
            }
        end
        assert.same({ hour = "1 of 2", month = "29 of 30", tightest = "1 of 2", reset = "43200" }, quota())
        assert.same({ hour = "0 of 2", month = "28 of 30", tightest = "0 of 2", reset = "86400" }, quota())
        assert.same(
            { hour = "0 of 2", month = "28 of 30", tightest = "0 of 2", reset = "43200", wait = "43200" },
            quota()
        )
    end)

    it("refuses with error_code and error_message, and can hide its headers", function()
        local fields = { day = 1, error_code = 418, error_message = "enough", hide_client_headers = true }
        local node = kong.start({ a = ours(fields) })
        assert.is_nil(node:get("/a").headers["ratelimit-limit"])
        local refusal = node:get("/a")
        assert.same({ 418 }, { refusal.status, refusal.headers["retry-after"] })
        assert.matches("enough", refusal.body)
    end)

    it("shares a global instance's count among the routes that have none of their own", function()
        local node = kong.start(
            { a = {}, b = {}, own = ours({ day = 2 }) },
            { global = ours({ day = 2, limit_by = "ip" }) }
        )
        assert.equal("200", statuses(node, 1, "/a", nil, "127.0.0.2"))
        assert.equal("200 429", statuses(node, 2, "/b", nil, "127.0.0.2"))
        assert.equal("200 200 429", statuses(node, 3, "/own", nil, "127.0.0.2"))
    end)

    it("names its buckets as it always will", function()
        kong.start({ a = {} }, { global = ours({ day = 9 }) }):get("/a", nil, "127.0.0.2")
        assert.equal(1, server:used("8:kong||||ip=127.0.0.2", "9r/24h"))
    end)

    it("refuses year, sync_rate, and a longer period with a lower limit", function()
        local node = kong.start({})
        assert.is_nil(node:problem_with(ours({ day = 1, sync_rate = -1 }).ratelimitly))
        for pattern, fields in pairs({
            ["year.*the longest window is month"] = { day = 1, year = 5 },
            ["sync_rate.*lease and credit"] = { day = 1, sync_rate = 0.1 },
            ["the limit for day cannot be lower than the limit for minute"] = { minute = 5, day = 1 },
        }) do
            assert.matches(pattern, node:problem_with(ours(fields).ratelimitly))
        end
    end)
end)
