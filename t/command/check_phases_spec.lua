-- `check` names a limit that nginx would skip, a check that a handler would open, and a missing log().
-- Where it can, each case is also put to a real nginx, which must bear the verdict out.
local check = require("support.check")
local system = require("support.system")
local world = require("support.world")

local ACCESS = check.ACCESS
local SERVE = 'content_by_lua_block { ngx.print("ok") }'
local PASSWORD = { Authorization = "Basic dXNlcjpzZWNyZXQ=" }
local AUTH = "auth_basic a; auth_basic_user_file users;"

-- Starts nginx with each case as the location /N/, which ends its line with "# N".
-- Returns it, and a function that gives the errors of `check` about a case.
local function serve(cases, http)
    local lines = { "location @served { " .. SERVE .. " }", "location /other { " .. SERVE .. " }" }
    for number, case in ipairs(cases) do
        lines[#lines + 1] = ("location /%d/ { %s %s } # %d"):format(number, case[2], case.content or SERVE, number)
    end
    local nginx = world.nginx({
        directives = world.reach(world.server()) .. [[
            ratelimitly_zone z bucket=b rate=1000r/s;
            scope api { ratelimitly zone=z; }
        ]],
        http = http,
        server = table.concat(lines, "\n"),
        files = { users = "user:{PLAIN}secret\n" },
    })
    local output = system.try(("cd %s && ratelimitly check nginx.conf"):format(nginx.dir))
    local conf = system.read(nginx.dir .. "/nginx.conf")
    return nginx:allow_log("access forbidden"),
        function(number)
            local _, before = conf:sub(1, (conf:find("# " .. number .. "\n"))):gsub("\n", "")
            local errors = {}
            for message in output:gmatch("error: nginx.conf:" .. before + 1 .. ": ([^\n]*)") do
                errors[#errors + 1] = message
            end
            return table.concat(errors, "\n")
        end
end

describe("check of a limit beside return", function()
    after_each(world.clean_up)

    it("fails just where nginx never runs it", function()
        local cases = {
            { true, ACCESS .. "return 200 ok;" },
            { true, "return 302 /other;" .. ACCESS },
            { true, ACCESS .. "return https://example.test/;" },
            { true, ACCESS .. "error_page 418 = @served; return 418;" },
            { true, ACCESS .. "rewrite ^ /other redirect;" },
            { true, ACCESS .. "rewrite ^/(.*) https://example.test/$1;" },
            { true, ACCESS .. "rewrite ^ /other last;" },
            { true, ACCESS .. "if ($arg_a) { set $a 1; } return 204;" },
            { true, 'rewrite_by_lua_block { rl.enforce("api") } return 200;' },
            { true, "return 200;", content = 'content_by_lua_block { rl.enforce("api") }' },
            { true, "if ($uri) { " .. ACCESS .. " return 200; }" },
            { false, ACCESS },
            { false, ACCESS .. "if ($arg_a) { return 200; }" },
            { false, ACCESS .. "if ($uri) { break; } return 200;" },
            { false, ACCESS .. "rewrite /x /y break; return 200;" },
            { false, ACCESS .. "rewrite ^/old /other permanent;" },
            { false, ACCESS .. "try_files /.none @served;" },
            { false, ACCESS .. "return 200; location ~ /x$ { " .. SERVE .. " }" },
        }
        local nginx, errors = serve(cases)
        for number, case in ipairs(cases) do
            assert.equal(case[1] and "-" or "allowed", nginx:get("/" .. number .. "/x").outcome, case[2])
            assert.equal(case[1], errors(number):find("never runs in") ~= nil, case[2])
        end
    end)

    it("passes a rewrite handler that is not postponed", function()
        local case = { false, 'rewrite_by_lua_block { rl.enforce("api") } return 200;' }
        local nginx, errors = serve({ case }, "rewrite_by_lua_no_postpone on;")
        assert.same({ "allowed", "" }, { nginx:get("/1/").outcome, errors(1) })
    end)

    it("fails on an inherited limit only if it runs nowhere", function()
        check.fails('never runs in "location /"', { server = ACCESS, location = "return 200;" })
        check.fails("never runs", { server = "return 200;", location = ACCESS })
        check.notes('does not run in "location /a"', { server = ACCESS .. "location /a { return 200; }" })
        check.passes({
            http = ACCESS .. "server { listen 80; return 301 https://$host$request_uri; }",
            server = [[location = /health { return 200; } location /a { return 301 /; } location /. { return 404; }]],
        })
    end)

    it("only notes one where every request is refused or limited later, or where limit_req would do no more", function()
        check.notes("never runs", { server = "return 503;", location = ACCESS })
        local limited = "location /new { " .. ACCESS .. " }"
        check.notes("never runs", { server = limited, location = ACCESS .. "rewrite ^ /new last;" })
        check.notes("never runs", { location = 'rewrite_by_lua_block { rl.limit_req("api") } return 200;' })
    end)

    it("only notes one that a path with a line end still comes to", function()
        local location = ACCESS .. "rewrite ^(.*)$ /other redirect;"
        local nginx = serve({ { true, location } })
        assert.same({ "302 -", "200 allowed" }, { nginx:result("/1/a"), nginx:result("/1/a%0Ab") })
        check.notes("never runs", { location = location .. SERVE })
        check.fails("never runs", { location = location })
    end)

    it("warns of one that only subrequests come to, but not if they merely inherit it", function()
        local function calling(own)
            return { server = "location = /auth { internal; " .. own .. " }", location = "auth_request /auth;" }
        end
        check.warns("nginx.conf:4: access: a subrequest is not limited", calling(ACCESS))
        local parts = calling("")
        parts.http = ACCESS
        check.passes(parts)
    end)

    it("passes a scope with no rules", function()
        check.passes({ settings = "scope free {}", location = 'access_by_lua_block { rl.access("free") } return 200;' })
    end)
end)

describe("check under satisfy any", function()
    after_each(world.clean_up)

    it("fails just on the handlers that let a refused client in", function()
        local cases = {
            { true, 'rl.enforce("api") if ngx.var.arg_a then return ngx.exit(403) end' },
            { true, 'if not rl.check("api") then ngx.exit(429) end' },
            { true, 'if ngx.var.arg_a then rl.access("api") end' },
            { true, 'if not ngx.var.arg_a then return end rl.access("api")' },
            { true, 'rl.enforce("api") ngx.exit(ngx.OK)' },
            { true, 'rl.access("api", function() ngx.exit(ngx.OK) end)' },
            { true, 'rl.enforce("api") local _ = ngx.var.arg_a and ngx.exit(ngx.DECLINED)' },
            { true, 'rl.enforce("api") for _ in pairs({}) do ngx.exit(ngx.DECLINED) end' },
            { true, 'local function limit() rl.enforce("api") end return limit()' },
            { false, 'rl.access("api")' },
            { false, 'return require("resty.ratelimitly").access "api"' },
            { false, 'local access = rl.access access("api")' },
            { false, 'rl.access("api", function() if not ngx.var.arg_a then return end ngx.exit(400) end)' },
            { false, 'rl.enforce("api") if ngx.var.arg_a then return ngx.exit(400) end ngx.exit(ngx.DECLINED)' },
            { false, 'local a = ngx.var.arg_a or "b" if a == "a" then rl.access(a) else rl.access("api") end' },
            { false, 'local function limit() rl.access("api") end limit()' },
            { false, 'if ngx.var.arg_a then ngx.say("no") return ngx.exit(ngx.OK) end rl.access("api")' },
        }
        for _, case in ipairs(cases) do
            case[2] = "satisfy any; deny all; access_by_lua_block { " .. case[2] .. " }"
        end
        local nginx, errors = serve(cases)
        for number, case in ipairs(cases) do
            assert.equal(case[1] and 200 or 403, nginx:get("/" .. number .. "/").status, case[2])
            assert.equal(case[1], errors(number):find("can return here.*use access%(scope, function") ~= nil, case[2])
            assert.is_true(case[1] or errors(number) == "", errors(number))
        end
    end)

    it("fails just on the limits that a passing client skips", function()
        local admitted = "location @admitted { satisfy all; " .. ACCESS .. SERVE .. " }"
        local cases = {
            { true, "satisfy any; deny all; " .. AUTH .. ACCESS },
            { true, "satisfy any; allow 127.0.0.1; deny all; " .. ACCESS },
            { true, "satisfy any; auth_request /other; " .. ACCESS },
            { true, "satisfy any; limit_except POST { " .. AUTH .. " } " .. ACCESS },
            { false, "satisfy any; " .. ACCESS },
            { false, 'satisfy any; auth_basic off; access_by_lua_block { rl.enforce("api") }' },
            { false, "satisfy all; " .. AUTH .. ACCESS },
            { false, "satisfy any; " .. AUTH .. 'rewrite_by_lua_block { rl.access("api") }' },
            { false, "satisfy any; " .. AUTH .. "try_files /.none @admitted;" },
            { false, "satisfy any; " .. AUTH .. ACCESS .. "try_files /.none @admitted;" },
        }
        cases[#cases].content = "} " .. admitted:sub(1, -2)
        local nginx, errors = serve(cases)
        nginx:allow_log("is not found", "directory index")
        for number, case in ipairs(cases) do
            assert.equal(case[1] and "-" or "allowed", nginx:get("/" .. number .. "/", PASSWORD).outcome, case[2])
            assert.matches(case[1] and "skips this limit" or "^$", errors(number))
        end
    end)

    it("passes a limit that is not postponed, and so comes first", function()
        local nginx, errors = serve({ { false, "satisfy any; " .. AUTH .. ACCESS } }, "access_by_lua_no_postpone on;")
        assert.same({ "allowed", "" }, { nginx:get("/1/", PASSWORD).outcome, errors(1) })
    end)

    it("follows inheritance", function()
        check.fails("skips this limit", { http = "satisfy any;", server = AUTH, location = ACCESS })
        check.passes({ server = "satisfy any; " .. AUTH, location = "satisfy all; " .. ACCESS })
        check.passes({ server = "satisfy any; allow ::1;", location = "deny all; allow ::1; " .. ACCESS })
        local subrequest = "satisfy any; auth_request /auth; location = /auth { internal; } "
        check.passes({ server = subrequest .. ACCESS, location = "satisfy all;" })
    end)

    it("leaves a handler that does not call us to approve whom it likes", function()
        check.passes({ location = "satisfy any; deny all; access_by_lua_block { if a then ngx.exit(401) end }" })
    end)
end)

describe("check of log()", function()
    after_each(world.clean_up)

    local METERED = "bucket=b rate=1r/s final_cost=$upstream_http_cost"
    local LOG, OTHER = "log_by_lua_block { rl.log() }", "log_by_lua_block { require('cjson').encode({}) }"
    local function metered(parts)
        parts.zone, parts.location = METERED, ACCESS .. (parts.location or "")
        return parts
    end

    it("fails if a final cost or a report has none", function()
        check.fails('the final_cost of zone "z" is never charged; add log_by_lua_block', metered({}))
        check.fails('tracker "t" gets no report', {
            settings = "ratelimitly_tracker t service=s; scope timed { ratelimitly_report t; }",
            location = 'access_by_lua_block { rl.access("timed") }',
        })
        check.fails("never charged", { zone = METERED, location = "access_by_lua_block { rl.access(ngx.var.a) }" })
        check.fails("never charged", metered({ server = "location /other { " .. LOG .. " }" }))
    end)

    it("fails if a handler that omits it replaces the one that has it", function()
        check.fails("nginx.conf:5: log_by_lua_block: does not call log()", metered({ http = LOG, location = OTHER }))
        check.fails("nginx.conf:4: log_by_lua: does not call", metered({ http = LOG, server = "log_by_lua 'a()';" }))
    end)

    it("passes wherever it is called, and where nothing is due", function()
        check.passes(metered({ http = LOG, server = "location /other { " .. OTHER .. " }" }))
        check.passes(metered({ http = OTHER, location = "log_by_lua_block { pcall(rl.log) }" }))
        check.passes(metered({ location = "log_by_lua_file a.lua;", files = { ["a.lua"] = "rl.log()" } }))
        check.passes(metered({ http = "init_worker_by_lua 'finish = rl.log'; log_by_lua 'finish()';" }))
        check.passes({ location = ACCESS .. OTHER })
    end)

    it("looks for it in a module, and warns if it cannot", function()
        local function calling(name, files)
            local http = ('lua_package_path "?.lua"; log_by_lua_block { require("site").%s() }'):format(name)
            return metered({ http = http, files = files })
        end
        local files = { ["site.lua"] = "return { finish = function() rl.log() end, count = function() end }" }
        check.passes(calling("finish", files))
        check.warns("no call of log() could be followed", calling("count", files))
        check.warns('only if "site" does', calling("finish"))
    end)

    it("warns if a redirect leads to a handler that omits it", function()
        local function redirected(redirect, target)
            return metered({ http = LOG, location = redirect, server = ("location %s { %s }"):format(target, OTHER) })
        end
        check.warns("comes by nginx.conf:5: try_files", redirected("try_files $uri @app;", "@app"))
        check.warns("try_files", redirected("try_files $uri /index.php?$args;", [[~ \.php$]]))
        check.warns("error_page", redirected("error_page 502 /errors/a;", "/errors/"))
        check.passes(redirected("error_page 429 @refused;", "@refused"))
        check.passes(redirected("try_files $uri /index.html;", [[~ \.php$]]))
    end)
end)
