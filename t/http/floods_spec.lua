local faults = require("support.faults")
local http = require("support.http")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

describe("a flood at the client's socket and the doorbell", function()
    after_each(world.clean_up)

    -- A grant under a wrong secret and the request itself come ahead of the denial.
    local SCRIPT = [[
        reply({ secret = ("x"):rep(32) })
        reply({ mangle = function() return datagram end })
        reply({ deficits = { 1 }, delay = 0.01 })
    ]]
    local GRANT = [[
        reply({ mangle = function(bytes)
            local file = io.open("%s/grant", "wb")
            file:write(bytes)
            file:close()
            return bytes
        end })
    ]]

    it("grants nothing, starves nobody and costs no memory", function()
        local responder = world.responder()
        responder:script(GRANT:format(responder.dir))
        local nginx = faults.nginx(world.reach(responder))
        assert.equal("200 allowed", nginx:result("/many"))
        local grant = system.read(responder.dir .. "/grant")
        local request = responder:received("request")[1].hex:gsub("..", function(pair)
            return string.char(tonumber(pair, 16))
        end)
        local junk = { grant, request, grant:sub(1, 60), "", "!", ("\255"):rep(1200), grant .. ("\0"):rep(9000) }
        responder:script(SCRIPT)

        local worker, sockets = inspect.worker(nginx), inspect.udp_sockets(nginx)
        assert.equal(3, #sockets)
        local function round()
            local connection = nginx:connect():send("/many")
            for _, socket in ipairs(sockets) do
                faults.flood(socket.port, junk, 1000)
            end
            assert.equal("429 limited", http.result(connection:receive()))
            connection:close()
        end
        round()
        local before = inspect.resident_kb(worker)
        for _ = 1, 40 do
            round()
        end
        assert.is_true(inspect.resident_kb(worker) - before < 2048)
        for _, reason in ipairs({ "invalid", "unexpected" }) do
            system.await("the drops to be counted", function()
                return nginx:metric(('ratelimitly_dropped_datagrams_total{reason="%s"}'):format(reason)) > 500
            end)
        end
        inspect.await_pending(nginx, 0)
    end)

    it("does not keep a request past its deadline", function()
        local nginx = faults.nginx(world.reach(world.responder({ script = "" }), "standard unit=100ms"))
        nginx:allow_log("ratelimitly: timeout")
        assert.equal("503 unavailable", nginx:result("/many"))
        local sockets, connection = inspect.udp_sockets(nginx), nginx:connect():send("/many")
        local rounds = 0
        repeat
            rounds = rounds + 1
            assert.is_true(rounds < 3000, "no answer during the flood")
            for _, socket in ipairs(sockets) do
                faults.flood(socket.port, { "junk" }, 300)
            end
        until require("socket").select({ connection.tcp }, nil, 0)[1]
        assert.equal("503 unavailable", http.result(connection:receive()))
    end)
end)
