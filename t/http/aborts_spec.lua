local faults = require("support.faults")
local http = require("support.http")
local inspect = require("support.inspect")
local world = require("support.world")

describe("clients that leave while they wait", function()
    after_each(world.clean_up)

    -- Each starts 100 requests that will be granted, and returns how to leave.
    local CLIENTS = {
        ["HTTP/1.1"] = function(nginx)
            local connections = {}
            for i = 1, 100 do
                connections[i] = nginx:connect():send("/many")
            end
            return function()
                for _, connection in ipairs(connections) do
                    connection:close()
                end
            end
        end,
        ["HTTP/2"] = function(nginx)
            local client = world.spawn(faults.h2load(nginx, "/many", 100, 100))
            return function()
                client:stop()
            end
        end,
    }
    for version, arrive in pairs(CLIENTS) do
        for _, check in ipairs({ "on", "off" }) do
            it(("leave nothing to others, over %s with lua_check_client_abort %s"):format(version, check), function()
                local server = world.server()
                local reach = world.reach(server, "single_round unit=2s")
                local nginx = faults.nginx(reach, { http = "lua_check_client_abort " .. check .. ";" })
                assert.equal("200 allowed", nginx:result("/one"))
                inspect.freeze(server.process.pid)
                local leave = arrive(nginx)
                inspect.await_pending(nginx, 100)
                leave()
                inspect.run(nginx, "collectgarbage() return 0")

                local others = {}
                for i = 1, 50 do
                    others[i] = nginx:connect():send("/one")
                end
                inspect.await_pending(nginx, 150)
                server.process:signal("CONT")
                for _, connection in ipairs(others) do
                    assert.equal("429 limited", http.result(connection:receive()))
                    connection:close()
                end
                inspect.await_pending(nginx, 0)
                assert.same({ ["429 limited"] = 400 }, (nginx:tally("/one", 400, 200)))
                assert.equal(2, inspect.timers(nginx))
            end)
        end
    end
end)
