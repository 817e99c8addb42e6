local inside = require("support.inside")
local rl = require("resty.ratelimitly")

local function configure(changes)
    rl.configure(inside.settings("server", changes))
end

local function limit(zone, changes)
    changes = changes or {}
    changes.zones, changes.scopes = { z = zone }, { api = { rules = { { zone = "z" } } } }
    configure(changes)
end

local function check(phase, path)
    return {
        inside.during(phase or "access", function()
            return rl.check("api")
        end, path),
    }
end

describe("configure, given a table,", function()
    inside.allow_log("ratelimitly: limited")

    for _, phase in ipairs({ "rewrite", "access", "content" }) do
        it("sets up a scope that check decides in the " .. phase .. " phase", function()
            limit({ bucket = inside.fresh_name() .. "$arg_user", rate = "1r/h" })
            assert.same({ true, "allowed" }, check(phase, "/?user=a"))
            assert.same({ false, "limited" }, check(phase, "/?user=a"))
            assert.same({ true, "allowed" }, check(phase, "/?user=b"))
        end)
    end

    it("keeps no hold on the table", function()
        local zone = { bucket = inside.fresh_name(), rate = "1r/h" }
        limit(zone)
        zone.rate = "100r/h"
        collectgarbage()
        assert.same({ true, "allowed" }, check())
        assert.same({ false, "limited" }, check())
    end)

    it("raises a message that names the setting, and keeps the configuration it had", function()
        limit({ bucket = inside.fresh_name(), rate = "1r/h" })
        for message, changes in pairs({
            ['unknown setting "header"'] = { header = "ietf" },
            ['headers: "draft" is not one of'] = { headers = "draft" },
            ["dry_run: must be true or false"] = { dry_run = "on" },
            ["breaker: must be true or false"] = { breaker = 1 },
            ["status.shed: must be a whole number from 400 to 599"] = { status = { shed = 200 } },
            ["policy.unit: needs a unit"] = { policy = { unit = 20 } },
            ["zones.z.cost: must be a whole number"] = { zones = { z = { bucket = "b", rate = "1r/s", cost = 1.5 } } },
            ["zones.z.bucket: must be a boolean, number, string or table"] = { zones = { z = { bucket = print } } },
            ["scopes.a.rules[1].zone: no zone"] = { scopes = { a = { rules = { { zone = "z" } } } } },
            ["scopes.a.rules: must have only names"] = { scopes = { a = { rules = { {}, zone = "z" } } } },
        }) do
            local returned, err = pcall(configure, changes)
            assert.is_false(returned)
            assert.matches(message, err, 1, true)
        end
        assert.error_matches(rl.configure, "takes a table or a path, not nil")
        assert.same({ true, "allowed" }, check())
    end)

    it("lets a request in flight finish though its configuration is replaced and collected", function()
        local scopes = { api = { rules = { { zone = "z" } }, label = "slow" } }
        rl.configure(inside.settings("responder", { zones = { z = { bucket = "b", rate = "1r/h" } }, scopes = scopes }))
        local _, allowed = inside.during("content", function()
            local thread = ngx.thread.spawn(rl.check, "api")
            limit({ bucket = "b", rate = "1r/h" })
            collectgarbage()
            return ngx.thread.wait(thread)
        end)
        assert.is_true(allowed)
    end)

    it("leaves check to raise where it cannot decide", function()
        limit({ bucket = "b", rate = "1r/h" })
        assert.error_matches(function()
            check("log")
        end, "must yield, which the log phase does not allow")
        assert.error_matches(function()
            rl.check("apj")
        end, 'unknown scope "apj"')
    end)
end)
