-- `check` names the limits and costs that are lost on the way from one location or handler to another.
local check = require("support.check")
local system = require("support.system")
local world = require("support.world")

local ACCESS = check.ACCESS
local SERVE = 'content_by_lua_block { ngx.print("ok") }'
local LOG = "log_by_lua_block { rl.log() }"

-- Starts nginx with a scope "api" on the zone, and returns it with what `check` says of it.
local function serve(zone, server)
    local nginx = world.nginx({
        directives = world.reach(world.server())
            .. ("ratelimitly_zone z %s; scope api { ratelimitly zone=z; }"):format(zone),
        server = server,
    })
    return nginx, (system.try(("cd %s && ratelimitly check nginx.conf"):format(nginx.dir)))
end

describe("check of a limit beside rewrite", function()
    after_each(world.clean_up)

    it("fails just where nginx takes the location's paths away from it", function()
        -- Whether it is lost, the location, its directives, and a path in it.
        local cases = {
            { true, "/a/", "rewrite ^/a/(.*)$ /v2/$1 last;", "/a/x" },
            { true, "= /b", "rewrite ^/b$ /v2/x last;", "/b" },
            { true, "/c/", "rewrite ^ /v2/x;", "/c/x" },
            { true, "/d/", "rewrite ^(.+)$ /v2$1 last;", "/d/x" },
            { true, "^~ /e", "rewrite ^/e/?(?<rest>.*) /v2/$rest;", "/e/x" },
            { true, "/f", "rewrite ^/f/(.+)$ /v2/$1 last;" .. SERVE, "/f/x" },
            { true, [[~ ^/g/(\d+)$]], [[rewrite ^/g/(\w+)$ /v2/x?id=$1 last;]], "/g/1" },
            { true, [[~* \.h$]], [[rewrite (?i)^(.*)\.h$ /v2/x last;]], "/x.H" },
            { true, "/i/", "rewrite ^/i/(.*)$ /v2/$1 last;" .. SERVE, "/i/x" },
            { true, "/j/", "rewrite ^/j/(x|y)$ /v2/$1 last; return 403;", "/j/x" },
            { true, "/k/", 'rewrite_by_lua_block { rl.enforce("api") } rewrite ^ /v2/x;', "/k/x" },
            { false, "/l/", "rewrite ^/l/(.*)$ /v2/$1 break;" .. SERVE, "/l/x" },
            { false, "/m/", "rewrite ^ /v2/x; break;" .. SERVE, "/m/x" },
            { false, "/n/", "rewrite ^ /v2/x; rewrite ^/v2/(.*) /$1 break;" .. SERVE, "/n/x" },
            { false, "/o/", "rewrite ^/o/old/(.*)$ /v2/$1 last;" .. SERVE, "/o/x" },
            { false, "/p/", "rewrite ^/p/x /y; rewrite ^/p/ /v2/x last; break;" .. SERVE, "/p/x" },
            { false, [[~* \.q$]], [[rewrite \.q$ /v2/x last;]] .. SERVE, "/x.Q" },
            { false, "/r/", "rewrite ^/r/(?!x) /v2/x last;" .. SERVE, "/r/x" },
        }
        local lines = { "location /v2/ { " .. SERVE .. " }" }
        for _, case in ipairs(cases) do
            local limit = case[3]:find("rewrite_by_lua") and "" or ACCESS
            lines[#lines + 1] = ("location %s { %s %s }"):format(case[2], limit, case[3])
        end
        local nginx, output = serve("bucket=b rate=1000r/s", table.concat(lines, "\n"))
        for _, case in ipairs(cases) do
            assert.equal(case[1] and "200 -" or "200 allowed", nginx:result(case[4]), case[3])
            local name = ('"location %s"'):format(case[2]):gsub("%p", "%%%0")
            assert.equal(case[1] and "error" or nil, output:match("(%a+): nginx.conf[^\n]*runs in " .. name), case[3])
        end
    end)

    it("only notes one whose scope the request meets later", function()
        for _, uri in ipairs({ "/new/$1", "/new$uri", "/new/${uri}.html?a=$1", "/via/$1", "/files/$1" }) do
            check.notes("never runs", {
                server = ([[
                    location /old/ { ACCESS rewrite ^/(.*)$ URI last; }
                    location /via/ { rewrite ^ /new/ last; }
                    location /files/ { try_files /.none /new/; }
                    location /new/ { ACCESS }
                ]]):gsub("%u+", { ACCESS = ACCESS, URI = uri }),
            })
        end
    end)

    it("warns if a variable decides whether it does", function()
        local function rewriting(uri)
            local old = ("location /old/ { %s rewrite ^/old/(.*) %s last; }"):format(ACCESS, uri)
            return { server = old .. "location /new/a/ { " .. ACCESS .. " }" }
        end
        check.warns("never runs", rewriting("/new/$1"))
        check.warns("never runs", rewriting("$arg_to"))
        check.fails("never runs", rewriting("/other/$1"))
    end)

    it("takes a line that several blocks include as one limit", function()
        local function including(parts)
            parts.location, parts.files = "include limit.conf;", { ["limit.conf"] = ACCESS }
            return parts
        end
        check.passes(including({ http = "server { include limit.conf; return 301 https://$host$request_uri; }" }))
        check.passes(including({ server = "location /old { include limit.conf; return 301 /new; }" }))
        check.passes(including({ server = "location = /health { include limit.conf; return 200; }" }))
        check.warns("does not run", including({ server = "location /a { include limit.conf; return 200; }" }))
        local lost = "location /a { include limit.conf; rewrite ^ /b last; } location /b {}"
        check.fails("does not run", including({ server = lost }))
    end)
end)

describe("check of a limit in the rewrite phase", function()
    after_each(world.clean_up)

    local REWRITE = 'rewrite_by_lua_block { rl.access("api") }'
    local REALIP = "set_real_ip_from 127.0.0.1; real_ip_header X-Real-IP;"
    local BY_CLIENT = "bucket=$ratelimitly_client rate=1r/h"

    it("fails on a location's own realip, under which clients share a bucket", function()
        local nginx, output = serve(BY_CLIENT, "location / { " .. REALIP .. REWRITE .. SERVE .. " }")
        nginx:allow_log("over its rate")
        assert.equal(200, nginx:get("/", { ["X-Real-IP"] = "10.0.0.1" }).status)
        assert.equal(429, nginx:get("/", { ["X-Real-IP"] = "10.0.0.2" }).status)
        assert.matches("error: [^\n]*set_real_ip_from: takes effect after", output)
    end)

    it("follows the address through a table, and looks at each setting", function()
        local zone, http = "bucket=b key=$outside rate=1r/s", "geo $outside { default 1; }"
        check.fails("takes effect after", { zone = zone, http = http, location = REALIP .. REWRITE })
        local location = "real_ip_header X-Forwarded-For;" .. REWRITE
        check.fails("real_ip_header: takes effect after", { zone = BY_CLIENT, server = REALIP, location = location })
    end)

    it("passes the server's realip, the access phase, and a scope that reads no address", function()
        check.passes({ zone = BY_CLIENT, server = REALIP, location = REWRITE })
        check.passes({ zone = BY_CLIENT, http = REALIP, location = REALIP .. REWRITE })
        check.passes({ zone = BY_CLIENT, location = REALIP .. ACCESS })
        check.passes({ location = REALIP .. REWRITE })
    end)

    local BY_USER = "bucket=b key=$user rate=1r/s"
    local AUTH = "auth_request /auth; auth_request_set $user $upstream_http_user;"

    it("fails on a variable that auth_request has yet to set", function()
        check.fails("auth_request_set: takes effect after", { zone = BY_USER, location = AUTH .. REWRITE })
        check.passes({ zone = BY_USER, location = AUTH .. ACCESS })
    end)

    it("is advised under satisfy any only where it works", function()
        local function advises(zone, location)
            local output = check.run("", { zone = zone, location = "satisfy any; allow ::1;" .. location .. ACCESS })
            assert.matches("skips this limit.*named location", output)
            return output:find("rewrite_by_lua_block") ~= nil
        end
        assert.same(
            { true, false, false },
            { advises(BY_CLIENT, ""), advises(BY_CLIENT, REALIP), advises(BY_USER, AUTH) }
        )
    end)
end)

describe("check of a handler that replaces one with a limit", function()
    after_each(world.clean_up)

    local OTHER = 'access_by_lua_block { ngx.req.set_header("a", "b") }'

    it("warns, as the limit is lost there", function()
        local nginx, output = serve("bucket=b rate=1r/h", ACCESS .. "location / { " .. OTHER .. SERVE .. " }")
        assert.equal("200 -", nginx:result("/"))
        assert.matches("warning: [^\n]*access_by_lua_block: replaces the handler", output)
        check.warns("nginx.conf:4: access_by_lua_block: replaces", { http = ACCESS, server = OTHER })
        local server = 'rewrite_by_lua_block { rl.limit_req("api") }'
        check.warns("replaces", { server = server, location = "rewrite_by_lua 'a()';" })
    end)

    it("passes one that has a limit, or plainly opts out", function()
        for _, location in ipairs({
            "access_by_lua_block { }",
            "access_by_lua_block { return }",
            'access_by_lua_block { a() rl.access("free") }',
            'rewrite_by_lua_block { rl.access("api") }' .. OTHER,
            "internal;" .. OTHER,
            "return 404;" .. OTHER,
        }) do
            check.passes({ settings = "scope free {}", server = ACCESS, location = location })
        end
        check.passes({ server = ACCESS .. "location @next { " .. OTHER .. " }" })
    end)
end)

describe("check of a final cost across a redirect", function()
    after_each(world.clean_up)

    local METERED = "bucket=b rate=100r/h final_cost=$used"
    local METER = 'access_by_lua_block { rl.access("api", function() ngx.var.used = 200 end) }'
    local SET = 'set $used "";'

    it("warns of a set that erases it", function()
        local missing = "content_by_lua_block { ngx.exit(404) }"
        local locations = ("location / { %s %s } location /e { %s }"):format(METER, missing, SERVE)
        local nginx, output = serve(METERED, SET .. "error_page 404 /e;" .. locations)
        assert.same({ 404, 404, 404 }, { nginx:get("/").status, nginx:get("/").status, nginx:get("/").status })
        assert.matches("warning: [^\n]*set: runs again[^\n]*error_page[^\n]*erases %$used", output)
    end)

    local function metered(server, location, http)
        return { zone = METERED, http = LOG .. (http or ""), server = server, location = location }
    end

    it("warns whatever redirects, sets and reads it", function()
        check.warns("erases $used", metered(SET .. "location /e {}", METER .. "try_files $uri /e$is_args$args;"))
        check.warns("erases $used", metered(SET .. "location /e {}", ACCESS .. "set $used 5; error_page 502 /e;"))
        check.warns("erases $used", metered("location @e { " .. SET .. " }", METER .. "error_page 502 @e;"))
        local parts = metered(SET .. "location /e {}", METER .. "error_page 502 /e;", "map $used $cost { default 1; }")
        parts.zone = "bucket=b rate=1r/s final_cost=$cost"
        check.warns("erases $used", parts)
    end)

    it("passes where nothing is erased", function()
        local map = 'map "" $used { default ""; never $used; }'
        check.passes(metered("location /e {}", METER .. "error_page 502 /e;", map))
        check.passes(metered(SET .. "location @e {}", METER .. "error_page 502 @e;"))
        check.passes(metered(SET .. "location /e {}", METER .. "error_page 429 /e;"))
        check.passes(metered(SET, METER .. "error_page 502 https://example.test/;"))
        check.passes(metered(SET .. METER .. "location /e {}", "error_page 502 /e;"))
        local filter = "header_filter_by_lua_block { ngx.var.used = 1 }"
        check.passes(metered(SET .. filter .. "location /e {}", ACCESS .. "error_page 502 /e;"))
    end)

    it("follows a URI with variables to a log handler that omits log()", function()
        for _, uri in ipairs({ "/index.php$is_args$args", "/index.php${is_args}${args}", "$uri.php", "/app/$1.php" }) do
            local php = [[location ~ \.php$ { log_by_lua_block { local a = 1 } }]]
            check.warns(
                "comes by nginx.conf:5: try_files",
                metered(php, SET .. ACCESS .. "try_files $uri " .. uri .. ";")
            )
        end
    end)
end)

describe("check of Lua that calls us indirectly", function()
    after_each(world.clean_up)

    local RL = 'local rl = require "resty.ratelimitly" '
    local function logging(code, module, init)
        return {
            zone = "bucket=b rate=1r/s final_cost=$bytes_sent",
            http = 'lua_package_path "?.lua"; log_by_lua_block { ' .. code .. " }",
            init = 'require("resty.ratelimitly").configure("limits.conf") ' .. (init or ""),
            location = 'access_by_lua_block { require("resty.ratelimitly").access("api") }',
            files = { ["app.lua"] = module },
        }
    end

    it("follows log() through other names", function()
        for _, case in ipairs({
            { 'local rl = assert(require("resty.ratelimitly")) rl.log()' },
            { 'assert(require "resty.ratelimitly", "missing").log()' },
            { '(require "resty.ratelimitly").log()' },
            { 'package.loaded["resty.ratelimitly"].log()' },
            { RL .. "local limits = rl limits:log()" },
            { 'require("app").log()', RL .. "local function finish() rl.log() end return { log = finish }" },
            {
                'require("app").log()',
                'M = { limiter = require "resty.ratelimitly" } function M.log() M.limiter.log() end',
            },
            { 'require("app"):log()', 'M.rl = require "resty.ratelimitly" function M:log() self.rl.log() end' },
            {
                "for _, plugin in ipairs(plugins) do plugin.finish() end",
                RL .. "return { finish = function() rl.log() end }",
                'plugins = { require "app" }',
            },
        }) do
            check.passes(logging(unpack(case)))
        end
    end)

    it("only warns where it cannot follow", function()
        local loop = "for _, plugin in ipairs(plugins) do plugin.log() end"
        local plugins = 'plugins = { require "resty.ratelimitly" } '
        for _, case in ipairs({
            { plugins .. loop },
            { loop, "", plugins },
            { 'require("app").run()', plugins .. "function M.run() " .. loop .. " end" },
            { 'require("app").run("log")', RL .. "function M.log() rl.log() end function M.run(phase) M[phase]() end" },
            { RL .. "rl[ngx.get_phase()]()" },
            { 'require("plugins." .. ngx.var.plugin).log()' },
        }) do
            check.warns("no call of log() could be followed", logging(unpack(case)))
        end
    end)

    it("still fails on code that cannot call it", function()
        local module = RL .. 'function M.admit() rl.access("api") end function M.count() logger.log("a") end'
        check.fails("does not call log()", logging('require("app").count()', module))
        local preloaded = RL .. "function M.finish() rl.log() end"
        check.fails("does not call log()", logging("requests:inc(1)", preloaded, 'require "app"'))
    end)

    it("knows under satisfy any that such a name never returns", function()
        local code = 'local function admit() rl.access("api") end local M = { run = admit } M.run()'
        check.passes({ location = "satisfy any; deny all; access_by_lua_block { " .. code .. " }" })
    end)

    it("finds a limit under those names too", function()
        for _, code in ipairs({
            'local limits = assert(require("resty.ratelimitly")) limits.access("nope")',
            'local M = { limits = require "resty.ratelimitly" } M.limits.access("nope")',
            'local function admit() rl.access("nope") end local M = { run = admit } M.run()',
        }) do
            local parts = { location = "access_by_lua_block { " .. code .. " } return 200;" }
            check.fails('there is no scope "nope"', parts)
            check.fails("never runs", parts)
        end
    end)
end)
