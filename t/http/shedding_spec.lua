-- Gradual shedding, judged by what a real backend with a pool and a queue goes on serving.
local system = require("support.system")
local traffic = require("support.traffic")
local world = require("support.world")

local DIRECTIVES = [[
    ratelimitly_tracker backend service=shop %s;
    ratelimitly_guard   brisk   tracker=backend threshold=200ms %s;
    ratelimitly_guard   alive   tracker=backend threshold=2s;
    scope api      { ratelimitly guard=brisk; ratelimitly_report backend; }
    scope guarded  { ratelimitly guard=brisk; }
    scope reported { ratelimitly_report backend; }
    scope checkout { ratelimitly guard=alive; ratelimitly_report backend; }
]]

local STORES = {
    embedded = function()
        return world.reach(world.embedded)
    end,
    ["a server"] = function()
        return world.reach(world.server())
    end,
}

local function start(reach, options)
    options = options or {}
    options.directives = reach .. DIRECTIVES:format(options.tracker or "", options.guard or "")
    return traffic.start(options)
end

-- The backend serves 100 a second.
local function run(site, clients, seconds, from)
    return site:begin({ pool = 4, clients = clients, seconds = seconds, from = from })
end

local function assert_keeps_serving(result, least)
    assert.is_true(result.goodput > (least or 0.7), "goodput " .. result.goodput)
    assert.is_true(result.refused > 0.2, "refused " .. result.refused)
end

describe("a gradual guard", function()
    after_each(world.clean_up)

    for name, reach in pairs(STORES) do
        it("keeps an overloaded backend serving through a reload and a kill, and shows it, with " .. name, function()
            local site = start(reach())
            local nginx = site.hosts[1]:allow_log("exited on signal 9", "ratelimitly: timeout")
            assert.matches('\nratelimitly_guard_limit{guard="brisk"} +Inf\n', nginx:scrape().body, 1, true)
            run(site, { { path = "/api", rate = 300 } }, 6, 2)
            system.await("a limit, and requests in progress", function()
                return nginx:scrape().body:find('guard_limit{guard="brisk"} %d')
                    and nginx:metric('ratelimitly_guard_in_progress{guard="brisk"}') > 0
            end)
            nginx:reload()
            system.signal(nginx:workers()[1], "KILL")
            assert_keeps_serving(site:results()[1])
            assert.is_true(nginx:metric('ratelimitly_decisions_total{by="host"}') > 100)
            nginx:await_metric('ratelimitly_guard_in_progress{guard="brisk"}', 0)
        end)
    end

    it("serves everyone again soon after a spike, where shed=all stays shut", function()
        local spike = { { path = "/api", rate = { 30, 150, 0, 3 } } }
        local gradual = run(start(STORES.embedded()), spike, 7, 6)
        local all = run(start(STORES.embedded(), { guard = "shed=all" }), spike, 7, 6)
        assert.equal(1, gradual:results()[1].served)
        assert.equal(0, all:results()[1].served)
    end)

    it("sheds for a slow backend whose clients give up, and the lesser class first", function()
        local clients = { { path = "/api", rate = 100 }, { path = "/checkout", rate = 10 } }
        local plan = { pool = 4, service = 0.1, clients = clients, seconds = 7, from = 5 }
        local searches, checkouts = unpack(start(STORES.embedded()):begin(plan):results())
        assert_keeps_serving(searches, 0.3)
        assert.equal(0, checkouts.refused)
        assert.is_true(checkouts.served > 0.9, checkouts.served)
    end)

    it("with fair serves a quiet tenant beside one that floods", function()
        local clients = { { path = "/api?who=quiet", rate = 15 }, { path = "/api?who=loud", rate = 400 } }
        local quiet, loud = unpack(run(start(STORES.embedded(), { guard = "fair=$arg_who" }), clients, 6, 3):results())
        assert.is_true(quiet.served > 0.75, quiet.served)
        assert_keeps_serving(loud, 0.5)
    end)

    it("does the same where the guard and the report are in different scopes", function()
        local sites = {}
        for i, order in ipairs({ { "guarded", "reported" }, { "reported", "guarded" } }) do
            local server = ([[
                location = /two { access_by_lua_block { rl.access("%s") } try_files /none @then; }
                location @then { access_by_lua_block { rl.access("%s") } proxy_pass http://127.0.0.1:{{backend}}; }
            ]]):format(unpack(order))
            local clients = { { path = "/two?who=quiet", rate = 15 }, { path = "/two?who=loud", rate = 250 } }
            sites[i] = run(start(STORES.embedded(), { guard = "fair=$arg_who", server = server }), clients, 6, 3)
        end
        for _, site in ipairs(sites) do
            local quiet, loud = unpack(site:results())
            assert.is_true(quiet.served > 0.75, quiet.served)
            assert_keeps_serving(loud, 0.5)
        end
    end)

    it("is not stopped by cheap requests, or by clients that hang up", function()
        local patient = { path = "/api", rate = 200 }
        local cheap = run(start(STORES.embedded()), { patient, { path = "/api?cheap", rate = 300 } }, 6, 3)
        local rude = run(start(STORES.embedded()), { patient, { path = "/api", rate = 100, patience = 0.01 } }, 6, 3)
        assert_keeps_serving(cheap:results()[1])
        assert_keeps_serving(rude:results()[1], 0.4)
    end)

    -- Each comes far more often than the other clients, and the tracker is told of few samples.
    for name, others in pairs({
        ["slow readers"] = { path = "/api?cheap&big", stays = 0.5 },
        ["slow readers with no upstream"] = { path = "/big", stays = 0.5 },
        ["idle streams"] = { path = "/api?cheap&stream", stays = 1.5 },
        ["slow uploads"] = { path = "/api?cheap", upload = 0.5 },
        ["slow uploads that are passed on as they come"] = { path = "/unbuffered?cheap", upload = 0.5 },
        ["uploads that are passed on and never end"] = {
            path = "/unbuffered?cheap",
            upload = 0.1,
            stalls = true,
            served = 0,
        },
        ["slow uploads with no upstream"] = { path = "/local", upload = 0.5 },
        ["clients that hang up"] = { path = "/api", patience = 0.005, served = 0 },
        ["requests that miss log()"] = { path = "/unlogged?cheap" },
    }) do
        it("sheds nothing from a healthy backend for " .. name, function()
            local sites = {}
            for i, tracker in ipairs({ "max_samples=8", "max_samples=8 source=upstream" }) do
                others.rate = 60
                sites[i] = start(STORES.embedded(), {
                    tracker = tracker,
                    listen = "sndbuf=16k",
                    server = [[
                        access_by_lua_block { rl.access("api") }
                        location = /unbuffered { proxy_request_buffering off; proxy_pass http://127.0.0.1:{{backend}}; }
                        location = /unlogged { log_by_lua_block { return } proxy_pass http://127.0.0.1:{{backend}}; }
                        location = /big { content_by_lua_block { ngx.print(("x"):rep(2 ^ 20)) } }
                        location = /local { content_by_lua_block { ngx.req.read_body() ngx.print("ok") } }
                    ]],
                })
                sites[i]:begin({ pool = 64, clients = { { path = "/api", rate = 4 }, others }, seconds = 2.2 })
            end
            for _, site in ipairs(sites) do
                local results = site:results()
                assert.same({ 1, 0 }, { results[1].served, results[2].refused })
                assert.is_true(results[2].served >= (others.served or 1))
            end
        end)
    end

    it("does not take the wait for far servers, or a zone's delay, for the backend's time", function()
        local nginx = world.nginx({
            directives = world.reach(world.relay(world.responder(), 60)) .. [[
                ratelimitly_tracker backend service=shop;
                ratelimitly_guard   brisk   tracker=backend threshold=30ms;
                scope api { ratelimitly guard=brisk; ratelimitly_report backend; }
            ]],
        })
        assert.same({ ["200 allowed"] = 120 }, (nginx:tally("/api", 120, 20)))
        nginx:reload({
            directives = [[
                ratelimitly_server embedded;
                ratelimitly_zone    paced   bucket=all rate=100r/s burst=100 delay=0;
                ratelimitly_tracker backend service=shop max_samples=8;
                ratelimitly_guard   brisk   tracker=backend threshold=30ms;
                scope api { ratelimitly zone=paced guard=brisk; ratelimitly_report backend; }
            ]],
        })
        assert.same({ ["200 allowed"] = 120 }, (nginx:tally("/api", 120, 40)))
    end)

    it("works in the library", function()
        local site = traffic.start({
            init = 'client = assert(require("resty.ratelimitly.client").new { server = "embedded" })',
            init_worker = "",
            server = [[
                location = /library {
                    access_by_lua_block {
                        local guard = { service = "shop", threshold = "200ms", fair = ngx.var.arg_who }
                        if not assert(client:check { guards = { guard } }).allowed then ngx.exit(503) end
                    }
                    proxy_pass http://127.0.0.1:{{backend}};
                    log_by_lua_block {
                        local seconds = tonumber(ngx.var.upstream_response_time)
                        local tracker = { service = "shop", fair = ngx.var.arg_who }
                        assert(not seconds or client:report(tracker, 1000 * seconds))
                    }
                }
            ]],
        })
        local clients = { { path = "/library?who=quiet", rate = 15 }, { path = "/library?who=loud", rate = 300 } }
        local quiet, loud = unpack(run(site, clients, 6, 3):results())
        assert.is_true(quiet.served > 0.75, quiet.served)
        assert_keeps_serving(loud, 0.5)
    end)
end)

describe("a guard that the servers fail", function()
    after_each(world.clean_up)

    local function failing(guard)
        local responder = world.responder({ script = "reply { latencies = { 900 } }" })
        local directives = world.reach(responder) .. "ratelimitly_headers ietf;" .. DIRECTIVES:format("", guard)
        return world.nginx({ directives = directives }):allow_log("ratelimitly: shed"), responder
    end

    it("refuses at first with a short, jittered wait, and then lets a probe through, which reports", function()
        local nginx, responder = failing("")
        local began, waits = system.now(), {}
        system.await("a probe", function()
            local response = nginx:get("/api")
            waits[response.headers["retry-after"] or "none"] = true
            return response.status == 200
        end)
        assert.is_true(system.now() - began >= 1)
        assert.same({ ["1"] = true, ["2"] = true, ["3"] = true, none = true }, waits)
        assert.equal(1, #responder:received("report", 1))
    end)

    it("under shed=all refuses for as long as they do, and tells no wait", function()
        local nginx, responder = failing("shed=all")
        local began, requests = system.now(), 0
        while system.now() - began < 1.5 do
            local response = nginx:get("/api")
            assert.same({ 429 }, { response.status, response.headers["retry-after"] })
            requests = requests + 1
        end
        assert.equal(requests, #responder:received("request"))
    end)
end)
