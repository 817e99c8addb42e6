local spellings = require("support.spellings")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local LONG = ("x"):rep(2000)

describe("a client cannot dodge a limit:", function()
    after_each(world.clean_up)

    both("cost charges a number or what a template renders", function(start)
        local nginx = start(world.server(), {
            invalid = "deny",
            zones = {
                fixed = { bucket = "fixed", rate = "10r/h", cost = 3 },
                rendered = { bucket = "rendered", rate = "65537r/1193h", cost = "$arg_cost" },
            },
            scopes = { fixed = scope({ "fixed" }), rendered = scope({ "rendered" }) },
        })
        nginx:allow_log("ratelimitly: invalid")
        assert.same({ ["200 allowed"] = 3, ["429 limited"] = 2 }, (nginx:tally("/fixed", 5)))
        for _, cost in ipairs({ "", "0", "-1", "+1", "1.5", "1e1" }) do
            assert.equal("429 invalid", nginx:result("/rendered?cost=" .. cost), cost)
        end
        assert.equal("200 allowed", nginx:result("/rendered?cost=65535"))
        assert.equal("429 limited", nginx:result("/rendered?cost=100"))
        assert.equal("200 allowed", nginx:result("/rendered?cost=2"))
    end)

    both("invalid says what an unusable bucket or label does", function(start)
        local nginx = start(world.server(), {
            zones = {
                all = { bucket = "all$uri", rate = "1r/h" },
                key = { bucket = "key=$http_key", rate = "100r/h" },
                strict = { bucket = "key=$http_key", rate = "100r/h", invalid = "deny" },
                lax = { bucket = "key=$http_key", rate = "100r/h", invalid = "skip" },
            },
            scopes = {
                fail = scope({ "all", "key" }, { label = "$http_label" }),
                deny = { inherits = "fail", invalid = "deny" },
                skip = { inherits = "fail", invalid = "skip" },
                strict = scope({ "all", "strict" }, { invalid = "skip" }),
                lax = scope({ "all", "lax" }, { invalid = "deny" }),
                only = scope({ "lax" }),
            },
        })
        nginx:allow_log("ratelimitly: invalid")
        local open, denied = { "200 invalid", "429 limited" }, { "429 invalid", "429 invalid" }
        local held, nothing = { "200 allowed", "429 limited" }, { "200 -", "200 -" }
        for i, case in ipairs({
            { { Key = LONG }, fail = open, deny = denied, skip = held, strict = denied, lax = held, only = nothing },
            { { Key = "a", Label = LONG }, fail = open, deny = denied, skip = held },
            { {}, fail = held, deny = denied, skip = held, strict = denied, lax = held, only = nothing },
        }) do
            local headers = table.remove(case)
            for name, expected in pairs(case) do
                local path = "/" .. name .. "/" .. i
                assert.same(expected, { nginx:result(path, headers), nginx:result(path, headers) }, path)
            end
        end
        assert.not_matches("xxxx", nginx:log())
    end)

    both("skip drops an unusable guard alone, and deny refuses for it", function(start)
        local responder = world.responder()
        local nginx = start(responder, {
            invalid = "skip",
            zones = { z = { bucket = "b", rate = "1r/h" } },
            trackers = { t = { service = "$arg_service" } },
            guards = { g = { tracker = "t", threshold = "$arg_threshold" } },
            scopes = {
                skip = { rules = { { zone = "z", guards = { "g" } } } },
                deny = { inherits = "skip", invalid = "deny" },
            },
        })
        nginx:allow_log("ratelimitly: invalid")
        for i, query in ipairs({ "?threshold=1s", "?service=s&threshold=soon" }) do
            assert.equal("429 invalid", nginx:result("/deny" .. query))
            assert.equal("200 allowed", nginx:result("/skip" .. query))
            local request = responder:received("request")[i]
            assert.same({ 1, 0 }, { #request.resources, #request.guards })
        end
    end)

    both("skip exempts an allow-list and nobody else", function(start)
        local nginx = start(world.server(), {
            zones = { per_ip = { bucket = "ip=$ratelimitly_client$not_exempt", rate = "1r/h", invalid = "skip" } },
            scopes = { api = scope({ "per_ip" }) },
        }, { http = 'geo $not_exempt { default "|"; 127.0.0.2 ""; }' })
        for from, expected in pairs({
            ["127.0.0.2"] = { "200 -", "200 -" },
            ["127.0.0.3"] = { "200 allowed", "429 limited" },
        }) do
            assert.same(expected, { nginx:result("/api", nil, from), nginx:result("/api", nil, from) })
        end
    end)

    both("$ratelimitly_client is one client for a /64, and for an IPv4 address however written", function(start)
        local nginx = start(world.server(), {
            zones = { z = { bucket = "$ratelimitly_client", rate = "1r/h" } },
            scopes = { api = scope({ "z" }) },
        }, { http = "set_real_ip_from 127.0.0.1;" })
        for _, addresses in ipairs({
            { "2001:db8:0:1::1", "2001:db8:0:1:ffff:ffff:ffff:ffff" },
            { "2001:db8:0:2::1", "2001:DB8:0:2::" },
            { "192.0.2.1", "::ffff:192.0.2.1" },
            { "::ffff:192.0.2.2", "192.0.2.2" },
            { "64:ff9b::192.0.2.3", "192.0.2.3" },
            { "64:ff9b::192.0.2.4", "192.0.2.4" },
            { "::ffff:0:192.0.2.5", "192.0.2.5" },
            { "2001:0:cb00:7101:8000:63bf:3fff:fdf9", "192.0.2.6" },
            { "2001:0:cb00:7101:8000:63bf:3fff:fdf8", "192.0.2.7" },
            { "64:ff9b:1::192.0.2.8", "64:ff9b:1::c000:208" },
            { "64:ff9b:1::192.0.2.9", "64:ff9b:1::c000:209" },
        }) do
            assert.equal("200 allowed", nginx:result("/api", { ["X-Real-IP"] = addresses[1] }))
            assert.equal("429 limited", nginx:result("/api", { ["X-Real-IP"] = addresses[2] }))
        end
    end)
end)
