local faults = require("support.faults")
local http = require("support.http")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

describe("the client", function()
    after_each(world.clean_up)

    for _, step in ipairs({ "+3600", "-3600" }) do
        it("keeps its deadlines when the wall clock steps by " .. step .. " s", function()
            local clock = system.write(world.dir() .. "/clock", "+0")
            local responder = world.responder({ script = "" })
            local nginx = faults.nginx(world.reach(responder, "single_round unit=1s"), {
                env = system.fake_clock("FAKETIME_NO_CACHE=1 FAKETIME_TIMESTAMP_FILE=" .. clock),
                main = "env FAKETIME_TIMESTAMP_FILE; env FAKETIME_NO_CACHE; env DONT_FAKE_MONOTONIC;",
            })
            nginx:allow_log("ratelimitly: timeout")
            local began = system.now()
            local connection = nginx:connect():send("/many")
            responder:received("request", 1)
            system.write(clock, step)
            assert.equal("503 unavailable", http.result(connection:receive()))
            local waited = system.now() - began
            assert.is_true(waited > 0.99 and waited < 10, waited)

            responder:script("reply()")
            assert.equal("200 allowed", nginx:result("/many"))
            assert.near(system.now() + tonumber(step), responder:received("request", 2)[2].unix_ms / 1000, 60)
        end)
    end

    -- Each takes all there is of something until the global `enough` is set.
    for name, case in pairs({
        ["pending timers"] = {
            http = "lua_max_pending_timers 4;",
            take = [[
                local function hold() if not enough then ngx.timer.at(0.05, hold) end end
                while ngx.timer.at(0.05, hold) do end
            ]],
            says = "cannot start a timer: too many pending timers",
        },
        ["running timers"] = {
            http = "lua_max_running_timers 1;",
            take = "ngx.timer.at(0, function() repeat ngx.sleep(0.05) until enough end) ngx.sleep(0.01)",
            says = "the timer did not run",
        },
        descriptors = {
            take = [[
                local files = {}
                ngx.timer.at(0, function()
                    repeat
                        local file = io.open("/dev/null")
                        files[#files + 1] = file
                    until not file
                    ngx.sleep(0.01)
                    repeat ngx.sleep(0.05) until enough
                    for _, file in ipairs(files) do file:close() end
                end)
                ngx.sleep(0.01)
            ]],
            says = "cannot open the doorbell: Too many open files",
        },
    }) do
        it("follows the fail policy while " .. name .. " have run out, and then starts", function()
            local nginx = faults.nginx(world.reach(world.server(), "single_round unit=1200ms"), {
                init = 'rl.configure("ratelimitly.conf") enough = false',
                init_worker = "return",
                http = case.http,
                server = "location = /enough { content_by_lua_block { _G.enough = true } }",
            })
            nginx:allow_log("ratelimitly: not_running", "ratelimitly: thread", "lua_max_running_timers are not enough")
            local connection = nginx:connect()
            inspect.run(nginx, case.take .. " return 0", connection)
            system.await("the fail policy", function()
                local result = http.result(connection:get("/many"))
                assert(result == "503 unavailable" or result == "200 allowed", result)
                return result == "503 unavailable"
            end)
            nginx:await_log("ratelimitly: driver: " .. case.says)
            for _ = 1, 200 do
                connection:get("/many")
            end
            assert.is_true(#nginx:log_lines(".") < 15, nginx:log())

            connection:get("/enough")
            system.await("a recovery", function()
                connection:get("/many")
                return nginx:log_lines("ratelimitly: driver: recovered")[1]
            end)
            nginx:allow_log("recovered"):await_result("/one", "429 limited")
        end)
    end

    it("fails what waits when its thread panics, and is ready again without a request", function()
        local server = world.server()
        local nginx = faults.nginx(world.reach(server), { init_worker = "return" })
        nginx:allow_log("panicked", "ratelimitly: not_running", "recovered")
        local function pollers()
            local fds = {}
            for _, descriptor in ipairs(inspect.descriptors(nginx)) do
                fds[descriptor.fd] = descriptor.name:find("eventpoll") and true or nil
            end
            return fds
        end
        local of_nginx = pollers()
        assert.equal("200 allowed", nginx:result("/one"))
        local worker, sockets = inspect.worker(nginx), #inspect.udp_sockets(nginx)

        inspect.freeze(server.process.pid)
        local connection = nginx:connect():send("/one")
        inspect.await_pending(nginx, 1)
        -- tokio panics when it cannot poll.
        local source = 'local ffi = require("ffi") ffi.cdef("int open(const char *, int); int dup2(int, int);")'
        for fd in pairs(pollers()) do
            source = source .. (of_nginx[fd] and "" or (' ffi.C.dup2(ffi.C.open("/dev/null", 0), %d)'):format(fd))
        end
        inspect.run(nginx, source .. " return 0")
        assert.equal("503 unavailable", http.result(connection:receive()))
        nginx:await_log("ratelimitly: driver: the core's thread has stopped")
        assert.equal(1, nginx:metric('ratelimitly_failures_total{cause="not_running"}'))

        server.process:signal("CONT")
        system.await("a recovery", function()
            return nginx:get("/status").status == 200 and nginx:log_lines("ratelimitly: driver: recovered")[1]
        end)
        assert.equal("429 limited", nginx:result("/one"))
        assert.same({ worker, sockets }, { inspect.worker(nginx), #inspect.udp_sockets(nginx) })
    end)

    it("lets 65,536 requests wait, and refuses the next even under fail open", function()
        local server = world.server()
        local nginx = faults.nginx(world.reach(server, "single_round unit=2s"), { fail = "open" })
        nginx:allow_log("ratelimitly: overload")
        assert.equal("200 allowed", nginx:result("/many"))
        -- Nothing is collected before this yields, so the count is exact however slow the machine.
        local fill = [[
            local client = assert(require("resty.ratelimitly.client").new { %s })
            local request, results = { resources = { { bucket = "b", rate = "1r/s" } } }, {}
            local function check()
                local _, err = client:check(request)
                results[err or "decided"] = (results[err or "decided"] or 0) + 1
            end
            local threads = {}
            for i = 1, 65536 + 10 do
                threads[i] = ngx.thread.spawn(check)
            end
            local at_once, allowed, outcome = results.overload, rl.check("many")
            for _, thread in ipairs(threads) do
                ngx.thread.wait(thread)
            end
            return ('[%%d, %%s, "%%s", %%d]'):format(at_once, allowed, outcome, results.timeout or 0)
        ]]
        assert.same({ 10, false, "unavailable", 0 }, inspect.run(nginx, fill:format(world.reach_fields(server))))
        assert.equal(1, nginx:metric('ratelimitly_failures_total{cause="overload"}'))
        inspect.await_pending(nginx, 0)
        assert.equal("200 allowed", nginx:result("/many"))
    end)
end)
