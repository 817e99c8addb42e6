-- Plain nginx that runs a gateway's plugin through support/gateways/host.lua.

local nginx = require("support.nginx")
local pretty = require("pl.pretty")
local system = require("support.system")
local world = require("support.world")

local CONF = [[
worker_processes {{workers}};
pid nginx.pid;
error_log error.log warn;
env RATELIMITLY_KEY;
events {}
http {
    access_log off;
    {{temp_paths}}
    {{snippet}}
    lua_shared_dict worker-events 10m;
    # Kong loads its plugins in the master, and APISIX in each worker.
    init_by_lua_block {
        function make_host() return dofile("{{dir}}/host.lua")("{{kind}}", "{{dir}}") end
        host = "{{kind}}" == "kong" and make_host()
        {{hook}}
    }
    init_worker_by_lua_block { host = host or make_host() host.load() }
    server {
        listen 127.0.0.1:{{port}} reuseport;
        location = /metrics { content_by_lua_block { host.page("metrics") } }
        location = /top     { content_by_lua_block { host.page("top") } }
        location = /load    { content_by_lua_block { host.load() } }
        location = /problem { content_by_lua_block { ngx.print(host.problem() or "") } }
        location / {
            access_by_lua_block        { host.access() }
            header_filter_by_lua_block { host.header_filter() }
            body_filter_by_lua_block   { host.body_filter() }
            log_by_lua_block           { host.log() }
            proxy_buffering off;
            proxy_http_version 1.1;
            proxy_pass {{backend}};
        }
    }
}
]]

local StandIn = setmetatable({}, { __index = nginx.methods })
StandIn.__index = StandIn

local function document(routes, options)
    return "return " .. pretty.write({ routes = routes, global = options.global, metadata = options.metadata })
end

function StandIn:configure(routes)
    system.write(self.dir .. "/routes.lua", document(routes, self.options))
    assert(self:get("/load").status == 200, self:log())
end

function StandIn:reload()
    local old = self:workers()
    self.process:signal("HUP")
    system.await_exit(old)
end

function StandIn:problem_with(config, kind)
    system.write(self.dir .. "/probe.lua", "return " .. pretty.write(config))
    return self:get("/problem?kind=" .. (kind or "route")).body:match(".+")
end

return function(routes, options)
    local dir = world.dir()
    system.write(dir .. "/host.lua", system.read("t/support/gateways/host.lua"))
    system.write(dir .. "/routes.lua", document(routes, options))
    local values = { kind = options.kind, workers = options.workers or 1, backend = options.backend:url("") }
    values.snippet = options.snippet and "include ratelimitly-http.conf;" or ""
    values.hook = options.hook and ("require(%q)"):format(options.hook) or ""
    local self = world.nginx({ dir = dir, conf = CONF, values = values, env = options.env })
    self.options, self.pid_file = options, dir .. "/nginx.pid"
    return setmetatable(self, StandIn)
end
