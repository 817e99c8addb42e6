local faults = require("support.faults")
local http = require("support.http")
local inspect = require("support.inspect")
local system = require("support.system")
local tablex = require("pl.tablex")
local translation = require("support.translation")
local world = require("support.world")

local LUA_ALONE = [[
    pid nginx.pid;
    events { worker_connections 2048; }
    http {
        access_log off;
        keepalive_requests 100000000;
        server {
            listen 127.0.0.1:{{h2_port}} http2;
            location / { access_by_lua_block { return } content_by_lua_block { ngx.print("ok") } }
        }
    }
]]

describe("at volume,", function()
    after_each(world.clean_up)

    it("a million distinct buckets leave the worker flat, and the local server within its bound", function()
        local plain = world.nginx({ conf = LUA_ALONE })
        assert.matches("200000 2xx", system.run(faults.h2load(plain, "/", 200000, 100)))
        local baseline = inspect.resident_kb(plain:workers()[1])

        local server = world.server({ key = world.keygen() })
        local scope = "ratelimitly_zone each bucket=$request_id rate=1r/h; scope each { ratelimitly zone=each; }"
        local nginx = faults.nginx(world.reach(server) .. scope)
        local worker, sent = inspect.worker(nginx), 0
        local function after(total)
            system.run(faults.h2load(nginx, "/each", total - sent, 100))
            sent = total
            local kb, server_kb = inspect.resident_kb(worker), inspect.resident_kb(server.process.pid)
            print(
                ("        %7d requests: worker %d kB (Lua alone %d), server %d kB"):format(
                    sent,
                    kb,
                    baseline,
                    server_kb
                )
            )
            assert.is_true(kb - baseline < 10000)
            return { kb = kb, server_kb = server_kb, held = { #inspect.descriptors(nginx), inspect.timers(nginx) } }
        end
        local warm, full, past = after(100000), after(1100000), after(1400000)
        assert.is_true(past.kb - warm.kb < 1024)
        assert.same(warm.held, past.held)
        assert.is_true(past.server_kb < full.server_kb * 1.1)
        assert.equal(sent, nginx:metric('ratelimitly_requests_total{scope="each",outcome="allowed"}'))
        assert.equal(sent - 2 ^ 20, server:metric("evictions_total"))
    end)

    for name, case in pairs({
        ["under embedded"] = { decider = "server", zone = "" },
        ["with accounts and the local server"] = { decider = "credit", zone = "lease=1s credit=1", serves = true },
    }) do
        it("ten million distinct buckets leave memory flat, and a spent bucket spent, " .. name, function()
            local store = case.serves and world.server({ key = world.keygen() }) or world.embedded
            local scope =
                "ratelimitly_zone each bucket=$request_id rate=5r/100h %s; scope each { ratelimitly zone=each; }"
            local nginx = faults.nginx(world.reach(store) .. scope:format(case.zone)):allow_log("ratelimitly: memory")
            local pids, sent = { inspect.worker(nginx), store.process and store.process.pid }, 0
            local function after(total)
                system.run(faults.h2load(nginx, "/each", total - sent, 100))
                sent = total
                local kb = tablex.imap(inspect.resident_kb, pids)
                print(("        %8d buckets: %s kB"):format(sent, table.concat(kb, " and ")))
                assert.equal("429 limited", nginx:result("/one"))
                return kb
            end
            assert.equal("200 allowed", nginx:result("/one"))
            after(1000)
            local full = after(3000000)
            for i, kb in ipairs(after(10000000)) do
                assert.is_true(kb < 1.03 * full[i])
            end
            assert.equal(sent, nginx:metric('ratelimitly_requests_total{scope="each",outcome="allowed"}'))
            assert.is_true(nginx:metric(('ratelimitly_decisions_total{by="%s"}'):format(case.decider)) > sent / 2)
        end)
    end

    it("a request costs no more with 10,000 waiting than with 1,000", function()
        local server = world.server()
        inspect.freeze(server.process.pid)
        local nginx = faults.nginx(world.reach(server), { fail = "open" }):allow_log("ratelimitly: timeout")
        local worker = inspect.worker(nginx)
        local function cost(waiting)
            local before = system.cpu_us(worker)
            local load = world.spawn(faults.h2load(nginx, "/many", 5 * waiting, waiting))
            inspect.await_pending(nginx, waiting)
            local kb = inspect.resident_kb(worker)
            load:wait(60)
            assert.matches(5 * waiting .. " 2xx", load:output())
            local each = (system.cpu_us(worker) - before) / (5 * waiting)
            print(("        %5d waiting: %.0f us a request, worker %d kB"):format(waiting, each, kb))
            return each
        end
        local few = cost(1000)
        assert.is_true(cost(10000) < 2 * few)
    end)

    for name, rule in pairs({ ["the same rules"] = "", ["rules of their own"] = "ratelimitly_label s%d;" }) do
        it("translate takes time in proportion to the servers that share an include, with " .. name, function()
            local function seconds(count)
                local sites = {}
                for n = 1, count do
                    sites[n] = ("server { server_name s%d; " .. rule .. " include api.conf; }\n"):format(n, n)
                end
                local run = translation.run({
                    http = table.concat(sites),
                    files = { ["api.conf"] = "location /api { ratelimitly zone=a; }" },
                })
                assert.equal(0, run.code, run.output)
                print(("        %4d servers: %.2f s"):format(count, run.seconds))
                return run.seconds
            end
            local few = seconds(1000)
            assert.is_true(seconds(8000) < 16 * few)
        end)
    end

    it("a million junk datagrams at each socket cost no memory and no decision", function()
        local nginx = faults.nginx(world.reach(world.server()))
        assert.equal("200 allowed", nginx:result("/one"))
        local worker, sockets, before = inspect.worker(nginx), inspect.udp_sockets(nginx), nil
        for round = 1, 1000 do
            local connection = nginx:connect():send("/one")
            for _, socket in ipairs(sockets) do
                faults.flood(socket.port, { "!", ("RL"):rep(60), ("\255"):rep(1200) }, 1000)
            end
            assert.equal("429 limited", http.result(connection:receive()))
            connection:close()
            before = round == 100 and inspect.resident_kb(worker) or before
        end
        print(("        the worker grew by %d kB"):format(inspect.resident_kb(worker) - before))
        assert.is_true(inspect.resident_kb(worker) - before < 1024)
    end)
end)
