-- Final costs in both plugins. Under `make gateways`, each gateway's own `ai-proxy` calls the model.
local gateways = require("support.gateways")
local system = require("support.system")
local world = require("support.world")

local STREAM, chat, join = gateways.STREAM, gateways.chat, gateways.join
local LIMIT = 10000
-- About the estimate of a request, which each gateway spells in its own way.
local PROMPT = 35

-- A word may be split between two chunks of the response.
local function read_words(tcp, count)
    repeat
        local header = assert(tcp:receive())
    until header == ""
    local body = ""
    while select(2, body:gsub("01234567", "")) < count do
        body = body .. assert(tcp:receive(tonumber(assert(tcp:receive()), 16)))
        tcp:receive()
    end
end

for _, gateway in ipairs(gateways.both) do
    local UNUSABLE = ('ratelimitly_unusable_final_costs_total{zone="%s"}'):format(
        gateway == gateways.kong and "month" or "count"
    )

    -- So long a window that nothing refills meanwhile.
    local function route(fields, provider)
        local limit = gateway == gateways.kong and { month = LIMIT } or { count = LIMIT, time_window = 30 * 86400 }
        return { ai = provider, ratelimitly = join({ server = "embedded" }, limit, fields) }
    end

    -- Waits until the node's one bucket has used so many tokens.
    local function await_used(node, tokens, give_or_take)
        local used
        pcall(system.await, "the final cost", function()
            local _, zones = node:top()
            used = tonumber(gateways.control(node, "peek --id " .. select(2, next(zones))[1].id):match("used +(%d+)"))
            return math.abs((used or 0) - tokens) <= (give_or_take or 0)
        end, 5)
        assert.near(tokens, used or 0, give_or_take or 0)
    end

    local function start(fields, provider)
        local options = { workers = 2, hook = "resty.ratelimitly.client" }
        return gateway.start({ a = route(fields, provider) }, options)
    end

    describe("the " .. gateway.name .. " plugin", function()
        after_each(world.clean_up)

        for _, provider in ipairs({ "openai", gateway == gateways.kong and "anthropic" or nil }) do
            local path = "/a/" .. provider

            it("charges the tokens that " .. provider .. " states, streamed or not", function()
                local node = start({ cost_from = "ai" }, provider)
                assert.equal(200, chat(node, path, "tokens=400").status)
                await_used(node, 400)
                assert.matches(
                    "01234567.*%[DONE%]",
                    chat(node, path, "tokens=1234", STREAM).body:gsub("message_stop", "[DONE]")
                )
                await_used(node, 1634)
                assert.is_nil(node:metric(UNUSABLE))
            end)

            it("charges a client that leaves a stream of " .. provider .. " for what it has read", function()
                local node = start({ cost_from = "ai", cost = 50, refund = true }, provider)
                node:allow_log("stream stated no usage")
                local connection = gateways.start_chat(node, path, "words=500&stall=2&tokens=5000", STREAM)
                -- A gateway may hold the last few back until more comes, and that is the usage.
                read_words(connection.tcp, 300)
                system.sleep(0.4)
                connection.tcp:setoption("linger", { on = true, timeout = 0 })
                connection:close()
                -- APISIX reads on until it next writes, and so learns the usage.
                local is_told = gateway == gateways.apisix and os.getenv("REAL_GATEWAYS")
                local is_guess = not is_told and provider == "openai"
                await_used(node, is_told and 5000 or 500 * 2 + (is_guess and PROMPT or 100), is_guess and 20 or 0)
            end)
        end

        it(
            "logs and counts a response with no usage, estimates such a stream, and charges nothing for an error",
            function()
                local node = start({ cost_from = "ai", cost = 50, refund = true }, "openai")
                chat(node, "/a/openai", "tokens=none")
                node:await_log('ratelimitly: invalid: a response stated no usage, so it keeps its cost %(route "a"%)')
                await_used(node, 50)
                node:allow_log("stream stated no usage")
                chat(node, "/a/openai", "tokens=none&words=100", STREAM)
                await_used(node, 50 + PROMPT + 200, 20)
                assert.equal(429, chat(node, "/a/openai", "status=429").status)
                await_used(node, 50 + PROMPT + 200, 20)
                assert.equal(2, node:metric(UNUSABLE))
            end
        )

        it("serves short streams that state no usage, however much each reserves", function()
            local node = start({ cost_from = "ai", cost = 4000, refund = true }, "openai")
            node:allow_log("stream stated no usage")
            for _ = 1, 20 do
                assert.equal(200, chat(node, "/a/openai", "tokens=none", STREAM).status)
            end
        end)

        it("serves a costly request under a year's limit in an outage", function()
            local year = gateway == gateways.kong and { year = 40000 } or { count = 40000, time_window = 365 * 86400 }
            local silent = gateways.reach(world.responder({ script = "" }))
            local fields = join(silent, year, { calendar = true, fail = "local", cost = 4000 })
            local node = gateway.start({ a = { ratelimitly = fields } }):allow_log("ratelimitly: timeout")
            assert.equal("200 " .. gateway.refusal, gateways.statuses(node, 2, "/a"))
        end)

        for name, reach in pairs({
            embedded = function()
                return {}
            end,
            ["on a server"] = function()
                return gateways.reach(world.server())
            end,
        }) do
            it("lets parallel calls spend no more than the limit, and gives back the rest, " .. name, function()
                local node = start(join(reach(), { cost_from = "ai", cost = 3000, refund = true }), "openai")
                local calls, served = {}, 0
                for i = 1, 8 do
                    calls[i] =
                        gateways.start_chat(node, "/a/openai", "sleep=1&tokens=1000", i % 2 == 0 and STREAM or nil)
                end
                for _, call in ipairs(calls) do
                    served = served + (call:receive().status == 200 and 1 or 0)
                    call:close()
                end
                assert.equal(3, served)
                await_used(node, 3000)
                assert.equal(tostring(LIMIT - 6000), chat(node, "/a/openai", "").headers[gateway.remaining])
            end)
        end

        it("charges what cost_variable holds", function()
            local node = start({ cost_variable = "$upstream_http_x_cost" })
            node:get("/a?cost=30")
            node:get("/a?cost=many")
            node:await_log('cost_variable is "many", not a whole number')
            node:allow_log("cost_variable .* is not set")
            node:get("/a")
            await_used(node, 32)
            node:await_metric(UNUSABLE, 2)
        end)

        it("charges a cost_header that it keeps from the client", function()
            local node = start({ cost_header = "X-Cost", hide_cost_header = true, cost = 100, refund = true })
            assert.is_nil(node:get("/a?cost=30").headers["x-cost"])
            await_used(node, 30)
        end)
    end)
end
