local faults = require("support.faults")
local spellings = require("support.spellings")
local system = require("support.system")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local HASTY = { kind = "single_round", unit = "30ms" }
local SILENT = { script = "return" }
-- No decision, and no waiting for it.
local USELESS = { script = "reply { resources = {}, guards = {} }" }

local function failures(nginx, cause)
    return nginx:metric(('ratelimitly_failures_total{cause="%s"}'):format(cause))
end

local function troubled(nginx)
    return nginx:allow_log("ratelimitly: timeout", "ratelimitly: breaker", "ratelimitly: mismatch")
end

describe("in an outage,", function()
    after_each(world.clean_up)

    both("the breaker opens after five timeouts, probes, and closes on a reply", function(start)
        local responder = world.responder(SILENT)
        local nginx = troubled(start(responder, {
            breaker = true,
            fail = "close",
            policy = { kind = "single_round", unit = "100ms" },
            zones = { z = { bucket = "b", rate = "1r/h" } },
            scopes = { api = scope({ "z" }) },
        }))
        nginx:tally("/api", 4, 4)
        assert.equal(0, nginx:metric("ratelimitly_breaker_open"))
        local opened = system.now()
        nginx:get("/api")
        assert.equal(1, nginx:metric("ratelimitly_breaker_open"))
        assert.matches('"breaker_open":true', nginx:get("/status").body)

        system.await("two probes", function()
            assert.same({ ["429 unavailable"] = 20 }, (nginx:tally("/api", 20, 20)))
            return failures(nginx, "timeout") >= 7
        end)
        assert.is_true(failures(nginx, "timeout") - 5 <= (system.now() - opened) / 0.25, "probes came too often")
        assert.is_true(failures(nginx, "breaker") > 0)

        responder:script("reply()")
        nginx:await_result("/api", "200 allowed")
        assert.equal(0, nginx:metric("ratelimitly_breaker_open"))
        system.await("the recovery's line", function()
            return nginx:get("/api") and nginx:log_lines("ratelimitly: breaker: recovered")[1]
        end)
    end)

    both("every request waits unless the breaker is on", function(start)
        local nginx = troubled(start(world.responder(SILENT), {
            policy = HASTY,
            zones = { z = { bucket = "b", rate = "1r/h" } },
            scopes = { api = scope({ "z" }) },
        }))
        assert.same({ ["200 unavailable"] = 12 }, (nginx:tally("/api", 12, 6)))
        assert.same({ 12, 0 }, { failures(nginx, "timeout"), failures(nginx, "breaker") })
    end)

    both("two workers hold a zone to its local_rate together, until the server is back", function(start)
        local server = world.server()
        local nginx = troubled(start(server, {
            breaker = true,
            fail = "local",
            policy = { kind = "single_round", unit = "100ms" },
            zones = { z = { bucket = "b", rate = "100000r/h", local_rate = "100r/h" } },
            scopes = { api = scope({ "z" }) },
        }, { workers = 2 }))
        server.process:signal("STOP")
        local results, workers = nginx:tally("/api", 1000, 50)
        assert.same({ ["200 local_allowed"] = 100, ["429 local_limited"] = 900 }, results)
        assert.truthy(next(workers, (next(workers))), "one worker served everything")
        assert.is_true(failures(nginx, "breaker") > 0)
        assert.equal("-", nginx:get("/api").verdict)

        nginx:reload()
        assert.equal("429 local_limited", nginx:result("/api"))
        server.process:signal("CONT")
        nginx:await_result("/api", "200 allowed")
    end)

    both("local limits keep groups whole, count cost, follow templates and pass guards", function(start)
        local nginx = troubled(start(world.responder(USELESS), {
            fail = "local",
            status = { limited = 420, unavailable = 503 },
            zones = {
                wide = { bucket = "wide", rate = "5r/h" },
                narrow = { bucket = "narrow", rate = "9r/s", local_rate = "1r/h" },
                user = { bucket = "$arg_user", rate = "4r/h", local_rate = "$arg_rate", cost = "$arg_cost" },
                brief = { bucket = "brief", rate = "1r/h", local_rate = "1r/s" },
            },
            groups = { both = { "wide", "narrow" } },
            trackers = { t = { service = "s" } },
            guards = { g = { tracker = "t", threshold = "1ms" } },
            scopes = {
                both = { rules = { { group = "both" } } },
                twice = scope({ "wide", "wide" }),
                user = scope({ "user" }),
                brief = scope({ "brief" }),
                guard = { rules = { { guards = { "g" } } } },
            },
        }))
        for _, case in ipairs({
            { "/both", 1 },
            -- The five refusals above took nothing from "wide".
            { "/twice", 2 },
            { "/user?user=a&rate=10r/h&cost=3", 3 },
            { "/user?user=a&rate=10r/h&cost=1", 1 },
            { "/user?user=b&rate=10r/h&cost=2", 5 },
            -- A local_rate that does not render gives way to the rate.
            { "/user?user=c&cost=1", 4 },
        }) do
            local expected = { ["200 local_allowed"] = case[2], ["420 local_limited"] = 6 - case[2] }
            assert.same(expected, nginx:tally(case[1], 6), case[1])
        end
        assert.same({ ["200 local_allowed"] = 3 }, (nginx:tally("/guard", 3)))
        nginx:await_result("/brief", "420 local_limited")
        nginx:await_result("/brief", "200 local_allowed")
    end)

    both("a refused request costs no other its tokens, however they interleave", function(start)
        local nginx = troubled(start(world.responder(SILENT), {
            breaker = true,
            fail = "local",
            policy = HASTY,
            zones = { z = { bucket = "b", rate = "1500r/h", cost = "$arg_cost" } },
            scopes = { api = scope({ "z" }) },
        }, { workers = 4 }))
        local results = nginx:tally(function(i)
            return "/api?cost=" .. (i % 2 == 0 and 1 or 60000)
        end, 3000, 100)
        assert.same({ ["200 local_allowed"] = 1500, ["429 local_limited"] = 1500 }, results)
    end)

    both("a flood of new buckets fails no request, and no spent count is forgotten for it", function(start)
        local nginx = troubled(start(world.responder(SILENT), {
            fail = "local",
            breaker = true,
            memory = "1m",
            policy = HASTY,
            zones = { one = { bucket = "one", rate = "1r/h" }, each = { bucket = "$request_id", rate = "5r/h" } },
            scopes = { one = scope({ "one" }), each = scope({ "each" }) },
        })):allow_log("ratelimitly: memory")
        assert.equal("200 local_allowed", nginx:result("/one"))
        assert.matches("70000 2xx", system.run(faults.h2load(nginx, "/each", 70000, 100)))
        assert.is_true(nginx:metric("ratelimitly_evictions_total") > 50000)
        assert.equal("429 local_limited", nginx:result("/one"))
    end)

    for client, server in pairs({ [1] = 2, [2] = 1 }) do
        both(("the log suspects protocol %d when only guards go unanswered"):format(client), function(start)
            local nginx = troubled(start(world.server({ protocol = server }), {
                protocol = client,
                policy = { kind = "single_round", unit = "100ms" },
                zones = { z = { bucket = "b", rate = "1000r/s" } },
                trackers = { t = { service = "s" } },
                guards = { g = { tracker = "t", threshold = "1s" } },
                scopes = { plain = scope({ "z" }), guarded = { rules = { { zone = "z", guards = { "g" } } } } },
            }))
            system.await("the hint", function()
                nginx:get("/plain")
                assert.equal("200 unavailable", nginx:result("/guarded"))
                return nginx:log_lines("ratelimitly: protocol: ")[1]
            end)
            assert.matches("likely cause is protocol, which is " .. client, nginx:await_log("ratelimitly: protocol: "))
        end)
    end

    it("the log does not suspect the protocol when nothing is answered", function()
        local nginx = troubled(world.nginx({
            directives = world.reach(world.responder(SILENT), "single_round unit=10ms") .. [[
                ratelimitly_zone z bucket=b rate=1r/s;
                ratelimitly_tracker t service=s;
                ratelimitly_guard g tracker=t threshold=1s;
                scope s0 { ratelimitly zone=z; }
                scope s1 { ratelimitly guard=g; }
            ]],
        }))
        nginx:tally(function(i)
            return "/s" .. i % 2
        end, 12)
        nginx:reload()
        assert.same({}, nginx:log_lines("ratelimitly: protocol"))
    end)
end)
