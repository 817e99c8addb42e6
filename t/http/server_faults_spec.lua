local faults = require("support.faults")
local http = require("support.http")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

describe("an outage", function()
    after_each(world.clean_up)

    local OUTAGES = {
        ["a silent server"] = function(server)
            inspect.freeze(server.process.pid)
            return function()
                server.process:signal("CONT")
            end
        end,
        ["a closed port"] = function(server)
            server:stop()
            return function()
                server:start()
            end
        end,
    }
    local POLICIES = {
        open = { ["200 unavailable"] = 50 },
        close = { ["503 unavailable"] = 50 },
        ["local"] = { ["200 local_allowed"] = 1, ["429 local_limited"] = 49 },
    }
    for name, begin in pairs(OUTAGES) do
        for fail, expected in pairs(POLICIES) do
            it(("of %s follows fail %s, and ends unaided"):format(name, fail), function()
                local server = world.server()
                local nginx = faults.nginx(world.reach(server, "standard unit=100ms"), { fail = fail })
                nginx:allow_log("ratelimitly: timeout")
                nginx:await_result("/one", "429 limited")
                local finish, began = begin(server), system.now()
                assert.same(expected, (nginx:tally("/one", 50, 50)))
                assert.is_true(system.now() - began < 5)
                assert.is_true(nginx:metric('ratelimitly_failures_total{cause="timeout"}') >= 50)
                finish()
                nginx:await_result("/one", "429 limited")
            end)
        end
    end

    for _, dead in ipairs({ 1, 3 }) do
        it(("of server %d of three costs no decision"):format(dead), function()
            local servers = { world.server({ id = 1 }), world.server({ id = 2 }), world.server({ id = 3 }) }
            local nginx = faults.nginx(world.reach(servers[1], nil, world.dns({ servers = servers })))
            servers[dead]:stop()
            assert.same({ ["200 allowed"] = 5, ["429 limited"] = 45 }, (nginx:tally("/user?rate=5", 50, 50)))
        end)
    end
end)

describe("a server that stalls", function()
    after_each(world.clean_up)

    it("charges none of the requests that were refused meanwhile", function()
        local server = world.server()
        local nginx = faults.nginx(world.reach(server, "standard unit=100ms")):allow_log("ratelimitly: timeout")
        inspect.freeze(server.process.pid)
        assert.same({ ["503 unavailable"] = 50 }, (nginx:tally("/user?user=ann&rate=100", 50, 50)))
        system.sleep(0.05)
        server.process:signal("CONT")
        assert.equal(0, server:used("user=ann", "100r/h"))
        assert.is_true(server:metric('drops_total{reason="late"}') >= 31)
        server:await_log("late: datagrams that this server was too slow to read in time were dropped")
    end)

    it("again and again lets no crowd through a limit, and serves what the limit allows", function()
        local server = world.server()
        local nginx = faults.nginx(world.reach(server, "standard unit=10ms")):allow_log("ratelimitly: timeout")
        -- The worker must know of the crowd before the first stall.
        nginx:tally("/many", 1000, 200)
        local stalls = "while kill -STOP %d; do sleep 0.15; kill -CONT %d; sleep 0.02; done"
        local stalling = world.spawn("sh -c " .. system.quote(stalls:format(server.process.pid, server.process.pid)))
        local results = nginx:tally("/user?rate=100", 6000, 200)
        stalling:stop()
        server.process:signal("CONT")
        assert.same({ ["200 allowed"] = 100, ["429 limited"] = 5900 }, results)
    end)

    it("charges a final cost once, however often it was sent meanwhile", function()
        local server = world.server()
        local scope = [[
            ratelimitly_zone z bucket=z rate=10000r/1000h final_cost=1001;
            scope metered { ratelimitly zone=z; }
        ]]
        local nginx = faults.nginx(world.reach(server, "standard unit=200ms") .. scope, {
            server = [[
                location = /metered {
                    access_by_lua_block { rl.access("metered") }
                    content_by_lua_block { ngx.req.read_body() }
                }
            ]],
        })
        nginx:allow_log("ratelimitly: timeout")
        -- The request ends when its body comes.
        local connection = nginx:connect():send("/metered", { ["Content-Length"] = 1 })
        system.await("the grant", function()
            return server:used("z", "10000r/1000h") == 1
        end)
        inspect.freeze(server.process.pid)
        assert(connection.tcp:send("x"))
        assert.equal(200, connection:receive().status)
        system.sleep(2)
        server.process:signal("CONT")
        system.await("the payment", function()
            return server:used("z", "10000r/1000h") > 1000
        end)
        system.sleep(0.5)
        assert.equal(1001, server:used("z", "10000r/1000h"))
    end)
end)

describe("a worker that stalls past the horizon", function()
    after_each(world.clean_up)

    local POLICY, HORIZON = "single_round unit=1500ms", 1.5
    local SPIN = "repeat ngx.update_time() until ngx.now() > %f return 0"

    -- Returns a connection whose request is with a server that has yet to read it.
    local function waiting(server)
        server = server or world.server()
        local nginx = faults.nginx(world.reach(server, POLICY))
        assert.equal("200 allowed", nginx:result("/one"))
        local worker, sockets = inspect.worker(nginx), inspect.udp_sockets(nginx)
        inspect.freeze(server.process.pid)
        local connection = nginx:connect():send("/one")
        inspect.await_pending(nginx, 1)
        return connection, server, nginx, worker, sockets
    end

    it("in Lua keeps a reply that came in time", function()
        local connection, server, nginx = waiting()
        local busy = nginx:connect():send(inspect.script(nginx, SPIN:format(system.now() + HORIZON + 0.2)))
        system.sleep(0.05)
        server.process:signal("CONT")
        assert.equal(200, busy:receive().status)
        assert.equal("429 limited", http.result(connection:receive()))
    end)

    it("as a whole keeps a reply that came in time, behind more junk than one turn reads", function()
        local connection, server, _, worker, sockets = waiting()
        inspect.freeze(worker)
        local room = math.floor(tonumber(system.read("/proc/sys/net/core/rmem_max")) / 800)
        for _, socket in ipairs(sockets) do
            faults.flood(socket.port, { "junk" }, socket.bell and 0 or math.min(room, 5000))
        end
        server.process:signal("CONT")
        system.sleep(HORIZON + 0.2)
        system.signal(worker, "CONT")
        assert.equal("429 limited", http.result(connection:receive()))
    end)

    it("as a whole drops a reply that came late", function()
        -- The local server would not answer so late.
        local connection, server, nginx, worker = waiting(world.responder())
        nginx:allow_log("ratelimitly: timeout")
        inspect.freeze(worker)
        system.sleep(HORIZON + 0.1)
        server.process:signal("CONT")
        system.sleep(0.1)
        system.signal(worker, "CONT")
        assert.equal("503 unavailable", http.result(connection:receive()))
    end)
end)
