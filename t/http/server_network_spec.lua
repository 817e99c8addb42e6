local faults = require("support.faults")
local http = require("support.http")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

describe("the local server", function()
    after_each(world.clean_up)

    it("answers gateways of both protocols unless it is given one", function()
        local server = world.server({ both_protocols = true })
        for protocol, expected in ipairs({ { "200 allowed", "200 allowed" }, { "200 allowed", "429 limited" } }) do
            server.protocol = protocol
            local nginx = faults.nginx(world.reach(server) .. [[
                ratelimitly_zone z bucket=z rate=3r/h;
                ratelimitly_tracker t service=backend;
                ratelimitly_guard g tracker=t threshold=10s;
                scope api { ratelimitly zone=z guard=g; ratelimitly_report t; }
            ]])
            assert.same(expected, { nginx:result("/api"), nginx:result("/api") })
        end
        assert.equal(2, server:metric('held{kind="trackers"}'))
    end)

    for ip, asked in pairs({ ["::"] = { "127.0.0.2", "127.0.0.1", "[::1]" }, ["0.0.0.0"] = { "127.0.0.2" } }) do
        it("on " .. ip .. " serves each address, and replies from the one that was asked", function()
            local server = world.server({ ip = ip, metrics_ip = ip, key = world.keygen() })
            for count, host in ipairs(asked) do
                server.address = host .. ":" .. server.port
                local nginx = faults.nginx(world.reach(server)):allow_log("ratelimitly: timeout")
                assert.equal("200 allowed", nginx:result("/user?user=ann&rate=10"))
                assert.equal(count, server:used("user=ann", "10r/h"))
                -- Its socket is connected, so like a firewall it takes no reply from another address.
                system.run("ratelimitly doctor " .. nginx.dir .. "/ratelimitly.conf")
                local health = ("curl -gsS --noproxy '*' 'http://%s:%d/healthz'"):format(host, server.metrics_port)
                assert.equal("ok\n", system.run(health))
            end
            faults.flood(server.port, { "junk" }, 1)
            server:await_log("malformed: [^\n]* the latest from 127.0.0.1%)")
        end)
    end

    it("answers /healthz amid idle connections, without waiting for them or keeping them all", function()
        local server, idle = world.server(), {}
        local function connect_idly(count)
            for _ = 1, count do
                idle[#idle + 1] = assert(http.connect(server.metrics_port))
            end
        end
        connect_idly(100)
        -- So that the probe is accepted with a crowd behind it.
        inspect.freeze(server.process.pid)
        local probe = assert(http.connect(server.metrics_port)):send("/healthz")
        connect_idly(80)
        server.process:signal("CONT")
        -- An idle connection is closed after five seconds.
        probe.tcp:settimeout(4)
        assert.equal(200, probe:receive().status)
        assert.equal(200, server:get("/healthz").status)
        assert.is_true(tonumber(system.run("ls /proc/" .. server.process.pid .. "/fd | wc -l")) < 100)
        for _, connection in ipairs(idle) do
            connection:close()
        end
    end)
end)
