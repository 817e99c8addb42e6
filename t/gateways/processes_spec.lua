-- What only the real gateways can show: their reloads, and a Lua VM for `stream` beside that of `http`.
local gateways = require("support.gateways")
local http = require("support.http")
local system = require("support.system")
local world = require("support.world")

local join = gateways.join

-- Which of four TCP connections from an address get through to the backend.
local function served(port, from)
    local results = {}
    for i = 1, 4 do
        local connection = assert(http.connect(port, from))
        connection.tcp:send("GET / HTTP/1.0\r\n\r\n")
        results[i] = connection.tcp:receive() == "HTTP/1.1 200 OK"
        connection:close()
    end
    return results
end

for _, gateway in ipairs(gateways.both) do
    describe("in " .. gateway.name .. ",", function()
        after_each(world.clean_up)

        it("a reload with slow requests in flight drains, charges their costs and exits", function()
            local responder = world.responder({ script = "reply { delay = 0.3 }" })
            local fields =
                join(gateways.reach(responder), gateway.daily(1000), { cost_header = "X-Cost", guard = "1m" })
            local node = gateway.start({ a = { ratelimitly = fields } }, { workers = 2, snippet = true })
            local old = system.await("both workers", function()
                return #node:workers() == 2 and node:workers()
            end)
            local slow, unfinished = {}, node:connect()
            for i = 1, 10 do
                slow[i] = node:connect():send("/a?cost=3&sleep=6")
            end
            -- This one reaches the plugin only once its worker is exiting.
            assert(unfinished.tcp:send("GET /a?cost=3 HTTP/1.1\r\nHost: localhost\r\n"))
            responder:received("request", 10)

            node:run("reload")
            system.await("the old workers to be told to exit", function()
                return system.read("/proc/" .. old[1] .. "/cmdline"):find("shutting down")
            end)
            assert(unfinished.tcp:send("\r\n"))
            for _, connection in ipairs({ unfinished, unpack(slow) }) do
                local response = connection:receive()
                assert.same(
                    { 200, "1000" },
                    { response.status, response.headers[gateway.remaining:gsub("remaining", "limit")] }
                )
                connection:close()
            end
            system.await("the old workers to exit", function()
                return not system.alive(old[1]) and not system.alive(old[2])
            end)

            responder:received("report", 1)
            system.await("every token to be paid", function()
                local tokens = 0
                for _, request in ipairs(responder:received("request")) do
                    for _, resource in ipairs(request.resources) do
                        tokens = tokens + resource.tokens
                    end
                end
                return tokens == 11 * 3
            end)
            assert.equal(200, node:get("/a").status)
        end)

        it("the manual's limit on TCP connections holds in stream, beside the plugin in http", function()
            local server, port = world.server(), system.free_port()
            local backend = gateways.backend()
            local key_file = system.write(world.dir() .. "/api.key", server.key)
            local stream = system
                .read("docs/library.md")
                :match("```nginx\nstream {\n(.-)}\n```")
                :gsub('"api.key"', ("%q"):format(key_file))
                :gsub('"127.0.0.1:7080",', ('"%s", policy = { unit = "600ms" },'):format(server.address))
                :gsub("127.0.0.1:5433", "127.0.0.1:" .. port)
                :gsub("127.0.0.1:5432", "127.0.0.1:" .. backend.port)
                :gsub("10r/s", "3r/h")
            local routes = { a = { ratelimitly = join(gateways.reach(server), gateway.daily(1)) } }
            local node = gateway.start(routes, { stream = stream, backend = backend, snippet = true })
            assert.equal("200 " .. gateway.refusal, gateways.statuses(node, 2, "/a"))
            assert.same({ true, true, true, false }, served(port, "127.0.0.1"))

            server:stop()
            node:allow_log("ratelimitly: timeout", "ratelimitly: socket")
            assert.same({ true, true, true, false }, served(port, "127.0.0.2"))
        end)
    end)
end
