-- Runs the specs of t/inside inside nginx: through `resty` if that is on the PATH, and otherwise from
-- a timer. The arguments are busted's. It starts what the specs talk to; see support/inside.lua.
package.path = "t/?.lua;" .. package.path

local nginx = require("support.nginx")
local pretty = require("pl.pretty")
local system = require("support.system")
local world = require("support.world")

-- What the responder does depends on a request's label.
local SCRIPT = [[
    local replies = {
        slow = { delay = 0.05 },
        mismatch = { resources = {} },
        usage = { used = { 7, 99 }, deficits = { 0, 2 }, latencies = { 99, 100 } },
    }
    if request.label ~= "silent" then reply(replies[request.label]) end
]]

local HTTP = [[
include {{dir}}/ratelimitly-http.conf;
server {
    listen 127.0.0.1:{{port}};
    location / {
        set_by_lua_block $unused   { require("support.inside").visit() }
        rewrite_by_lua_block       { require("support.inside").visit() }
        access_by_lua_block        { require("support.inside").visit() }
        content_by_lua_block       { require("support.inside").visit() }
        header_filter_by_lua_block { require("support.inside").visit() }
        body_filter_by_lua_block   { require("support.inside").visit() }
        log_by_lua_block           { require("support.inside").visit() }
    }
}
]]

-- One process, as under `resty`: a master would start a worker that exits all over again.
local CONF = [[
master_process off;
pid nginx.pid;
error_log error.log warn;
events {}
http {
    access_log off;
    {{temp_paths}}
    include http.conf;
    init_worker_by_lua_block { assert(ngx.timer.at(0, assert(loadfile("{{dir}}/main.lua")))) }
}
]]

local MAIN = [[
-- busted sets globals, which ngx_lua would warn of.
setmetatable(_G, nil)
package.path, package.cpath = package.path .. ";" .. %q, package.cpath .. ";" .. %q
package.loaded["support.surroundings"], arg = %s, %s
function print(line) io.stdout:write(tostring(line), "\n") end
local ran, err = pcall(function() require("busted.runner")({ standalone = false }) end)
if err then print(err) end
os.exit(ran and 0 or 1)
]]

local function settings(peer)
    return { auth_key = peer.key, protocol = peer.protocol, server = peer.address, policy = { unit = "600ms" } }
end

local function start_peers()
    local server = world.server()
    local dns = world.dns({ servers = { server } })
    return {
        server = settings(server),
        other = settings(world.server({ key = world.keygen(), protocol = 1 })),
        responder = settings(world.responder({ script = SCRIPT })),
        dns = { name = dns.name, address = dns.address },
        keys = world.keys,
    }
end

-- Modules must outlive a spec file, as they outlive a request: a worker has one driver.
local function busted_arguments()
    local arguments, rooted = { "--output=t/support/reporter.lua", "--no-auto-insulate", unpack(arg) }, false
    for _, argument in ipairs(arg) do
        rooted = rooted or require("pl.path").exists(argument)
    end
    table.insert(arguments, not rooted and "t/inside" or nil)
    return arguments
end

local function command_for(dir)
    if select(2, system.try("command -v resty")) ~= 0 then
        return ("scripts/nginx -p %s -c nginx.conf -e error.log"):format(dir)
    end
    local server = system.run("scripts/nginx --which"):gsub("\n", ""):gsub(" ", " --load-module ")
    local command =
        "resty --no-stream --nginx %s --ns 127.0.0.1 -c 512 -I %s -I %s --http-include %s/http.conf %s/main.lua"
    local prefix = system.quote(system.prefix)
    return command:format(server, prefix .. "/share/lua/5.1", prefix .. "/lib/lua/5.1", dir, dir)
end

local function run()
    local dir, surroundings = world.dir(), start_peers()
    local instance = nginx.new(dir, { conf = CONF, files = { ["http.conf"] = HTTP } })
    surroundings.dir, surroundings.port = dir, instance.port
    local main = MAIN:format(package.path, package.cpath, pretty.write(surroundings), pretty.write(busted_arguments()))
    system.write(dir .. "/main.lua", main)

    local passed, code
    local pipe = assert(io.popen(("timeout 600 %s 2>>%s/error.log; echo exit $?"):format(command_for(dir), dir)))
    for line in pipe:lines() do
        passed, code = tonumber(line:match("^(%d+) passed, 0 failed$")) or passed, line:match("^exit (%d+)$")
        io.stdout:write(code and "" or line .. "\n")
    end
    pipe:close()
    if code ~= "0" then
        error(("the specs failed, with the exit code %s\n%s"):format(code, instance:log()), 0)
    elseif (passed or 0) == 0 then
        error("no spec ran", 0)
    end
    for pattern in (system.read(dir .. "/allowed") or ""):gmatch("[^\n]+") do
        instance:allow_log(pattern)
    end
    instance:stop()
end

io.stdout:setvbuf("line")
local ran, err = pcall(run)
world.clean_up()
if not ran then
    io.stderr:write(err, "\n")
    os.exit(1)
end
