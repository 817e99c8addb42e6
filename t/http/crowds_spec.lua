local faults = require("support.faults")
local http2 = require("support.http2")
local inspect = require("support.inspect")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local STREAMS = 128

-- What to put before a command so that its sockets have the buffers of a stock kernel.
local function stock_buffers()
    local library = world.dir() .. "/stock_buffers.so"
    system.run("cc -Wall -Wextra -Werror -shared -fPIC t/support/stock_buffers.c -ldl -o " .. library)
    return "LD_PRELOAD=" .. library
end

-- All the streams of all the connections arrive in one turn of each worker's event loop, because
-- the workers are stopped while they are sent. Returns how many requests were served.
local function flood(nginx, path, count)
    local paths, connections, served = tablex.new(STREAMS, path), {}, 0
    for i = 1, count do
        connections[i] = http2.connect(nginx.h2_port)
    end
    tablex.foreachi(nginx:workers(), inspect.freeze)
    for _, connection in ipairs(connections) do
        connection:send(paths)
    end
    for _, worker in ipairs(nginx:workers()) do
        system.signal(worker, "CONT")
    end
    for _, connection in ipairs(connections) do
        served = served + (tablex.count_map(connection:statuses())[200] or 0)
    end
    return served
end

-- How many datagrams the kernel has dropped because the socket's buffer was full.
local function dropped_at(port)
    return tonumber(system.read("/proc/net/udp"):match((": 0100007F:%04X [^\n]- (%%d+) *\n"):format(port)))
end

local function outcomes(nginx)
    local counts = {}
    for outcome, count in nginx:get("/metrics").body:gmatch('requests_total{scope="user",outcome="(.-)"} (%d+)') do
        counts[outcome] = tonumber(count)
    end
    return counts
end

describe("a flood of requests, under fail open and the default policy,", function()
    after_each(world.clean_up)

    for workers = 1, 2 do
        for name, case in pairs({
            ["three times 200 connections"] = { rounds = { 200, 200, 200 } },
            ["70 to 128 connections and stock socket buffers"] = { rounds = { 70, 100, 128 }, stock = true },
        }) do
            it(("gets exactly 100 through a limit of 100, with %s and %d workers"):format(name, workers), function()
                local env = case.stock and stock_buffers() or nil
                local server = world.server({ env = env, key = world.keygen() })
                local nginx =
                    faults.nginx(world.reach(server, "standard"), { fail = "open", workers = workers, env = env })
                local served, sent = 0, 0
                for _, connections in ipairs(case.rounds) do
                    served = served + flood(nginx, "/user?user=a&rate=100", connections)
                    sent = sent + connections * STREAMS
                end
                assert.equal(100, served)
                assert.same({ allowed = 100, limited = sent - 100 }, outcomes(nginx))
                assert.equal(0, dropped_at(server.port))
            end)
        end
    end

    it("is not refused for the datagrams of zones in a dry run", function()
        local nginx = faults.nginx(world.reach(world.server(), "standard") .. [[
            ratelimitly_zone roomy bucket=roomy rate=1000000r/s;
            ratelimitly_zone tried bucket=tried rate=1000000r/s dry_run=on;
            ratelimitly_group five zone=tried zone=tried zone=tried zone=tried zone=tried;
            scope api { ratelimitly zone=roomy;
                        ratelimitly group=five; ratelimitly group=five; ratelimitly group=five; }
        ]])
        assert.equal(40 * STREAMS, flood(nginx:allow_log("ratelimitly: overload"), "/api", 40))
    end)

    for workers = 1, 2 do
        it(("is charged once for each request by a slow server, with %d workers"):format(workers), function()
            local server = world.server()
            local nginx = faults.nginx(world.reach(world.relay(server, 0, "slow"), "standard"), { workers = workers })
            assert.equal(48 * STREAMS, flood(nginx, "/user?user=a&rate=100000", 48))
            assert.equal(48 * STREAMS, server:metric('decisions_total{outcome="granted"}'))
        end)
    end

    it("gets none through a spent limit from 16 workers behind a slow server", function()
        local server = world.server()
        local nginx =
            faults.nginx(world.reach(world.relay(server, 0, "slow"), "standard"), { fail = "open", workers = 16 })
        nginx:await_result("/user?user=a&rate=1", "429 limited")
        assert.equal(0, flood(nginx:allow_log("ratelimitly: overload"), "/user?user=a&rate=1", 64))
    end)

    it("gets none through from four hosts of four workers, and costs a quiet host beside them no decision", function()
        local reach, floods = world.reach(world.server(), "standard"), {}
        local quiet = faults.nginx(reach, { fail = "open" })
        quiet:await_result("/one", "429 limited")
        local hosts = tablex.imap(function()
            return faults.nginx(reach, { fail = "open", workers = 4 }):allow_log("ratelimitly: overload")
        end, { 1, 2, 3, 4 })
        for i, nginx in ipairs(hosts) do
            -- A server has a machine of its own, so the floods must not keep it from the processor.
            system.run("renice 5 " .. table.concat(nginx:workers(), " "))
            floods[i] = world.spawn("nice -n 5 " .. faults.h2load(nginx, "/one", 38400, 3200))
        end
        for _, load in ipairs(floods) do
            while load:alive() do
                assert.equal("429 limited", quiet:result("/one"))
            end
            assert.matches("38400 done.* 0 2xx", load:output())
        end
    end)

    it("follows the fail policy when the server is silent", function()
        local responder = world.responder({ script = "" })
        local nginx = faults.nginx(world.reach(responder, "standard"), { fail = "open" })
        nginx:allow_log("ratelimitly: timeout")
        assert.equal(50 * STREAMS, flood(nginx, "/user?user=a&rate=1", 50))
        assert.same({ unavailable = 50 * STREAMS }, outcomes(nginx))
        inspect.await_pending(nginx, 0)
    end)

    it("is all decided by a server that answers after the horizon, and is not sent twice", function()
        local responder = world.responder({ script = "reply { delay = 0.1, deficits = { 1 } }" })
        local nginx = faults.nginx(world.reach(responder, "standard"), { fail = "open" })
        assert.equal(0, flood(nginx, "/user?user=a&rate=1", 10))
        assert.same({ limited = 10 * STREAMS }, outcomes(nginx))
        assert.is_true(#responder:received("request") < 15 * STREAMS)
    end)
end)
