-- What `translate --limit-req` writes and says. limit_req_spec.lua compares its behaviour with nginx's.
local system = require("support.system")
local translation = require("support.translation")
local world = require("support.world")

local assert_has = translation.assert_has

local ZONE = "limit_req_zone $binary_remote_addr zone=one:1m rate=1r/m;"
local LIMITED = "location /a { limit_req zone=one burst=2 nodelay; {{ok}} }"

describe("translate --limit-req", function()
    after_each(world.clean_up)

    it("shares a limit among hosts, under a name that will never change, and falls back to each host", function()
        local server = world.server()
        local options =
            { http = "limit_req_zone $arg_user zone=a|b:1m rate=1r/m;", server = LIMITED:gsub("=one", "=a|b") }
        local first, second = translation.run_stock(options, server), translation.run_stock(options, server)
        assert_has(first.output, "N hosts used to admit N times each rate, and now admit it once")
        local hosts = { first:start_nginx().nginx, second:start_nginx().nginx }
        local function statuses(user)
            local list = {}
            for i = 1, 8 do
                list[i] = hosts[i % 2 + 1]:allow_log("ratelimitly: "):get("/a?user=" .. user).status
            end
            return table.concat(list, " ")
        end
        assert.equal("200 200 200 503 503 503 503 503", statuses("u"))
        assert.equal(3, server:used("limit_req|a%7Cb|u", "1r/m --burst 2"))
        server:stop()
        assert.equal("200 200 200 200 200 200 503 503", statuses("v"))
    end)

    it("keeps the limit of a location that a handler behind another limit redirects to", function()
        local run = translation.run_stock({
            http = ZONE .. [[
                limit_req_zone all zone=loose:1m rate=1000r/s;
                init_by_lua_block { function route() if ngx.var.uri == "/r" then ngx.exec("/a") end end }
            ]],
            server = LIMITED .. [[
                limit_req zone=loose burst=1000 nodelay;
                location / { rewrite_by_lua_block { route() } try_files /none /a; }
            ]],
        }, world.server())
        for _, nginx in ipairs({ run:start_input(), run:start_nginx().nginx }) do
            local statuses = {}
            for i, path in ipairs({ "/r", "/r", "/r", "/r", "/tried" }) do
                statuses[i] = nginx:allow_log("limit", 'open%(%) "'):get(path).status
            end
            assert.same({ 200, 200, 200, 503, 200 }, statuses)
        end
    end)

    it("takes realip in a location that the limits do not depend on, or that repeats its server's", function()
        local run = translation.run_stock({
            http = ZONE .. "limit_req_zone $http_x_user zone=user:1m rate=1r/m;",
            server = [[
                set_real_ip_from 127.0.0.2;
                location /same { set_real_ip_from 127.0.0.2; limit_req zone=one; }
                location /user {
                    set_real_ip_from 127.0.0.1;
                    limit_req zone=user;
                    content_by_lua_block { ngx.print(ngx.var.remote_addr) }
                }
            ]],
        }, world.server())
        run:assert_finding(0, "warning", { "set_real_ip_from 127.0.0.1", "logged with the proxy's address" })
        local nginx = run:start_nginx().nginx:allow_log("ratelimitly: limited")
        local headers = { ["X-User"] = "a", ["X-Real-IP"] = "192.0.2.1" }
        assert.same({ "192.0.2.1", 503 }, { nginx:get("/user", headers).body, nginx:get("/user", headers).status })
    end)

    it("keeps limit_conn and all other text, and renames the variable wherever it is read", function()
        local run = translation.run_stock({
            out = "new",
            files = { ["logs.conf"] = "map $LIMIT_REQ_STATUS $refused { REJECTED 1; default ${limit_req_status}x; }" },
            conf = [[
events {}
http {
    include logs.conf;
    limit_conn_zone $binary_remote_addr zone=addr:1m;
    server {
        server_name shop;
        limit_conn addr 5; # stays
        limit_req_status 429;
        location /buy {
            limit_req zone=one burst=5;
            limit_req zone=two;
            log_by_lua_block { print(ngx.var.limit_req_status, ngx.var.limit_req_status_2) }
        }
    }
    limit_req_zone "$host ;" zone=one:1m rate=30r/m sync;
    limit_req_zone $uri zone=two:1m;
}
]],
        })
        assert_has(
            run:read("logs.conf"),
            "map $ratelimitly_limit_req_or_empty $refused { REJECTED 1; default ${ratelimitly_limit_req_or_empty}x; }"
        )
        assert_has(
            run:read("nginx.conf"),
            [[
    limit_conn_zone $binary_remote_addr zone=addr:1m;
    server {
        server_name shop;
        limit_conn addr 5; # stays
        location /buy {
            rewrite_by_lua_block { require("resty.ratelimitly").limit_req("shop_buy") }
            log_by_lua_block { print(ngx.var.ratelimitly_limit_req_status, ngx.var.limit_req_status_2) }
        }
    }
]]
        )
        local settings = run:read("ratelimitly.conf"):gsub(" +", " ")
        for _, line in ipairs({
            "ratelimitly_protocol 2;",
            "ratelimitly_fail local;",
            "ratelimitly_breaker on;",
            "ratelimitly_cache 100ms;",
            'ratelimitly_zone one bucket=limit_req|one| "key=$host ;" rate=30r/m burst=5 delay=0;',
            'ratelimitly_zone two bucket=limit_req|two| "key=$uri" rate=1r/s burst=0 cache=50ms;',
            "ratelimitly_status limited=429 unavailable=429;",
        }) do
            assert_has(settings, line)
        end
        assert.equal("600\n", system.run("stat -c %a " .. run.out .. "/api.key"))
    end)

    for name, case in pairs({
        ["an unknown zone"] = { "zone=two", 'named "two"', server = "limit_req zone=two;" },
        ["an unknown argument"] = { "forbid", "take it out", server = "limit_req zone=one forbid_action=@a;" },
        ["a rate of none"] = {
            "rate=0",
            "whole number",
            server = LIMITED,
            http = "limit_req_zone a zone=one:1m rate=0r/s;",
        },
        ["a burst that never refills"] = { "burst=99999", "smaller", server = "limit_req zone=one burst=99999;" },
        ["a status that refuses nothing"] = {
            "status 200",
            "400 to 599",
            server = LIMITED .. "\nlimit_req_status 200;",
        },
        ["realip in a location"] = {
            "set_real",
            "move it to the server",
            server = "limit_req zone=one; location / {\nset_real_ip_from ::1; }",
        },
        ["realip in a location, for a key that comes from a geo"] = {
            "real_ip_header",
            "build $remote_addr on",
            http = "geo $near { ::1 1; } map $near $key { 1 a; } limit_req_zone $key zone=one:1m rate=1r/m;",
            server = "set_real_ip_from ::1; location / { limit_req zone=one;\nreal_ip_header X-Client; }",
        },
        ["a post_action in a limited location that clients can reach"] = {
            "post_action",
            "a named location of its own",
            server = "limit_req zone=one; location / {\npost_action /done; } location /done { }",
        },
        ["a post_action in a limited location that other requests fall back to"] = {
            "post_action",
            "a named location of its own",
            server = "location / { try_files $uri @done;\npost_action @done; } location @done { limit_req zone=one; }",
        },
        ["a limit that only a subrequest meets"] = {
            "auth_request",
            "put that limit_req in the first too",
            server = LIMITED .. "location /b {\nauth_request /a; }",
        },
        ["Lua that is not postponed"] = {
            "no_postpone",
            "remove it",
            server = LIMITED,
            http = ZONE .. "\nrewrite_by_lua_no_postpone on;",
        },
        ["lua_code_cache off"] = { "lua_code", "set it to on", server = LIMITED .. "\nlua_code_cache off;" },
        ["rl-nginx"] = { nil, "without --limit-req", server = LIMITED .. "ratelimitly_label a;" },
        ["a file without limit_req"] = { nil, "nothing to translate" },
        ["no flag"] = { nil, "add --limit-req", server = LIMITED, flags = "" },
        ["a bad key"] = { nil, "old/nginx.conf: ", server = LIMITED, flags = "--limit-req --key-file old/nginx.conf" },
    }) do
        it("refuses " .. name, function()
            case.http = case.http or ZONE
            translation.run_stock(case):assert_finding(1, "error", case)
        end)
    end

    for name, case in pairs({
        ["two bursts of one zone"] = {
            "burst=9",
            "the same burst",
            server = LIMITED .. "location /b {\nlimit_req zone=one burst=9; }",
        },
        ["a page that may include a limited location"] = {
            "ssi on",
            "on the page too",
            server = LIMITED .. "location /b {\nssi on; }",
        },
        ["Lua that reads the status"] = {
            "log_by_lua",
            'compare with "-"',
            server = LIMITED .. "\nlog_by_lua_block { print(ngx.var.limit_req_status) }",
        },
        ["a body that is now read before the limit"] = {
            "lua_need",
            "ngx.req.read_body()",
            server = LIMITED .. "\nlua_need_request_body on;",
        },
        ["a post_action that alone was limited"] = {
            "post_action",
            "no longer apply",
            server = "location / {\npost_action @done; } location @done { limit_req zone=one; }",
        },
        ["a Lua file that reads the status"] = {
            "log_by_lua_file",
            "is not changed",
            server = LIMITED .. "\nlog_by_lua_file {{old}}/log.lua;",
            files = { ["log.lua"] = "print(ngx.var.limit_req_status)" },
        },
        ["a log level"] = { "log_level", "access log", server = LIMITED .. "\nlimit_req_log_level info;" },
    }) do
        it("warns of " .. name, function()
            case.http = ZONE
            translation.run_stock(case):assert_finding(0, "warning", case)
        end)
    end
end)
