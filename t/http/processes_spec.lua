local faults = require("support.faults")
local http = require("support.http")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

describe("nginx's processes", function()
    after_each(world.clean_up)

    for _, case in ipairs({
        { signal = "QUIT", answer = "503 unavailable" },
        { signal = "TERM" },
        { signal = "QUIT", main = "worker_shutdown_timeout 100ms;" },
        { signal = "QUIT", main = "master_process off;" },
        { signal = "TERM", main = "master_process off;" },
    }) do
        it(
            ("exit on %s while a request and a look-up wait; %s"):format(case.signal, case.main or "defaults"),
            function()
                local server, dns = world.server(), world.dns()
                inspect.freeze(dns.process.pid)
                local nginx = faults.nginx(world.reach(server, nil, dns), { main = case.main, log_level = "notice" })
                nginx:allow_log("ratelimitly: no_server", "ratelimitly: dns")
                local waiting = nginx:connect():send("/many")
                inspect.await_pending(nginx, 1)
                nginx.process:signal(case.signal)
                if case.answer then
                    assert.equal(case.answer, http.result(waiting:receive()))
                end
                nginx.process:wait()
                local alone = case.main == "master_process off;"
                assert.equal(1, #nginx:log_lines(alone and ": exit$" or "worker process %d+ exited with code 0"))
            end
        )
    end

    it("never share request IDs: not workers, a killed one's replacement, or those of a reload", function()
        local responder = world.responder()
        local nginx = faults.nginx(world.reach(responder, "single_round unit=2s"), { workers = 2 })
        local function serve()
            local results, workers = nginx:tally("/many", 40, 40)
            assert.same({ ["200 allowed"] = 40 }, results)
            assert.truthy(next(workers, (next(workers))), "one worker served everything")
        end
        serve()
        system.signal(inspect.worker(nginx), "KILL")
        nginx:await_log("exited on signal 9")
        nginx:allow_log("shared memory zone .* was locked by")
        serve()
        nginx:reload()
        serve()
        local seen = {}
        for _, request in ipairs(responder:received("request", 120)) do
            assert.is_nil(seen[request.id])
            seen[request.id] = true
        end
    end)

    it("need no root, and the workers need not read the key's file", function()
        local dir, server = world.dir(), world.server()
        system.run("chmod 600 " .. system.write(dir .. "/api.key", server.key))
        local reach = world.reach(server):gsub("auth_key [^;]+", "auth_key_file api.key")
        local nginx = faults.nginx(reach, { dir = dir })
        assert.matches("\nUid:%s+[1-9]", system.read("/proc/" .. inspect.worker(nginx) .. "/status"))
        assert.same({ ["200 allowed"] = 1, ["429 limited"] = 1 }, (nginx:tally("/one", 2)))
    end)

    it("decide under master_process off", function()
        local nginx = faults.nginx(world.reach(world.server()), { main = "master_process off;" })
        assert.same({ ["200 allowed"] = 1, ["429 limited"] = 1 }, (nginx:tally("/one", 2)))
    end)

    for name, init_worker in pairs({ with = "rl.init_worker()", without = "return" }) do
        it("refuse lua_code_cache off by name, and pile up no threads, " .. name .. " init_worker", function()
            local options = { http = "lua_code_cache off;", init_worker = init_worker }
            local nginx = faults.nginx(world.reach(world.server()), options)
            -- ngx_lua never closes a request's VM while a timer holds it, and says so at exit.
            nginx:allow_log("lua_code_cache is off", "ratelimitly: not_running", "lua sema mm: freeing a block")
            assert.equal(name == "with" and "503 unavailable" or "200 allowed", nginx:result("/many"))
            assert.same({ ["503 unavailable"] = 10 }, (nginx:tally("/many", 10)))
            nginx:await_log("lua_code_cache off is not supported")
            assert.matches("\nThreads:%s+2\n", system.read("/proc/" .. inspect.worker(nginx) .. "/status"))
        end)
    end
end)
