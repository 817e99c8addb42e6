local spellings = require("support.spellings")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local HEADERS = [[
    add_header X-Outcome $ratelimitly_outcome always;
    add_header X-Who "$ratelimitly_zone $ratelimitly_retry_after" always;
]]

local IN_TURN = [[
    location ~ ^/(?<first>\w+)/(?<second>\w+) {
        access_by_lua_block { rl.check(ngx.var.first) rl.access(ngx.var.second) }
        content_by_lua_block { ngx.print("ok") }
    }
]] .. require("support.nginx").BY_NAME

local function zone(bucket, rate, settings)
    return tablex.update({ bucket = bucket, rate = rate }, settings or {})
end

-- The status, the outcome, the zone and the wait.
local function told(nginx, path)
    local response = nginx:get(path)
    return ("%d %s %s"):format(response.status, response.outcome, response.headers["x-who"]), response.headers
end

local function denials(nginx, name, enforced)
    return nginx:metric(('ratelimitly_denials_total{zone="%s",enforced="%s"}'):format(name, enforced))
end

describe("a refusal", function()
    after_each(world.clean_up)

    both("names its zone and its wait in the variables, the counters and the log", function(start)
        local nginx = start(world.server(), {
            zones = { roomy = zone("a", "9r/h"), minute = zone("b", "1r/m"), ['é"'] = zone("c", "1r/h") },
            scopes = { api = scope({ "roomy", "minute" }), all = scope({ "minute", 'é"' }), odd = scope({ 'é"' }) },
        }, { headers = HEADERS })
        assert.equal("200 allowed - -", (told(nginx, "/api")))
        local line, headers = told(nginx, "/api")
        assert.same({ "429 limited minute 60" }, { line, headers["retry-after"] })
        nginx:await_log('limited: a request was over its rate %(scope "api", zone "minute"%)')

        nginx:get("/odd")
        assert.equal('429 limited %C3%A9" 3600', (told(nginx, "/all")))
        assert.same({ 2, 1 }, { denials(nginx, "minute", true), denials(nginx, 'é\\"', true) })
        assert.is_nil(denials(nginx, "roomy", true))
    end)

    both("names a guard, a zone under fail local and an unusable zone, but nobody in an outage", function(start)
        local responder = world.responder({ script = "reply { latencies = { 500 } }" })
        local config = {
            fail = "local",
            zones = { z = zone("b", "1r/m"), key = zone("$arg_key", "1r/m", { invalid = "deny" }) },
            trackers = { t = { service = "s" } },
            guards = { fast = { tracker = "t", threshold = "100ms" } },
            scopes = { api = { rules = { { zone = "z", guards = { "fast" } } } }, keyed = scope({ "key" }) },
        }
        local nginx = start(responder, config, { headers = HEADERS })
        assert.equal("429 shed fast -", (told(nginx, "/api")))
        nginx:await_log('shed: .* %(scope "api", guard "fast"%)')
        assert.equal("429 invalid key -", (told(nginx, "/keyed")))
        nginx:await_log('invalid: the bucket of zone "key" .* %(scope "keyed"%)')

        responder:script("reply { resources = {} }")
        assert.equal("200 local_allowed - -", (told(nginx, "/api")))
        assert.equal("429 local_limited z 60", (told(nginx, "/api")))
        nginx:await_log('mismatch: .* %(scope "api"%)')
        assert.same({ 1, 1 }, { denials(nginx, "fast", true), denials(nginx, "z", true) })

        config.fail = "close"
        nginx = start(responder, config, { headers = HEADERS }):allow_log("ratelimitly: mismatch")
        assert.equal("429 unavailable - -", (told(nginx, "/api")))
    end)

    for style, expected in pairs({
        ietf = { ["ratelimit-policy"] = '"real";q=3;w=600', ratelimit = '"real";r=0;t=200' },
        legacy = { ["x-ratelimit-limit"] = "3", ["x-ratelimit-remaining"] = "0", ["x-ratelimit-reset"] = "600" },
    }) do
        both("after a dry run has the wait and the " .. style .. " headers of the zone in force", function(start)
            local nginx = start(world.server(), {
                headers = style,
                zones = { tight = zone("a", "1r/h"), real = zone("b", "3r/10m") },
                scopes = { dry = scope({ "tight" }, { dry_run = true }), api = scope({ "real" }) },
            }, { headers = HEADERS, server = IN_TURN })
            nginx:tally("/dry/api", 2)
            assert.equal("200 limited tight -", (told(nginx, "/dry/api")))
            local line, headers = told(nginx, "/dry/api")
            assert.same({ "429 limited real 200", "200" }, { line, headers["retry-after"] })
            for name, value in pairs(expected) do
                assert.equal(value, headers[name])
            end
            assert.same({ 3, 1 }, { denials(nginx, "tight", false), denials(nginx, "real", true) })
        end)
    end

    both("is never made by a zone in a dry run, which keeps no other from being charged", function(start)
        local nginx = start(world.server(), {
            headers = "ietf",
            invalid = "deny",
            zones = {
                real = zone("a", "3r/h"),
                tight = zone("b", "1r/h", { dry_run = true }),
                broken = zone("$arg_none", "1r/h", { dry_run = true }),
            },
            scopes = { api = scope({ "tight", "real", "broken" }), alone = scope({ "tight" }) },
        }, { headers = HEADERS })
        nginx:allow_log("ratelimitly: invalid")
        assert.equal("200 allowed - -", (told(nginx, "/api")))
        local line, headers = told(nginx, "/api")
        assert.same({ "200 allowed tight -", '"real";r=1;t=1200' }, { line, headers.ratelimit })
        nginx:await_log('%(scope "api", zone "tight", dry run%)')
        nginx:get("/api")
        assert.equal("429 limited real 1200", (told(nginx, "/api")))
        line, headers = told(nginx, "/alone")
        assert.same({ "200 - tight -" }, { line, headers.ratelimit })
        assert.same({ 4, 1 }, { denials(nginx, "tight", false), denials(nginx, "real", true) })
    end)
end)

describe("access with a handler", function()
    after_each(world.clean_up)

    local CONFIG = { zones = { z = zone("b", "2r/h") }, scopes = { api = scope({ "z" }) } }

    local function location(handler)
        local text =
            [[location / { access_by_lua_block { rl.access("api", %s) } content_by_lua_block { ngx.print("in") } }]]
        return text:format(handler)
    end

    both("runs it only if the request goes on, and lets it refuse", function(start)
        local handler = [[function(outcome)
            ngx.sleep(0.001)
            ngx.header["X-Ran"] = outcome
            if ngx.var.arg_bad then return ngx.exit(403) end
        end]]
        local nginx = start(world.server(), CONFIG, { server = location(handler) })
        for _, case in ipairs({ { "/", 200, "allowed" }, { "/?bad=1", 403, "allowed" }, { "/", 429 } }) do
            local response = nginx:get(case[1])
            assert.same(case, { case[1], response.status, response.headers["x-ran"] })
        end
    end)

    both("lets nobody in without a password under satisfy any", function(start)
        local nginx = start(world.server(), CONFIG, {
            server = "satisfy any; deny all; auth_basic x; auth_basic_user_file users;"
                .. location('function() ngx.header["X-Ran"] = 1 end'),
        })
        system.write(nginx.dir .. "/users", "ann:{PLAIN}secret\n")
        local response = nginx:allow_log("access forbidden"):get("/")
        assert.same({ 401, "1" }, { response.status, response.headers["x-ran"] })
        assert.equal("in", nginx:get("/", { Authorization = "Basic YW5uOnNlY3JldA==" }).body)
    end)

    both("names a handler that is no function, and charges nothing", function(start)
        local responder = world.responder()
        local nginx = start(responder, CONFIG, { server = location('"check"') })
        assert.equal(500, nginx:get("/").status)
        nginx:await_log("the handler of access%(%) must be a function, not string")
        assert.same({}, responder:received("request"))
    end)
end)

describe("enforce", function()
    after_each(world.clean_up)

    local CONFIG = { zones = { z = zone("b", "2r/h") }, scopes = { api = scope({ "z" }) } }

    for _, phase in ipairs({ "rewrite", "access", "content" }) do
        both("lets the rest of a " .. phase .. " handler run, unless it refuses", function(start)
            local handler = [[ local outcome = rl.enforce("api") ngx.status = 401 ngx.print(outcome) ngx.exit(401) ]]
            local server = ("location / { %s_by_lua_block { %s } }"):format(phase, handler)
            local nginx = start(world.server(), CONFIG, { server = server })
            assert.equal("allowed", nginx:get("/").body)
            assert.same({ ["401 allowed"] = 1, ["429 limited"] = 2 }, (nginx:tally("/", 3)))
        end)
    end

    both("names a phase that it cannot work in", function(start)
        local server = 'location / { log_by_lua_block { rl.enforce("api") } return 200; }'
        local nginx = start(world.server(), CONFIG, { server = server })
        nginx:get("/")
        nginx:await_log("enforce%(%) belongs in .* not in log")
    end)
end)

describe("the error page of a 401 from Lua", function()
    after_each(world.clean_up)

    both("is limited under error_pages limit, and only then", function(start)
        local nginx = start(world.server(), {
            error_pages = "limit",
            zones = { z = zone("b", "2r/h") },
            scopes = { login = scope({ "z" }), lax = { inherits = "login", error_pages = "skip" } },
        }, {
            server = [[
                location ~ ^/(?<scope>\w+) { access_by_lua_block { ngx.exit(401) } error_page 401 = @login; }
                location @login {
                    access_by_lua_block { rl.access(ngx.var.scope) }
                    content_by_lua_block { ngx.status = 200 ngx.print("form") }
                }
            ]],
        })
        assert.same({ ["200 -"] = 3 }, (nginx:tally("/lax", 3)))
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 1 }, (nginx:tally("/login", 3)))
    end)
end)
