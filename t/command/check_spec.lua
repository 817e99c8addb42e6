-- `check` on an nginx.conf that uses this project.
local system = require("support.system")
local world = require("support.world")

local SETTINGS = ([[
    ratelimitly_auth_key %s; ratelimitly_server 127.0.0.1:1;
    ratelimitly_zone z bucket=b rate=1r/s;
    scope api { ratelimitly zone=z; }
]]):format(world.keys.aes)

local CONF = [[
events {}
http { include ratelimitly-http.conf;
    init_by_lua_block { %s }
    server { location / {
        %s
    } }
}
]]
local INIT = 'rl = require "resty.ratelimitly" rl.configure("limits.conf")'

-- Returns the output and the exit code.
local function check(flags, handler, init, files)
    local dir = world.dir()
    system.write(dir .. "/limits.conf", SETTINGS)
    system.write(dir .. "/ratelimitly-http.conf", system.read("nginx-conf/ratelimitly-http.conf"))
    system.write(dir .. "/nginx.conf", CONF:format(init or INIT, handler))
    for name, text in pairs(files or {}) do
        system.run(("mkdir -p $(dirname %s/%s)"):format(dir, name))
        system.write(dir .. "/" .. name, text)
    end
    return system.try(("cd %s && ratelimitly check %s nginx.conf"):format(dir, flags))
end

local function assert_says(code, text, output, found)
    assert.equal(code, found, output)
    assert.matches(text, output, 1, true)
end

describe("check", function()
    after_each(world.clean_up)

    it("loads the file that configure names, from nginx's prefix", function()
        assert_says(0, "ok (zones: 1, guards: 0, scopes: 1)", check("--pedantic", ""))
        local missing = 'require("resty.ratelimitly").configure [[missing.conf]]'
        assert_says(1, "error: nginx.conf:3: configure: missing.conf: cannot be read", check("", "", missing))
        assert_says(1, "prefix/limits.conf:1: ", check("-p prefix", "", nil, { ["prefix/limits.conf"] = "wrong;" }))
    end)

    for _, handler in ipairs({
        'access_by_lua_block { require("resty.ratelimitly").access("apii") }',
        "access_by_lua_block { local limits = require 'resty.ratelimitly'; limits.enforce 'apii' }",
        "content_by_lua_block { if rl.check([=[apii]=]) then end }",
        [[content_by_lua 'rl.peek("ap\\105i")';]],
        'rewrite_by_lua_block { rl.limit_req("apii") }',
    }) do
        it("finds the unknown scope in " .. handler, function()
            local output, code = check("", handler)
            assert_says(1, 'there is no scope "apii"; did you mean "api"?', output, code)
            assert_says(1, "error: nginx.conf:5: ", output, code)
        end)
    end

    it("looks into a handler's file", function()
        local files = { ["lua/a.lua"] = '\239\187\191-- first\r\n\r\nrl.access("apii")' }
        assert_says(1, "error: lua/a.lua:3: access: ", check("", "access_by_lua_file lua/a.lua;", nil, files))
    end)

    it("passes over comments, strings, other modules, and arguments that are not literal", function()
        local handler = [==[access_by_lua_block {
            -- rl.access("a")
            --[[ rl.access("b") ]] print('rl.access("c")')
            other.access("d") other.rl.access("e") require("resty.ratelimitly.client").check("f")
            rl.check("api" .. suffix) rl.check(ngx.var.scope)
            if a then return rl.access("api") elseif b then rl.access("api"); else rl.access(name("x")) end
        }]==]
        assert_says(0, "nginx.conf: ok", check("--pedantic", handler))
    end)

    it("says that it cannot check a table", function()
        local init = 'rl = require("resty.ratelimitly") rl.configure { scopes = { other = {} } }'
        assert_says(0, "unchecked", check("--pedantic", 'access_by_lua_block { rl.access("other") }', init))
    end)

    it("notes code after access, which only --pedantic refuses", function()
        local handler = "access_by_lua_block {\nrl.access(scope) if not authorized then return ngx.exit(401) end }"
        local note = "note: nginx.conf:6: nothing after access() runs"
        assert_says(0, note, check("--strict", handler))
        assert_says(1, note, check("--pedantic", handler))
    end)

    it("notes a refusal that an access in a branch would skip, but not a choice among scopes", function()
        local function branch(code)
            return check("--pedantic", "access_by_lua_block { if a then " .. code .. " }")
        end
        assert_says(1, "nothing after access()", branch('rl.access("api") end if b then ngx.exit(401) end'))
        assert_says(0, ": ok", branch('rl.access("api") elseif b then ngx.exit(401) else rl.access("api") end'))
        assert_says(0, ": ok", branch('return rl.access("api") end ngx.exit(401)'))
    end)

    it("notes a missing snippet, and a handler's file that it cannot read", function()
        assert_says(1, "will not start without", check("--pedantic", "", nil, { ["ratelimitly-http.conf"] = "" }))
        assert_says(1, 'nginx.conf:5: "none.lua" cannot be read', check("--pedantic", "access_by_lua_file none.lua;"))
    end)

    it("notes holds that no client can end", function()
        local files = { ["limits.conf"] = SETTINGS:gsub("1r/s", "1r/s burst=5 delay=0") }
        assert_says(1, "lua_check_client_abort on", check("--pedantic", "", nil, files))
        assert_says(0, "nginx.conf: ok", check("--pedantic", "lua_check_client_abort on;", nil, files))
    end)
end)
