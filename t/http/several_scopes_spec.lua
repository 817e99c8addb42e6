-- A request that meets several scopes.
local spellings = require("support.spellings")
local trace = require("support.trace")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local function handler(lua)
    return ('location / { set $user ""; access_by_lua_block { %s } content_by_lua_block { ngx.print("ok") } }'):format(
        lua
    )
end

describe("a request that meets several scopes", function()
    after_each(world.clean_up)

    both("is charged under fail local for a zone that an earlier scope skipped", function(start)
        local nginx = start(world.responder({ script = "reply { resources = {} }" }), {
            fail = "local",
            zones = {
                per_ip = { bucket = "ip", rate = "100r/h" },
                per_user = { bucket = "user=$user", rate = "1r/h", invalid = "skip" },
            },
            scopes = { early = scope({ "per_ip", "per_user" }), late = scope({ "per_user" }) },
        }, { server = handler('rl.check("early") ngx.var.user = "ann" rl.access("late")') })
        nginx:allow_log("ratelimitly: mismatch")
        assert.same({ ["200 local_allowed"] = 1, ["429 local_limited"] = 2 }, (nginx:tally("/", 3)))
    end)

    for _, dry_run in ipairs({ true, false }) do
        both(("is held to a zone that an earlier scope could not send, dry_run %s"):format(dry_run), function(start)
            local nginx = start(world.server({ key = world.keys.minute }), {
                zones = { per_ip = { bucket = "ip", rate = "1r/m" }, long = { bucket = "long", rate = "1r/h" } },
                scopes = { early = scope({ "per_ip", "long" }, { dry_run = dry_run }), api = scope({ "per_ip" }) },
            }, { server = handler('rl.check("early") rl.access("api")') })
            nginx:allow_log("exceeds the key's quota", "ratelimitly: over_quota")
            assert.same({ ["200 unavailable"] = 1, ["429 limited"] = 2 }, (nginx:tally("/", 3)))
        end)
    end

    local SCOPES = [[
        scope ab { ratelimitly zone=a; ratelimitly zone=b; }
        scope ac { ratelimitly zone=a; ratelimitly zone=c; }
        scope a { ratelimitly zone=a; }
    ]]

    it("is charged once for a zone that two of its light threads check", function()
        local site = trace.start({
            directives = SCOPES,
            server = handler([[
                local first, second = ngx.thread.spawn(rl.check, "ab"), ngx.thread.spawn(rl.check, "ac")
                ngx.thread.wait(first)
                ngx.thread.wait(second)
                rl.access("a")
            ]]),
        })
        assert.equal("200 allowed: a b; c", (site:get("/")))
    end)

    it("asks again for what a light thread was killed waiting for", function()
        local site = trace.start({
            directives = SCOPES,
            server = handler('ngx.thread.kill(ngx.thread.spawn(rl.check, "ab")) rl.access("ac")'),
        })
        assert.equal("200 allowed: a b; a c", (site:get("/")))
    end)

    it("is counted once in each, even in one whose zones were all granted already", function()
        local site =
            trace.start({ directives = SCOPES, server = handler('rl.check("ab") rl.check("a") rl.access("a")') })
        assert.equal("200 allowed: a b", (site:get("/")))
        for _, name in ipairs({ "ab", "a" }) do
            assert.equal(
                1,
                site.nginx:metric(('ratelimitly_requests_total{scope="%s",outcome="allowed"}'):format(name))
            )
        end
    end)
end)
