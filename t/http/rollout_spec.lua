local spellings = require("support.spellings")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local CHECK = [[
    location ~ ^/check/(?<scope>\w+) {
        content_by_lua_block { ngx.print(("%s %s"):format(rl.check(ngx.var.scope))) }
    }
]] .. require("support.nginx").BY_NAME

describe("a dry run", function()
    after_each(world.clean_up)

    both("serves, counts and reports what it would have refused", function(start)
        local responder = world.responder()
        local nginx = start(responder, {
            dry_run = true,
            fail = "close",
            headers = "ietf",
            zones = { z = { bucket = "b", rate = "1r/h", cost = "$arg_cost" } },
            trackers = { t = { service = "s" } },
            guards = { g = { tracker = "t", threshold = "100ms" } },
            scopes = {
                dry = { rules = { { zone = "z", guards = { "g" } } }, report = "t" },
                wet = { inherits = "dry", dry_run = false, report = false },
            },
        }, { server = CHECK })
        nginx:allow_log("ratelimitly: mismatch", "ratelimitly: invalid")
        for i, case in ipairs({
            { "reply { deficits = { 1 } }", 1, "limited", "deny" },
            { "reply { latencies = { 100 } }", 1, "shed", "deny" },
            { "reply { resources = {} }", 1, "unavailable", "-" },
            { "reply()", 0, "invalid", "-" },
        }) do
            local script, cost, outcome, verdict = unpack(case)
            responder:script(script)
            local response = nginx:get("/dry?cost=" .. cost)
            assert.same({ "ok", outcome, verdict }, { response.body, response.outcome, response.verdict })
            assert.is_nil(response.headers["retry-after"])
            assert.equal(1, nginx:metric(('ratelimitly_requests_total{scope="dry",outcome="%s"}'):format(outcome)))
            assert.equal("true " .. outcome, nginx:get("/check/dry?cost=" .. cost).body)
            assert.equal(2 * i, #responder:received("report", 2 * i))

            assert.equal("429 " .. outcome, nginx:result("/wet?cost=" .. cost))
            assert.equal("false " .. outcome, nginx:get("/check/wet?cost=" .. cost).body)
        end
    end)

    both("serves what local limits would have refused", function(start)
        local nginx = start(world.responder({ script = "reply { resources = {} }" }), {
            fail = "local",
            zones = { z = { bucket = "b", rate = "1r/h" } },
            scopes = { dry = scope({ "z" }, { dry_run = true }) },
        })
        nginx:allow_log("ratelimitly: mismatch")
        assert.same({ ["200 local_allowed"] = 1, ["200 local_limited"] = 2 }, (nginx:tally("/dry", 3)))
    end)

    both("can try a tighter limit beside the one in force", function(start)
        local nginx = start(world.server(), {
            zones = { old = { bucket = "old", rate = "3r/h" }, new = { bucket = "new", rate = "1r/h" } },
            scopes = { api = scope({ "old" }), dry = scope({ "new" }, { dry_run = true }) },
        }, {
            server = [[
                location /api {
                    access_by_lua_block { rl.check("dry") rl.access("api") }
                    content_by_lua_block { ngx.print("ok") }
                }
            ]],
        })
        assert.same({ ["200 allowed"] = 1, ["200 limited"] = 2, ["429 limited"] = 1 }, (nginx:tally("/api", 4)))
    end)
end)
