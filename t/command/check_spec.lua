-- `check` on an nginx.conf that uses this project: its settings, its calls and its snippet.
local check = require("support.check")
local system = require("support.system")
local world = require("support.world")

local RL = 'rl = require "resty.ratelimitly" '
local MODULES = 'lua_package_path "/none/?.lua;${prefix}lua/?.lua;;";'

describe("check", function()
    after_each(world.clean_up)

    it("loads the file that configure names, from nginx's prefix", function()
        assert.matches("ok (zones: 1, guards: 0, scopes: 1)", check.run("--pedantic", {}), 1, true)
        local missing = 'require("resty.ratelimitly").configure [[missing.conf]]'
        check.fails("error: nginx.conf:3: configure: missing.conf: cannot be read", { init = missing })
        check.fails("prefix/limits.conf:1: ", { files = { ["prefix/limits.conf"] = "wrong;" } }, "-p prefix")
        check.passes({ init = RL .. 'rl.configure(ngx.config.prefix() .. "limits.conf")', location = check.ACCESS })
        check.warns("limits.conf: holds no directives", { files = { ["limits.conf"] = "" } })
    end)

    for _, handler in ipairs({
        'access_by_lua_block { require("resty.ratelimitly").access("apii") }',
        'access_by_lua_block { rl.access("apii", function() rl.peek("api") end) }',
        "access_by_lua_block { local limits = require 'resty.ratelimitly'; limits.enforce 'apii' }",
        "access_by_lua_block { local ok, limits = pcall(require, 'resty.ratelimitly') limits.enforce 'apii' }",
        "access_by_lua_block { local limits, a = require 'resty.ratelimitly', 1 limits.enforce 'apii' }",
        "access_by_lua_block { local admit = rl.enforce admit('apii') }",
        "content_by_lua_block { if rl.check([=[apii]=]) then end }",
        [[content_by_lua 'rl.peek("ap\\105i")';]],
        'rewrite_by_lua_block { rl.limit_req("apii") }',
    }) do
        it("finds the unknown scope in " .. handler, function()
            check.fails('there is no scope "apii"; did you mean "api"?', { location = handler })
            check.fails("error: nginx.conf:5: ", { location = handler })
        end)
    end

    it("looks into a handler's file", function()
        local files = { ["lua/a.lua"] = '\239\187\191-- first\r\n\r\nrl.access("apii")' }
        check.fails("error: lua/a.lua:3: access: ", { location = "access_by_lua_file lua/a.lua;", files = files })
    end)

    it("follows a handler into the functions of a module, and into no others", function()
        local module = [[
            local limits, M = require("resty.ratelimitly"), {}
            local function wrong() limits.access("apii") end
            function M.start() limits.configure("limits.conf") end
            function M.right() limits.access("api") end
            M.indirect = function() return pcall(wrong) end
            return M
        ]]
        local function calling(code)
            return {
                http = MODULES,
                init = 'site = require("site.limits") site.start()',
                location = "access_by_lua_block { " .. code .. " }",
                files = { ["lua/site/limits.lua"] = module },
            }
        end
        check.passes(calling("site.right()"))
        check.fails("error: lua/site/limits.lua:2: access: there is no scope", calling("site.indirect()"))
        check.fails("there is no scope", calling('require("site.limits").indirect()'))
    end)

    it("passes over comments, strings, other modules, and scopes that are chosen at run time", function()
        check.passes({
            location = [==[access_by_lua_block {
                -- rl.access("a")
                --[[ rl.access("b") ]] print('rl.access("c")')
                other.access("d") other.rl.access("e") require("resty.ratelimitly.client").check("f")
                rl.check("api" .. suffix) rl.check(ngx.var.scope)
                if a then return rl.access("api") elseif b then rl.access("api"); else rl.access(name("x")) end
            }]==],
        })
    end)

    it("lets a local name hide the module's", function()
        check.passes({ location = 'access_by_lua_block { local rl = require("resty.limit.req") rl.check("a") }' })
    end)

    it("notes code after access, but not code that is passed to it", function()
        local refusal = "if not authorized then return ngx.exit(401) end"
        local note = "note: nginx.conf:6: nothing after access() runs"
        check.notes(note, { location = "access_by_lua_block {\nrl.access(scope) " .. refusal .. " }" })
        check.passes({ location = "access_by_lua_block { rl.access(scope, function() " .. refusal .. " end) }" })
    end)

    it("notes a refusal that an access in a branch would skip, but not a choice among scopes", function()
        local function branch(code)
            return { location = "access_by_lua_block { if a then " .. code .. " }" }
        end
        check.notes("nothing after access()", branch('rl.access("api") end if b then ngx.exit(401) end'))
        check.passes(branch('rl.access("api") elseif b then ngx.exit(401) else rl.access("api") end'))
        check.passes(branch('return rl.access("api") end ngx.exit(401)'))
    end)

    it("asks nothing of a configuration that holds requests", function()
        check.passes({ zone = "bucket=b rate=1r/s burst=5 delay=0", location = check.ACCESS })
    end)
end)

describe("check of a table", function()
    after_each(world.clean_up)

    local function table_with(zone, call)
        local text = [[{
            auth_key = "%s", ["server"] = "127.0.0.1:" .. '1'; protocol = 2, breaker = true, bind = nil,
            zones = { z = { %s } }, -- a comment
            scopes = { api = { rules = { { zone = "z" }, } }, none = {} },
        }]]
        return {
            init = RL .. (call or "rl.configure(%s)"):format(text:format(world.keys.aes, zone)),
            location = check.ACCESS,
        }
    end
    local RIGHT = 'bucket = "b", rate = "1r/s", cost = 1'

    for _, call in ipairs({ "rl.configure(%s)", "rl.configure %s", "local settings = %s rl.configure(settings)" }) do
        it("loads " .. call:format("{...}"), function()
            check.passes(table_with(RIGHT, call))
            check.fails(
                'configure: zones.z.rate: "banana" is not a rate',
                table_with('bucket = "b", rate = "banana"', call)
            )
        end)
    end

    it("gives the verdict of configure itself", function()
        for _, zone in ipairs({ RIGHT .. ".5", RIGHT .. ", burst = -1", 'bucket = {}, rate = "1r/s"', "bukcet = 1" }) do
            local parts = table_with(zone)
            local output, code = check.run("", parts)
            assert.equal(1, code, output)
            assert.matches(output:match("configure: ([^\n]+)"), world.nginx_refusal({ init = parts.init }), 1, true)
        end
    end)

    it("checks its scopes and its variables", function()
        local parts = table_with(RIGHT)
        parts.location = 'access_by_lua_block { rl.access("apii") }'
        check.fails("there is no scope", parts)
        check.warns("zones.z.bucket: neither nginx nor", table_with('bucket = "$remote_adr", rate = "1r/s"'))
    end)

    it("warns of what only Lua can evaluate, with its line", function()
        local warning = "warning: nginx.conf:5: only Lua can evaluate"
        check.warns(warning, table_with('bucket = "b", rate = os.getenv("RATE")'))
        check.warns(warning, table_with('bucket = "b", rate = "1r/s", cost = 2 * 3'))
        check.warns("unchecked", table_with(RIGHT, "local all = %s all.fail = 'x' rl.configure(all)"))
        check.warns("unchecked", { init = RL .. 'pcall(rl.configure, "limits.conf")' })
    end)

    it("warns of a configure that it does not find, and of a file that it cannot read", function()
        check.warns("access: needs a configure()", { init = RL .. 'require("unseen")', location = check.ACCESS })
        check.warns('nginx.conf:5: "none.lua" cannot be read', { location = "access_by_lua_file none.lua;" })
    end)
end)

describe("check --no-key", function()
    after_each(world.clean_up)

    local function passes(parts)
        local output, code = check.run("--pedantic --no-key", parts)
        assert.equal(0, code, output)
        assert.matches("the key was not read", output)
    end

    it("needs neither the file nor the variable, and assumes no quota", function()
        local large = "ratelimitly_policy standard unit=5s;"
        for _, key in ipairs({ "ratelimitly_auth_key_file none.key;", "ratelimitly_auth_key_env NO_SUCH_KEY;" }) do
            check.fails("error: ", { key = key })
            passes({ key = key, zone = "bucket=b rate=1r/1000h", settings = large })
        end
        passes({ init = RL .. 'rl.configure { auth_key_file = "none.key" }' })
    end)

    it("checks all the rest", function()
        local key = "ratelimitly_auth_key_file none.key;"
        check.fails("is not a rate", { key = key, zone = "bucket=b rate=banana" }, "--no-key")
        check.fails(
            "too large",
            { key = key, settings = "scope big { " .. ("ratelimitly zone=z;"):rep(50) .. "}" },
            "--no-key --strict"
        )
        check.fails("needs a key", { key = "" }, "--no-key")
        check.fails("with no $", { key = "ratelimitly_auth_key_env $KEY;" }, "--no-key")
    end)
end)

describe("check of the snippet", function()
    after_each(world.clean_up)

    it("fails if it is missing", function()
        check.fails("error: nginx.conf: nginx will not start without", { snippet = "" })
    end)

    it("fails if it is of another version, as nginx does", function()
        local old = "lua_shared_dict ratelimitly 16m; lua_shared_dict ratelimitly_local 8m;"
        check.fails(
            "error: ratelimitly-http.conf: is of another version",
            { files = { ["ratelimitly-http.conf"] = old } }
        )
        assert.matches("another version", world.nginx_refusal({ snippet = old, headers = "", directives = "" }))
    end)

    for _, size in ipairs({ "map_hash_bucket_size 128;", "map_hash_max_size 4096;" }) do
        it("fails on " .. size .. " after it, as nginx does", function()
            local late = "include ratelimitly-http.conf; " .. size
            check.fails("move it above the include of ratelimitly-http.conf", { snippet = late })
            assert.matches("directive is duplicate", world.nginx_refusal({ snippet = late, directives = "" }))
            check.fails("after the first map, which is at nginx.conf:2", { http = "map $uri $a {} " .. size })
            check.passes({ http = size })
        end)
    end
end)

describe("check of the examples", function()
    for name in system.run("ls examples/*/nginx.conf"):gmatch("examples/(.-)/") do
        it("passes " .. name .. " with no key", function()
            local dir = world.dir()
            system.run(
                ("cp examples/%s/* %s/share/ratelimitly/ratelimitly-http.conf %s"):format(name, system.prefix, dir)
            )
            assert.matches(": ok", system.run("ratelimitly check --pedantic --no-key " .. dir .. "/nginx.conf"))
            world.clean_up()
        end)
    end
end)
