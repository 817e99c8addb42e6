-- What eight workers know together, through reloads and kills.
local faults = require("support.faults")
local inspect = require("support.inspect")
local socket = require("socket")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

-- /api?used=N has that final cost, after ?delay= seconds. /unlogged/api does without log().
local SERVER = [[
    location = /unlogged/api {
        access_by_lua_block { rl.access("api") }
        log_by_lua_block { return }
        try_files /.none @answer;
    }
    location @answer {
        log_by_lua_block { return }
        content_by_lua_block { ngx.sleep(tonumber(ngx.var.arg_delay) or 0.001) }
    }
    location = /api {
        access_by_lua_block { rl.access("api") }
        content_by_lua_block {
            ngx.send_headers()
            ngx.flush(true)
            ngx.sleep(tonumber(ngx.var.arg_delay) or 0.001)
        }
    }
]]

local function directives(reach, zone)
    return reach
        .. ("ratelimitly_headers legacy; ratelimitly_zone z bucket=b %s; scope api { ratelimitly zone=z; }"):format(
            zone
        )
end

local function start(reach, zone, options)
    options = tablex.update({ workers = 8, server = SERVER }, options or {})
    return faults.nginx(directives(reach, zone), options):allow_log("exited on signal 9")
end

local function kill_all(nginx)
    local old = nginx:workers()
    for _, pid in ipairs(old) do
        system.signal(pid, "KILL")
    end
    system.await_exit(old)
    system.await("new workers", function()
        return #nginx:workers() == #old
    end)
end

local STORES = {
    ["a server"] = function()
        return world.reach(world.relay(world.server(), 10))
    end,
    embedded = function()
        return world.reach(world.embedded)
    end,
}

describe("on a host of eight workers,", function()
    after_each(world.clean_up)

    for name, reach in pairs(STORES) do
        it("a debt tells the same wait everywhere, after reloads and kills, with " .. name, function()
            local nginx = start(reach(), "rate=1000r/100h final_cost=$arg_used")
            assert.equal("200 allowed", nginx:result("/api?used=5000"))
            nginx:await_result("/api", "429 limited")
            for _, disturb in ipairs({ tostring, nginx.reload, nginx.reload, kill_all }) do
                disturb(nginx)
                for _ = 1, 16 do
                    assert.near(4001 * 360, tonumber(nginx:get("/api").headers["retry-after"]), 400)
                end
            end
        end)

        it("five of 60 parallel wrong passwords are checked, across a reload, with " .. name, function()
            local nginx = start(reach(), "rate=5r/10m cost=0 final_cost=$arg_used")
            local slow = nginx:connect():send("/api?used=1&delay=2")
            assert(socket.select({ slow.tcp }, nil, 10)[1])
            nginx.process:signal("HUP")
            system.await("the other old workers to leave", function()
                return #nginx:workers() == 9
            end)
            local results, workers = nginx:tally("/api?used=1&delay=0.2", 60, 60)
            assert.same({ ["200 allowed"] = 4, ["429 limited"] = 56 }, results)
            assert.is_true(tablex.size(workers) > 4)
            assert.equal(200, slow:receive().status)
            assert.same({ ["429 limited"] = 16 }, (nginx:tally("/api", 16, 16)))
            -- nginx complains of a TERM that finds a draining worker with a socket open.
            system.await("the last old worker to leave", function()
                return #nginx:workers() == 8
            end)
        end)

        it("what killed workers had in progress is released, with " .. name, function()
            local nginx = start(reach(), "rate=5r/10m cost=0 final_cost=$arg_used")
            for _ = 1, 5 do
                local connection = nginx:connect():send("/api?delay=600")
                assert(socket.select({ connection.tcp }, nil, 10)[1])
                world.own({
                    stop = function()
                        connection:close()
                    end,
                })
            end
            assert.equal("429 limited", nginx:result("/api"))
            kill_all(nginx)
            nginx:await_result("/api", "200 allowed", 2)
        end)

        it("a request holds its token until it ends, and no longer, without log(), with " .. name, function()
            local nginx = start(reach(), "rate=5r/10m cost=0 final_cost=$arg_used")
            for _ = 1, 3 do
                local results = nginx:tally("/unlogged/api?delay=0.3", 20, 20)
                assert.same({ ["200 allowed"] = 5, ["429 limited"] = 15 }, results)
                system.await("all five to be released", function()
                    return nginx:tally("/api?delay=0.05", 5, 5)["200 allowed"] == 5
                end)
            end
            assert.same({ ["200 allowed"] = 50 }, (nginx:tally("/unlogged/api", 50)))
            nginx:await_log("ratelimitly: missing_log: a request ended and log%(%) did not run")
        end)
    end

    it("a request without log() holds nothing once it has ended in a worker that is still draining", function()
        local nginx = start(STORES.embedded(), "rate=5r/10m cost=0 final_cost=$arg_used", {
            workers = 1,
            server = SERVER .. "location = /long { content_by_lua_block { ngx.sleep(60) } }",
            main = "worker_shutdown_timeout 3s;",
        })
        local long, old = nginx:connect():send("/long"), nginx:workers()
        local logins = tablex.imap(function()
            return nginx:connect():send("/unlogged/api?delay=0.7")
        end, { 1, 2, 3, 4, 5 })
        nginx:await_metric('ratelimitly_requests_total{scope="api",outcome="allowed"}', 5)
        nginx.process:signal("HUP")
        for _, login in ipairs(logins) do
            assert.equal(200, login:receive().status)
        end
        nginx:await_result("/api", "200 allowed", 1)
        nginx:await_log("ratelimitly: missing_log")

        -- Nor does watching one keep a worker past its time.
        long:close()
        system.await_exit(old)
        local endless, new = nginx:connect():send("/api?delay=600"), nginx:workers()
        assert(socket.select({ endless.tcp }, nil, 10)[1])
        nginx.process:signal("HUP")
        system.await_exit(new)
    end)

    it("a client with a revoked key keeps no other from paying the host's debts", function()
        local server = world.server()
        local nginx = start(world.reach(server), "rate=100r/s final_cost=$arg_used", {
            workers = 1,
            init = ([[
                revoked = require("resty.ratelimitly.client").new { server = "127.0.0.1:%d", auth_key = "%s" }
                rl.configure("ratelimitly.conf")
            ]]):format(server.port, world.keygen()),
            server = SERVER .. [[
                location = /revoked {
                    content_by_lua_block {
                        local resource = { bucket = "x", rate = "1r/s", cache = "1s" }
                        ngx.print(select(2, revoked:check { resources = { resource } }))
                    }
                }
            ]],
        })
        assert.equal("timeout", nginx:allow_log("ratelimitly: timeout"):get("/revoked").body)
        assert.equal("200 allowed", nginx:result("/api?used=250"))
        system.await("the debt to be paid in parts", function()
            return server:metric('decisions_total{outcome="granted"}') >= 5
        end)
    end)

    it("credit is given once for the host, and a reload gives no more", function()
        local server = world.server()
        local nginx = start(world.reach(server, "single_round unit=200ms"), "rate=100r/h credit=5")
        nginx:allow_log("ratelimitly: timeout")
        inspect.freeze(server.process.pid)
        assert.equal(5, nginx:tally("/api", 64, 64)["200 allowed"])
        nginx:reload()
        assert.same({ ["503 unavailable"] = 64 }, (nginx:tally("/api", 64, 64)))
        server.process:signal("CONT")
        system.await("the debt to be paid", function()
            return server:used("b", "100r/h") == 5
        end)
    end)

    it("reloads under load neither forgive a token on credit nor charge one twice", function()
        local server = world.server()
        local nginx = start(world.reach(world.relay(server, 40)), "rate=1000000r/1000h credit=50")
        local began, load = system.now(), world.spawn("wrk -t1 -c16 -d600s " .. nginx:url("/api"))
        for _ = 1, 5 do
            nginx:reload()
        end
        load:stop()
        nginx:reload()
        local admitted = nginx:metric('ratelimitly_requests_total{scope="api",outcome="allowed"}')
        assert.is_true(nginx:metric('ratelimitly_decisions_total{by="credit"}') > 100)
        nginx.process:signal("QUIT")
        nginx.process:wait()
        local used, refilled = server:used("b", "1000000r/1000h"), (system.now() - began) / 3.6
        assert.is_true(used <= admitted and used >= admitted - refilled, used .. " of " .. admitted)
    end)

    for _, signal in ipairs({ "QUIT", "TERM" }) do
        it("the last workers pay what is owed when nginx stops with " .. signal, function()
            local server = world.server()
            local nginx = start(world.reach(world.relay(server, 200)), "rate=100r/h credit=5")
            assert.same({ ["200 allowed"] = 4 }, (nginx:tally("/api", 4, 4)))
            nginx.process:signal(signal)
            nginx.process:wait()
            assert.equal(4, server:used("b", "100r/h"))
        end)
    end

    it("the final costs of the last requests are all paid, whichever worker ends when", function()
        local server = world.server()
        local nginx = start(world.reach(world.relay(server, 100)), "rate=1000r/100h final_cost=$arg_used")
        local requests = {}
        for i = 1, 24 do
            requests[i] = nginx:connect():send("/api?used=3&delay=" .. (0.5 + i / 100))
        end
        nginx:await_metric('ratelimitly_requests_total{scope="api",outcome="allowed"}', 24)
        nginx.process:signal("QUIT")
        nginx.process:wait()
        assert.equal(3 * #requests, server:used("b", "1000r/100h"))
    end)

    it("one worker's denial spares the others the question", function()
        local server = world.server()
        local nginx = start(world.reach(server), "rate=1r/h cache=1m")
        assert.same({ ["200 allowed"] = 1, ["429 limited"] = 1 }, (nginx:tally("/api", 2)))
        assert.is_true(tablex.size(select(2, nginx:tally("/api", 64, 64))) > 4)
        assert.equal(1, server:metric('decisions_total{outcome="limited"}'))
    end)

    it("a client in debt through several workers is served when it has waited as told", function()
        local nginx = start(world.reach(world.server()), "rate=100r/s final_cost=$arg_used")
        assert.same({ ["200 allowed"] = 8 }, (nginx:tally("/api?used=40&delay=0.2", 8, 8)))
        system.sleep(tonumber(nginx:get("/api").headers["retry-after"]))
        assert.same({ ["200 allowed"] = 16 }, (nginx:tally("/api", 16, 16)))
    end)

    it("a reload keeps a memory of another size, and one that changes the size starts empty and says so", function()
        local function sized(size)
            return { directives = faults.directives(world.reach(world.embedded) .. size) }
        end
        local nginx = faults.nginx(world.reach(world.embedded) .. "ratelimitly_memory 2m;", { workers = 8 })
        assert.equal("200 allowed", nginx:result("/one"))
        nginx:reload()
        assert.equal("429 limited", nginx:result("/one"))

        -- A reload that fails after it has mapped another size changes nothing.
        nginx:configure(sized("ratelimitly_memory 3m;"))
        nginx:configure({ init = 'rl.configure("ratelimitly.conf") error("too late")' })
        nginx.process:signal("HUP")
        nginx:await_log("too late")
        nginx:reload(tablex.update(sized("ratelimitly_memory 2048k;"), { init = 'rl.configure("ratelimitly.conf")' }))
        assert.equal("429 limited", nginx:result("/one"))

        for _, change in ipairs({ { "", "2m to 32m" }, { "ratelimitly_memory 2m;", "32m to 2m" } }) do
            nginx:reload(sized(change[1]))
            assert.same({ ["200 allowed"] = 1, ["429 limited"] = 15 }, (nginx:tally("/one", 16, 16)))
            nginx:await_log("ratelimitly: memory: its size has changed from " .. change[2])
        end
        assert.equal(2, #nginx:log_lines("ratelimitly: memory"))
    end)
end)
