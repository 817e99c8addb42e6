-- Runs `ratelimitly check` on an nginx.conf that is made from parts.

local system = require("support.system")
local world = require("support.world")

local CONF = [[
events {} {{main}}
http { {{http}} {{snippet}}
    init_by_lua_block { {{init}} }
    server { {{server}} location / {
        {{location}}
    } }
}
]]

local DEFAULTS = {
    main = "",
    http = "",
    snippet = "include ratelimitly-http.conf;",
    init = 'rl = require "resty.ratelimitly" rl.configure("limits.conf")',
    server = "",
    location = "",
    key = ("ratelimitly_auth_key %s;"):format(world.keys.aes),
    zone = "bucket=b rate=1r/s",
    settings = "",
}

local SETTINGS = [[
{{key}} ratelimitly_server 127.0.0.1:1; ratelimitly_protocol 2;
ratelimitly_zone z {{zone}};
scope api { ratelimitly zone=z; }
{{settings}}
]]

local _M = { ACCESS = 'access_by_lua_block { rl.access("api") }' }

-- `parts` has any of DEFAULTS, and other `files` by name. Returns the output and the exit code.
function _M.run(flags, parts)
    local dir, values = world.dir(), setmetatable(parts, { __index = DEFAULTS })
    system.write(dir .. "/limits.conf", system.fill(SETTINGS, values))
    system.write(dir .. "/nginx.conf", system.fill(CONF, values))
    local snippet = system.read(system.prefix .. "/share/ratelimitly/ratelimitly-http.conf")
    system.write(dir .. "/ratelimitly-http.conf", snippet)
    for name, text in pairs(parts.files or {}) do
        system.run(("mkdir -p $(dirname %s/%s)"):format(dir, name))
        system.write(dir .. "/" .. name, text)
    end
    return system.try(("cd %s && ratelimitly check %s nginx.conf"):format(dir, flags))
end

local function expect(code, text, output, found)
    assert(
        found == code and output:find(text, 1, true),
        ("wanted %d and %s, got %d:\n%s"):format(code, text, found, output)
    )
end

function _M.passes(parts)
    expect(0, "nginx.conf: ok", _M.run("--pedantic", parts))
end

function _M.notes(text, parts)
    expect(0, text, _M.run("--strict", parts))
    expect(1, "note: ", _M.run("--pedantic", parts))
end

function _M.warns(text, parts)
    expect(0, text, _M.run("", parts))
    expect(1, "warning: ", _M.run("--strict", parts))
end

function _M.fails(text, parts, flags)
    expect(1, text, _M.run(flags or "", parts))
end

return _M
