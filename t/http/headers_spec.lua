local spellings = require("support.spellings")
local system = require("support.system")
local world = require("support.world")

local scope = spellings.scope

-- Under `retry_after window`, whose headers hold no time that moves. waits_spec.lua has the default.
local function both(name, spec)
    spellings.it(name, function(start)
        spec(function(peer, config, options)
            config.retry_after = "window"
            return start(peer, config, options)
        end)
    end)
end

local NAMES = { "RateLimit-Policy", "RateLimit", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset" }
table.insert(NAMES, "Retry-After")

-- The status, then whichever of our headers came, in the order above.
local function quota(nginx, path)
    local response = nginx:get(path)
    local parts = { response.status }
    for _, name in ipairs(NAMES) do
        parts[#parts + 1] = response.headers[name:lower()]
    end
    return table.concat(parts, " | "), response
end

local function expect(nginx, path, ...)
    for _, expected in ipairs({ ... }) do
        assert.equal(expected, (quota(nginx, path)))
    end
end

local function zone(name, rate, cost)
    return { bucket = name, rate = rate, cost = cost }
end

local GUARDED = {
    trackers = { t = { service = "s" } },
    guards = { g = { tracker = "t", threshold = "100ms" } },
}

describe("quota headers", function()
    after_each(world.clean_up)

    both("count 1, 0, 0 at a limit of 2, in the nearest style", function(start)
        local nginx = start(world.server(), {
            headers = "ietf",
            zones = { z = zone("$uri", "2r/h") },
            scopes = {
                ietf = scope({ "z" }),
                legacy = { inherits = "ietf", headers = "legacy" },
                child = { inherits = "legacy" },
                off = { inherits = "ietf", headers = "off" },
            },
        })
        local policy = ' | "z";q=2;w=3600 | "z";r='
        expect(nginx, "/ietf", "200" .. policy .. 1, "200" .. policy .. 0, "429" .. policy .. "0 | 3600")
        for _, path in ipairs({ "/legacy", "/child" }) do
            expect(nginx, path, "200 | 2 | 1 | 3600", "200 | 2 | 0 | 3600", "429 | 2 | 0 | 3600 | 3600")
        end
        expect(nginx, "/off", "200", "200", "429")
    end)

    both("list each zone once, or show the tightest, and retry after the longest exhausted", function(start)
        local responder = world.responder()
        local nginx = start(responder, {
            zones = { a = zone("a", "10r/s"), b = zone("b", "20r/m"), c = zone("c", "4294967295r/1193h") },
            scopes = {
                ietf = scope({ "a", "b", "c" }, { headers = "ietf" }),
                legacy = { inherits = "ietf", headers = "legacy" },
                twice = scope({ "a", "a" }, { headers = "ietf" }),
            },
        })
        local policy = ' | "a";q=10;w=1, "b";q=20;w=60, "c";q=4294967295;w=4294800 | '
        responder:script("reply { used = { 1, 15, 1 } }")
        expect(nginx, "/ietf", "200" .. policy .. '"a";r=9, "b";r=5, "c";r=4294967294')
        expect(nginx, "/legacy", "200 | 20 | 5 | 60")
        expect(nginx, "/twice", '200 | "a";q=10;w=1 | "a";r=0')
        responder:script("reply { used = { 99, 20, 0 }, deficits = { 1, 1, 0 } }")
        expect(nginx, "/ietf", "429" .. policy .. '"a";r=0, "b";r=0, "c";r=4294967295 | 60')
        expect(nginx, "/legacy", "429 | 20 | 0 | 60 | 60")
        responder:script("reply { used = { 8, 20, 0 }, deficits = { 1, 0, 0 } }")
        expect(nginx, "/legacy", "429 | 10 | 2 | 1 | 1")
    end)

    both("write any zone's name as a structured-field string", function(start)
        local names = { 'x"a', "a", "back\\slash", "caf\195\169\r\n\127", "a, b" }
        local zones = {}
        for i, name in ipairs(names) do
            zones[name] = zone("b" .. i, "2r/h")
        end
        local nginx = start(world.server(), { headers = "ietf", zones = zones, scopes = { api = scope(names) } })
        assert.equal(
            [["x\"a";r=1, "a";r=1, "back\\slash";r=1, "caf%C3%A9%0D%0A%7F";r=1, "a, b";r=1]],
            nginx:get("/api").headers.ratelimit
        )
    end)

    both("follow a rate that differs between requests", function(start)
        local nginx = start(world.server(), {
            headers = "ietf",
            zones = { z = zone("b", "$arg_rate") },
            scopes = { api = scope({ "z" }) },
        })
        expect(nginx, "/api?rate=5r/h", '200 | "z";q=5;w=3600 | "z";r=4')
        expect(nginx, "/api?rate=5r/2h", '200 | "z";q=5;w=7200 | "z";r=4')
        expect(nginx, "/api?rate=6r/2h", '200 | "z";q=6;w=7200 | "z";r=5')
    end)

    both("survive error_page, index and a proxy, and leave the content type alone", function(start)
        local nginx = start(world.server(), {
            headers = "ietf",
            zones = { z = zone("$arg_b", "1r/h") },
            scopes = { api = scope({ "z" }) },
        }, {
            server = [[
                types { text/html html; text/css css; }
                access_by_lua_block { rl.access("api") }
                error_page 429 /sorry.css;
                location / { index page.html; }
                location /proxied { proxy_pass http://127.0.0.1:{{port}}/free; }
                location /free { access_by_lua_block { return } alias {{dir}}/page.html; default_type text/html; }
            ]],
        })
        system.write(nginx.dir .. "/page.html", "page")
        system.write(nginx.dir .. "/sorry.css", "sorry")
        for _, path in ipairs({ "/?b=1", "/proxied?b=2" }) do
            local summary, response = quota(nginx, path)
            assert.equal('200 | "z";q=1;w=3600 | "z";r=0', summary)
            assert.same({ "page", "text/html" }, { response.body, response.headers["content-type"] })
            summary, response = quota(nginx, path)
            assert.equal('429 | "z";q=1;w=3600 | "z";r=0 | 3600', summary)
            assert.same({ "sorry", "text/css" }, { response.body, response.headers["content-type"] })
        end
    end)

    both("come with a shed request, even after one that had none to send", function(start)
        local nginx = start(world.responder({ script = "reply({ used = { 4 }, latencies = { 900 } })" }), {
            trackers = GUARDED.trackers,
            guards = GUARDED.guards,
            zones = { a = { bucket = "a", key = "$arg_k", rate = "9r/h" } },
            scopes = { api = { rules = { { zone = "a" }, { guards = { "g" } } }, headers = "ietf" } },
        })
        expect(nginx, "/api", "429")
        expect(nginx, "/api?k=1", '429 | "a";q=9;w=3600 | "a";r=5')
    end)

    both("cover every scope that a request meets, with the latest usage", function(start)
        local nginx = start(world.server(), {
            zones = { ['x"a'] = zone("x$uri", "3r/h"), a = zone("a$uri", "9r/h"), no = zone("no", "1r/h", 2) },
            scopes = {
                ietf = scope({ 'x"a' }, { headers = "ietf" }),
                ietf2 = scope({ 'x"a', "a" }, { headers = "ietf" }),
                legacy = scope({ "a" }, { headers = "legacy" }),
                legacy2 = scope({ 'x"a' }, { headers = "legacy" }),
                dry = scope({ "a", "no" }, { headers = "ietf", dry_run = true }),
                real = scope({ "a" }, { headers = "ietf" }),
            },
        }, {
            server = [[
                location ~ ^/(?<first>\w+)/(?<second>\w+) {
                    access_by_lua_block { rl.check(ngx.var.first) rl.access(ngx.var.second) }
                    content_by_lua_block { ngx.print("ok") }
                }
            ]],
        })
        expect(nginx, "/ietf/ietf2", [[200 | "x\"a";q=3;w=3600, "a";q=9;w=3600 | "x\"a";r=2, "a";r=8]])
        expect(nginx, "/legacy/legacy2", "200 | 3 | 2 | 3600")
        expect(nginx, "/legacy2/legacy", "200 | 3 | 2 | 3600")
        -- The dry run's denial charged nothing, so the second scope asks for "a" again.
        expect(nginx, "/dry/real", '200 | "a";q=9;w=3600 | "a";r=8')
    end)

    both("show the host's own count and rate under fail local", function(start)
        local nginx = start(world.responder({ script = "reply { resources = {} }" }), {
            fail = "local",
            zones = { z = { bucket = "b", rate = "9r/h", local_rate = "2r/h" } },
            scopes = { api = scope({ "z" }, { headers = "ietf" }) },
        })
        nginx:allow_log("ratelimitly: mismatch")
        expect(nginx, "/api", '200 | "z";q=2;w=3600 | "z";r=1', '200 | "z";q=2;w=3600 | "z";r=0')
        assert.equal("local_limited", nginx:get("/api").outcome)
    end)

    for fail, status in pairs({ open = "200", close = "429" }) do
        both("show no quota without a real decision, under fail " .. fail, function(start)
            local responder = world.responder()
            local nginx = start(responder, {
                fail = fail,
                zones = { z = zone("$uri", "$arg_rate") },
                scopes = {
                    ietf = scope({ "z" }, { headers = "ietf" }),
                    legacy = scope({ "z" }, { headers = "legacy" }),
                },
            })
            nginx:allow_log("ratelimitly: mismatch", "ratelimitly: invalid")
            for _, path in ipairs({ "/ietf", "/legacy" }) do
                responder:script("reply()")
                assert.matches("3600", (quota(nginx, path .. "?rate=1r/h")))
                responder:script("reply { resources = {} }")
                expect(nginx, path .. "?rate=1r/h", status, status)
                expect(nginx, path .. "?rate=fast", fail == "open" and "200" or "429")
            end
        end)
    end

    both("give a shed request its quota and no Retry-After", function(start)
        local nginx = start(world.responder({ script = "reply { used = { 0 }, latencies = { 100 } }" }), {
            headers = "ietf",
            zones = { z = zone("b", "2r/h") },
            trackers = GUARDED.trackers,
            guards = GUARDED.guards,
            scopes = {
                api = { rules = { { zone = "z", guards = { "g" } } } },
                guard = { rules = { { guards = { "g" } } } },
                legacy = { inherits = "guard", headers = "legacy" },
            },
        })
        expect(nginx, "/api", '429 | "z";q=2;w=3600 | "z";r=2')
        expect(nginx, "/guard", "429")
        expect(nginx, "/legacy", "429")
    end)
end)

describe("status", function()
    after_each(world.clean_up)

    both("sets each refusal's code, the nearest setting winning for each", function(start)
        local responder = world.responder()
        local nginx = start(responder, {
            fail = "close",
            status = { shed = 503, unavailable = 502 },
            zones = { z = zone("b", "1r/h", "$arg_cost") },
            trackers = GUARDED.trackers,
            guards = GUARDED.guards,
            scopes = {
                parent = { rules = { { zone = "z", guards = { "g" } } } },
                child = { inherits = "parent", status = { limited = 403, unavailable = 599 } },
            },
        })
        nginx:allow_log("ratelimitly: mismatch", "ratelimitly: invalid")
        for _, case in ipairs({
            { "reply { deficits = { 1 }, latencies = { 100 } }", 1, "429 limited", "403 limited" },
            { "reply { latencies = { 100 } }", 1, "503 shed", "503 shed" },
            { "reply { resources = {} }", 1, "502 unavailable", "599 unavailable" },
            { "reply()", 0, "429 invalid", "403 invalid" },
        }) do
            responder:script(case[1])
            assert.equal(case[3], nginx:result("/parent?cost=" .. case[2]))
            assert.equal(case[4], nginx:result("/child?cost=" .. case[2]))
        end
    end)
end)
