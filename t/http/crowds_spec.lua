local faults = require("support.faults")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

local STREAMS = 128

-- What to put before a command so that its sockets have the buffers of a stock kernel.
local function stock_buffers()
    local library = world.dir() .. "/stock_buffers.so"
    system.run("cc -Wall -Wextra -Werror -shared -fPIC t/support/stock_buffers.c -ldl -o " .. library)
    return "LD_PRELOAD=" .. library
end

-- Each connection sends all its streams at once. Returns how many requests were served.
local function flood(nginx, path, connections)
    local url = system.quote("http://127.0.0.1:" .. nginx.h2_port .. path)
    local output = system.run(("h2load -n %d -c %d -m %d %s"):format(connections * STREAMS, connections, STREAMS, url))
    return tonumber(output:match("(%d+) 2xx"))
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
            end)
        end
    end

    it("follows the fail policy when the server is silent, and few of them are sent", function()
        local responder = world.responder({ script = "" })
        local nginx = faults.nginx(world.reach(responder, "standard"), { fail = "open" })
        nginx:allow_log("ratelimitly: timeout")
        assert.equal(50 * STREAMS, flood(nginx, "/user?user=a&rate=1", 50))
        assert.same({ unavailable = 50 * STREAMS }, outcomes(nginx))
        assert.is_true(#responder:received("request") < 25 * STREAMS)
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
