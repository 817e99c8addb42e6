local spellings = require("support.spellings")
local system = require("support.system")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local SERVER = [[
    location = /peek {
        content_by_lua_block {
            local quotas, err = rl.peek(ngx.var.arg_scope)
            ngx.print(err or "")
            for _, quota in ipairs(quotas or {}) do
                ngx.print(("%s %d/%d in %d;"):format(quota.zone, quota.remaining, quota.limit, quota.window))
            end
        }
    }
]] .. require("support.nginx").BY_NAME

describe("peek", function()
    after_each(world.clean_up)

    local function config()
        return {
            zones = {
                hour = { bucket = "h", rate = "2r/h" },
                user = { bucket = "u|$arg_user", rate = "100r/100h", cost = "$arg_cost", invalid = "skip" },
                strict = { bucket = "s|$arg_user", rate = "1r/h", invalid = "deny" },
                dry = { bucket = "t", rate = "1r/h", dry_run = true },
            },
            scopes = {
                api = scope({ "hour", "user", "user", "dry" }),
                strict = scope({ "strict" }),
                none = scope({}),
            },
        }
    end

    both("lists each zone in force once, and charges and counts nothing", function(start)
        local nginx = start(world.server(), config(), { server = SERVER })
        for _ = 1, 3 do
            assert.equal("hour 2/2 in 3600;user 100/100 in 360000;", nginx:get("/peek?scope=api&user=a").body)
        end
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 1 }, (nginx:tally("/api?user=a&cost=5", 3)))
        local response = nginx:get("/peek?scope=api&user=a")
        assert.same({ "hour 0/2 in 3600;user 80/100 in 360000;", "-" }, { response.body, response.outcome })
        assert.equal(3, nginx:metric('ratelimitly_decisions_total{by="server"}'))
    end)

    both("leaves out a skipped zone, and names what is unusable", function(start)
        local nginx = start(world.server(), config(), { server = SERVER })
        assert.equal("hour 2/2 in 3600;", nginx:get("/peek?scope=api").body)
        assert.equal('the bucket of zone "strict" holds an empty variable', nginx:get("/peek?scope=strict").body)
        assert.equal("", nginx:get("/peek?scope=none").body)
    end)

    both("gives the cause when no server answers, whatever the fail policy", function(start)
        local settings = config()
        settings.fail, settings.policy = "local", { kind = "single_round", unit = "20ms" }
        local nginx = start(world.responder({ script = "" }), settings, { server = SERVER })
        assert.equal("timeout", nginx:get("/peek?scope=api").body)
    end)
end)

describe("ratelimitly peek", function()
    after_each(world.clean_up)

    local ZONE = "ratelimitly_zone z bucket=ip=$remote_addr rate=10r/100h cost=3; scope api { ratelimitly zone=z; }"

    local function peek(directives, arguments)
        return system.try("ratelimitly peek " .. system.write(world.dir() .. "/f.conf", directives) .. " " .. arguments)
    end

    it("shows what nginx has charged, through DNS too, and charges nothing", function()
        local server = world.server()
        world.nginx({ directives = world.reach(server) .. ZONE }):get("/api")
        local dns = world.dns({ servers = { server } })
        for _, reach in ipairs({ world.reach(server), world.reach(server, nil, dns) }) do
            assert.same({ "used      3\nremaining 7\n", 0 }, { peek(reach, "--bucket ip=127.0.0.1 --rate 10r/100h") })
        end
    end)

    it("names the cause of a failure", function()
        local silent = world.reach(world.responder({ script = "" }), "single_round unit=20ms")
        local short = world.reach(world.server({ key = world.keys.minute }))
        for _, case in ipairs({
            { silent, "--bucket b --rate 1r/s", "timeout: no server answered", 1 },
            { short, "--bucket b --rate 1r/h", "over_quota", 1 },
            { silent, "--bucket b --rate fast", "must be a rate such as", 2 },
            { silent, "--bucket '' --rate 1r/s", "1 to 1024 bytes", 2 },
            { "", "--bucket b --rate 1r/s", "has no key", 1 },
        }) do
            local output, code = peek(case[1], case[2])
            assert.matches(case[3], output)
            assert.equal(case[4], code)
        end
    end)
end)

describe("retry_after refill", function()
    after_each(world.clean_up)

    both("tells when the missing tokens are back, and when the bucket is full", function(start)
        local nginx = start(world.server(), {
            retry_after = "refill",
            zones = { z = { bucket = "$uri", rate = "10r/720h", cost = 4 } },
            scopes = {
                ietf = scope({ "z" }, { headers = "ietf" }),
                legacy = scope({ "z" }, { headers = "legacy" }),
                window = scope({ "z" }, { headers = "legacy", retry_after = "window" }),
            },
        })
        local function third(path, name)
            nginx:tally(path, 2)
            local headers = nginx:get(path).headers
            return { headers["retry-after"], headers[name] }
        end
        assert.same({ "518400", '"z";r=2;t=259200' }, third("/ietf", "ratelimit"))
        assert.same({ "518400", "2073600" }, third("/legacy", "x-ratelimit-reset"))
        assert.same({ "2592000", "2592000" }, third("/window", "x-ratelimit-reset"))
    end)

    for name, zone in pairs({
        ["the server"] = "rate=2r/12s",
        ["the cache"] = "rate=2r/12s cache=1m",
        ["a debt"] = "rate=1000r/4s cost=10 final_cost=2400",
    }) do
        it("serves a client that waits as told and not one that waits half, when refused by " .. name, function()
            local directives = "ratelimitly_headers ietf; ratelimitly_retry_after refill;"
                .. ("ratelimitly_zone z bucket=$uri %s; scope api { ratelimitly zone=z; }"):format(zone)
            local nginx = world.nginx({ directives = world.reach(world.server()) .. directives })
            nginx:allow_log("ratelimitly: limited")
            local function wait_for(path)
                nginx:tally(path, 3)
                return tonumber(nginx:get(path).headers["retry-after"])
            end
            local patient, told = wait_for("/api/patient"), system.now()
            local hasty = wait_for("/api/hasty")
            assert.is_true(hasty >= 5 and hasty <= 7, hasty)
            system.sleep(hasty / 2)
            assert.equal("429 limited", nginx:result("/api/hasty"))
            system.sleep(told + patient - system.now())
            assert.equal("200 allowed", nginx:result("/api/patient"))
        end)
    end
end)
