local faults = require("support.faults")
local inspect = require("support.inspect")
local system = require("support.system")
local translation = require("support.translation")
local world = require("support.world")

-- These hold the stated times, so they need a machine that is not overloaded.
describe("on time,", function()
    after_each(world.clean_up)

    for state, expected in pairs({ healthy = "200 allowed", silent = "200 unavailable" }) do
        it("old workers leave within 1 s of their last request, with a " .. state .. " server", function()
            local server = world.server()
            if state == "silent" then
                inspect.freeze(server.process.pid)
            end
            local reach = world.reach(server, state == "silent" and "standard" or nil)
            local results, lingered = faults.reload_under_load(reach, "open")
            print(("        the longest stay was %.0f ms"):format(lingered * 1000))
            assert.same({ expected }, results)
            assert.is_true(lingered < 1)
        end)
    end

    for kind, rule in pairs({ ["rl-nginx"] = "ratelimitly zone=a;", limit_req = "limit_req zone=one;" }) do
        it("translating " .. kind .. " takes time in proportion to the locations", function()
            local function seconds(count)
                local locations = { "index index.php; error_page 502 /same/; location ~ [.]php$ { }" }
                for i = 1, count do
                    local location = "location /same/a/b/c/d/e/%d/ { %s try_files $uri /same/a/b/c/d/e/%d/; }"
                    table.insert(locations, location:format(i, rule, i + 1))
                end
                local options = { server = table.concat(locations, "\n"), http = "limit_req_zone a zone=one:1m;" }
                local run = (kind == "limit_req" and translation.run_stock or translation.run)(options)
                assert.equal(0, run.code, run.output)
                return run.seconds
            end
            local few, many = seconds(4000), seconds(16000)
            print(("        4,000 took %.2f s and 16,000 took %.2f s"):format(few, many))
            assert.is_true(many < 6 * few)
        end)
    end

    it("requests to a silent server end within 50 ms of their horizon of 60 ms", function()
        local nginx = faults.nginx(world.reach(world.responder({ script = "" }), "standard"), {
            http = "log_format times $request_time;",
            server = "access_log {{dir}}/times times;",
        })
        nginx:allow_log("ratelimitly: timeout")
        assert.same({ ["503 unavailable"] = 2000 }, (nginx:tally("/many", 2000, 20)))
        local longest = 0
        for time in system.read(nginx.dir .. "/times"):gmatch("%S+") do
            longest = math.max(longest, tonumber(time))
        end
        print(("        the longest took %.0f ms"):format(longest * 1000))
        assert.is_true(longest >= 0.06 and longest <= 0.11)
    end)

    it("a failed look-up is tried again after 1, 2, 4 and then every 5 s", function()
        local server, dns = world.server(), world.dns()
        dns:stop()
        dns.process = world.spawn("scripts/luajit t/support/failing_dns.lua " .. dns.port)
        faults.nginx(world.reach(server, nil, dns)):allow_log("ratelimitly: dns")
        local times = system.await("six queries", function()
            local times = {}
            for time in dns.process:output():gmatch("query at (%S+)\n") do
                table.insert(times, tonumber(time))
            end
            return #times >= 6 and times
        end, 30)
        for i, pause in ipairs({ 1, 2, 4, 5, 5 }) do
            assert.near(pause, times[i + 1] - times[i], 0.25)
        end
    end)

    it("a worker that was stopped for longer than the doorbell may be silent goes on deciding", function()
        local nginx = faults.nginx(world.reach(world.server())):allow_log("lua udp socket read timed out")
        assert.equal("200 allowed", nginx:result("/one"))
        local worker = inspect.worker(nginx)
        inspect.freeze(worker)
        system.sleep(11)
        system.signal(worker, "CONT")
        assert.same({ ["429 limited"] = 100 }, (nginx:tally("/one", 100)))
        assert.equal(2, inspect.timers(nginx))
    end)
end)
