local json = require("dkjson")
local spellings = require("support.spellings")
local system = require("support.system")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local ZONES = { z = { bucket = "user=$arg_user", rate = "1r/h" } }

local function requests(name, outcome)
    return ('ratelimitly_requests_total{scope="%s",outcome="%s"}'):format(name, outcome)
end

-- The text, once Prometheus's own parser and linter have passed it.
local function scrape(nginx)
    local response = nginx:get("/metrics")
    assert.equal("text/plain; version=0.0.4; charset=utf-8", response.headers["content-type"])
    assert.equal("", system.run("promtool check metrics <" .. system.write(nginx.dir .. "/scraped", response.body)))
    return response.body
end

local function status(nginx)
    local response = nginx:get("/status")
    assert.equal("application/json", response.headers["content-type"])
    return response.status, assert(json.decode(response.body))
end

describe("metrics", function()
    after_each(world.clean_up)

    both("add up over workers, outlive a reload, and have no series for a bucket", function(start)
        local nginx = start(world.server(), { zones = ZONES, scopes = { api = scope({ "z" }) } }, { workers = 2 })
        local function load(first_user)
            local _, workers = nginx:tally(function(i)
                return "/api?user=" .. first_user + i % 100
            end, 300, 30)
            assert.truthy(next(workers, (next(workers))), "one worker served everything")
        end
        load(0)
        local lines = select(2, scrape(nginx):gsub("\n", ""))
        nginx:reload()
        load(100)
        assert.same(
            { 200, 400 },
            { nginx:metric(requests("api", "allowed")), nginx:metric(requests("api", "limited")) }
        )
        nginx:await_metric("ratelimitly_decision_duration_seconds_count", 600)
        assert.equal(600, nginx:metric('ratelimitly_decision_duration_seconds_bucket{le="+Inf"}'))
        assert.equal(lines, select(2, scrape(nginx):gsub("\n", "")))
    end)

    both("escape any scope's name", function(start)
        local labels = {
            ['a"b\\c'] = 'a\\"b\\\\c',
            ["two\nlines"] = "two\\nlines",
            ["} 1 # %s,\t"] = "} 1 # %s,\t",
            ["caf\195\169"] = "caf\195\169",
            ["latin\233"] = "latin\239\191\189",
        }
        local scopes = {}
        for name in pairs(labels) do
            scopes[name] = scope({ "z" })
        end
        local nginx = start(world.responder(), { zones = ZONES, scopes = scopes }, {
            server = [[
                location / {
                    access_by_lua_block { rl.access(ngx.unescape_uri(ngx.var.args)) }
                    content_by_lua_block { ngx.print("ok") }
                }
            ]],
        })
        for name, label in pairs(labels) do
            assert.equal("200 allowed", nginx:result("/?" .. require("socket.url").escape(name)))
            assert.equal(1, nginx:metric(requests(label, "allowed")), label)
        end
        scrape(nginx)
    end)

    both("count failures, replays, dropped datagrams, reports and time", function(start)
        local responder = world.responder()
        local nginx = start(responder, {
            protocol = 1,
            zones = ZONES,
            trackers = { t = { service = "s" }, huge = { service = "s", buffer_size = 33 } },
            scopes = { api = scope({ "z" }), sent = { report = "t" }, dropped = { report = "huge" } },
        })
        nginx:allow_log("ratelimitly: mismatch", "buffer_size")
        assert.equal(0, nginx:metric('ratelimitly_failures_total{cause="timeout"}'))
        scrape(nginx)
        for _, case in ipairs({
            { 'failures_total{cause="mismatch"}', "reply { resources = {} }" },
            { 'dropped_datagrams_total{reason="invalid"}', 'reply { secret = ("x"):rep(32) } reply()' },
            { 'dropped_datagrams_total{reason="unexpected"}', 'reply { id = ("0"):rep(32) } reply()' },
            { "replays_total", "if count > 4 then reply() end" },
            { 'reports_total{result="sent"}', path = "/sent" },
            { 'reports_total{result="dropped"}', path = "/dropped" },
        }) do
            responder:script(case[2] or "")
            nginx:get(case.path or "/api")
            nginx:await_metric("ratelimitly_" .. case[1], 1)
        end
        -- The replayed request took a round of 600 ms.
        assert.equal(4, nginx:metric("ratelimitly_decision_duration_seconds_count"))
        assert.is_true(nginx:metric('ratelimitly_decision_duration_seconds_bucket{le="0.5"}') < 4)
        local seconds = nginx:metric("ratelimitly_decision_duration_seconds_sum")
        assert.is_true(seconds >= 0.6 and seconds < 60, seconds)
        scrape(nginx)
    end)
end)

describe("status()", function()
    after_each(world.clean_up)

    both("is 503 until DNS names a server, then shows every worker ready", function(start)
        local server, dns = world.server(), world.dns()
        local nginx = start(server, {
            dns_srv = dns.name,
            dns_resolver = { dns.address },
            zones = ZONES,
            scopes = { api = scope({ "z" }) },
        }, { workers = 2 })
        nginx:await_log("ratelimitly: dns: ")
        local code, body = status(nginx)
        assert.same({ 503, false, 2 }, { code, body.ready, #body.workers })
        assert.equal(0, nginx:metric("ratelimitly_known_servers"))

        dns:publish({ servers = { server, { id = 2, ip = "127.0.0.1", port = server.port } } })
        system.await("both workers", function()
            code, body = status(nginx)
            return body.workers[1].ready and body.workers[2].ready
        end)
        assert.same({ 200, true }, { code, body.ready })
        assert.matches("^%d+%.%d+%.%d+", body.version)
        local pids = nginx:workers()
        for i, worker in ipairs(body.workers) do
            assert.same({ id = i - 1, pid = worker.pid, ready = true, servers = 2, breaker_open = false }, worker)
        end
        assert.equal(pids[1] + pids[2], body.workers[1].pid + body.workers[2].pid)
        assert.equal(2, nginx:metric("ratelimitly_known_servers"))
    end)

    it("becomes ready without init_worker or any traffic, and notices a worker that has stopped", function()
        local nginx = world.nginx({
            workers = 2,
            listen = "",
            init_worker = "return",
            directives = world.reach(world.server()) .. "scope api {}",
        })
        local pids = system.await("two workers", function()
            return #nginx:workers() == 2 and nginx:workers()
        end)
        local function ready()
            local found = {}
            for _, worker in ipairs(select(2, status(nginx)).workers) do
                found[#found + 1] = worker.ready and worker.pid or nil
            end
            return #found == 1 and found[1]
        end
        for i, pid in ipairs(pids) do
            system.signal(pids[3 - i], "STOP")
            local awaited, err = pcall(system.await, "one ready worker", function()
                -- Until it has stopped, the other worker may take the wake-up for our connection.
                return system.read("/proc/" .. pids[3 - i] .. "/stat"):find("%) T") and ready() == pid
            end)
            system.signal(pids[3 - i], "CONT")
            assert(awaited, err)
        end
    end)

    it("is 503 when there is no key, and so no client", function()
        local nginx = world.nginx({ directives = "scope api {}" })
        local code, body = status(nginx)
        assert.same({ 503, { { id = 0, ready = false, servers = 0, breaker_open = false } } }, { code, body.workers })
        scrape(nginx)
    end)
end)
