-- A translation keeps the Lua that a site has, and the limit with it.
local translation = require("support.translation")
local world = require("support.world")

local assert_has = translation.assert_has

-- It refuses ?deny, and leaves early for ?leave.
local function guard(leave)
    local code = "ngx.header.X_Ran = 1 if ngx.var.arg_leave then %s end if ngx.var.arg_deny then ngx.exit(403) end"
    return code:format(leave)
end

describe("a translated configuration keeps", function()
    after_each(world.clean_up)

    it("handlers in files and strings for init, init_worker and log", function()
        local run = translation.run({
            http = [[
                lua_shared_dict seen 64k;
                init_by_lua_file {{old}}/init.lua;
                init_worker_by_lua 'ngx.shared.seen:set("worker", 2) -- a comment';
                log_by_lua_file "{{old}}/lo g.lua";
            ]],
            server = [[
                location /a { ratelimitly zone=a; ratelimitly_report t; {{ok}} }
                location /seen {
                    content_by_lua_block {
                        ngx.print(loaded, ngx.shared.seen:get("worker"), ngx.shared.seen:get("log"))
                    }
                }
            ]],
            files = { ["init.lua"] = "loaded = 1 return", ["lo g.lua"] = 'ngx.shared.seen:set("log", 3)' },
        })
        assert.equal("200 [a]", run:start():ask("/a"))
        assert.equal("t", run:reports(1))
        assert.equal("123", run.nginx:get("/seen").body)
    end)

    for form, handler in pairs({
        block = "access_by_lua_block {\n" .. guard("return") .. " -- a comment }\n}",
        string = ("access_by_lua '%s -- a comment';"):format(guard("return")),
        file = "access_by_lua_file {{old}}/guard.lua;",
    }) do
        it(("an access handler in a %s, ahead of the limit, wherever the two stand"):format(form), function()
            local run = translation
                .run({
                    http = handler,
                    server = ([[
                    location /none { {{ok}} }
                    location /below { ratelimitly zone=a; {{ok}} location /below/plain { {{ok}} } }
                    location /beside { ratelimitly zone=b; HANDLER {{ok}} }
                    location /above { ratelimitly zone=c; location /above/own { HANDLER {{ok}} } }
                    location /reports { ratelimitly_report t; location /reports/off { ratelimitly_report off; {{ok}} } }
                ]]):gsub("HANDLER", handler),
                    files = { ["guard.lua"] = "ngx.sleep(0.001) " .. guard("return") },
                })
                :start()
            assert_has(run.output, "is followed by our call in location /below (")
            for path, asks in pairs({
                ["/none"] = "",
                ["/below"] = " [a]",
                ["/below/plain"] = " [a]",
                ["/beside"] = " [b]",
                ["/above/own"] = " [c]",
                ["/reports/off"] = "",
            }) do
                assert.same({ "200" .. asks, "200" .. asks }, { run:ask(path), run:ask(path .. "?leave=1") }, path)
                assert.equal("403", run:ask(path .. "?deny=1"), path)
            end
            run.responder:script("reply({ deficits = { 1 } })")
            local refused = run.nginx:allow_log("ratelimitly: limited"):get("/below?leave=1")
            assert.same({ 429, "1" }, { refused.status, refused.headers["x-ran"] })
        end)
    end

    for name, code in pairs({
        ["ends itself early"] = guard("ngx.exit(ngx.OK)"),
        ["loads a module"] = 'require("guard")()',
        ["calls what init_by_lua has loaded"] = "site.guard()",
        ["calls a field of a field of that"] = "site.inner.guard()",
        ["calls that under pcall"] = "pcall(site.guard)",
        ["loads a resty module of the site's own"] = 'require("resty.guard")()',
    }) do
        it("the limit ahead of a handler that " .. name, function()
            local run = translation.run({
                http = [[
                    lua_package_path "{{old}}/?.lua;;";
                    init_by_lua_block {
                        site = { guard = require("guard"), inner = { guard = require("guard") } }
                        package.loaded["resty.guard"] = site.guard
                    }
                ]],
                server = ("location / { ratelimitly zone=a;\naccess_by_lua_block { %s } {{ok}} }"):format(code),
                files = { ["guard.lua"] = ("return function() %s end"):format(guard("ngx.exit(ngx.OK)")) },
            })
            run:assert_finding(0, "warning", { "access_by_lua", "the limit now comes before it" })
            assert.same({ "200 [a]", "403 [a]" }, { run:start():ask("/?leave=1"), run:ask("/?deny=1") })
        end)
    end

    it("the limit behind a module that may set its bucket, and says what to see to", function()
        local run = translation.run({
            http = [[
                lua_package_path "{{old}}/?.lua;;";
                map $http_x_user $user { default $http_x_user; }
                ratelimitly_zone user "bucket=boundary:$user" rate=10000r/s;
            ]],
            server = 'ratelimitly zone=user; location / { {{ok}} }\naccess_by_lua_block { require("auth")() }',
            files = { ["auth.lua"] = 'return function() ngx.req.set_header("X-User", "known-bucket") end' },
        })
        run:assert_finding(0, "warning", { "access_by_lua", "may set $http_x_user" })
        assert.equal("200 [98300f8a73dd010d75b92ce8d2298cc7]", run:start():ask("/", { ["X-User"] = "forged" }))
    end)

    it("a handler's own response free of the limit", function()
        local server = 'location / { ratelimitly zone=a; access_by_lua_block { ngx.say("early") } }'
        assert.equal("200", translation.run({ server = server }):start():ask("/"))
    end)
end)
