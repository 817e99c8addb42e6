-- Kong's `ai-proxy` has its upstream in a subrequest unless it streams, and APISIX's calls it from Lua.
local gateways = require("support.gateways")
local system = require("support.system")
local world = require("support.world")

local chat, join = gateways.chat, gateways.join

for _, gateway in ipairs(gateways.both) do
    describe("behind the ai-proxy of " .. gateway.name .. ",", function()
        after_each(world.clean_up)

        local function start(fields, more)
            local route =
                { ai = "openai", ratelimitly = join(gateways.reach(world.server()), gateway.daily(1000), fields) }
            return gateway.start({ a = join(route, more or {}) }):allow_log("ratelimitly: shed")
        end

        -- How many of ten calls at once are served.
        local function served(node, orders)
            local calls, count = {}, 0
            for i = 1, 10 do
                calls[i] = gateways.start_chat(node, "/a", orders)
            end
            for _, call in ipairs(calls) do
                count = count + (call:receive().status == 200 and 1 or 0)
                call:close()
            end
            return count
        end

        it("a guard sheds a slow model, and serves it again once it is quick", function()
            local node = start({ guard = "100ms" })
            assert.equal(10, served(node, ""))
            system.await("shedding", function()
                return served(node, "sleep=0.4") < 5
            end)
            system.await("all to be served", function()
                return served(node, "") == 10
            end)
        end)

        if gateway == gateways.kong then
            it("slow uploads shed nobody", function()
                local node, uploads = start({ guard = "100ms" }), {}
                local head =
                    "POST /a HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n{"
                for i = 1, 30 do
                    uploads[i] = node:connect()
                    uploads[i].tcp:send(head)
                end
                system.sleep(0.3)
                for _, upload in ipairs(uploads) do
                    upload:close()
                end
                system.sleep(0.1)
                assert.equal(10, served(node, ""))
            end)

            it("a cost_variable has the upstream's header", function()
                local node = start({ cost_variable = "upstream_http_x_cost", server = "embedded" })
                chat(node, "/a", "cost=30")
                assert.equal("969", chat(node, "/a", "cost=1").headers[gateway.remaining])
            end)

            it("a cost_header counts though response-transformer removes it", function()
                local transformer = { ["response-transformer"] = { remove = { headers = { "X-Cost" } } } }
                local node = start({ cost_header = "X-Cost", server = "embedded" }, transformer)
                assert.is_nil(chat(node, "/a", "cost=30").headers["x-cost"])
                assert.equal("969", chat(node, "/a", "").headers[gateway.remaining])
            end)
        end
    end)
end
