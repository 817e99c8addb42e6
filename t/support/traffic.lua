-- A backend with a bounded pool, the hosts in front of it, and open-loop load on those.

local pretty = require("pl.pretty")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local CONF = [[
worker_rlimit_nofile 16384;
pid nginx.pid;
error_log error.log warn;
events { worker_connections 16384; }
http {
    access_log off;
    {{temp_paths}}
    lua_socket_log_errors off;
    lua_http10_buffering off;
    init_by_lua_block { traffic = dofile("{{dir}}/traffic.lua") }
    server {
        listen 127.0.0.1:{{port}} backlog=4096;
        location / { content_by_lua_block { traffic.serve() } }
        location = /run { content_by_lua_block { traffic.run("{{dir}}/plan.lua") } }
    }
}
]]

-- /NAME is under the scope NAME.
local PROXY = [[
    proxy_buffering off;
    location ~ ^/(?<scope>\w+) {
        access_by_lua_block { rl.access(ngx.var.scope) }
        proxy_pass http://127.0.0.1:{{backend}};
    }
]]

-- A backend that serves 200 requests a second, and clients that give up after one.
local PLAN = { pool = 8, service = 0.04, spread = 0.3, patience = 1, from = 0 }

local Traffic = {}
Traffic.__index = Traffic

local _M = {}

-- Takes the options of `world.nginx` for each of so many hosts, which have two workers.
function _M.start(options, count)
    local source = system.read("t/support/traffic_nginx.lua")
    local backend = world.nginx({ conf = CONF, files = { ["traffic.lua"] = source } })
    local hosts = {}
    for i = 1, count or 1 do
        local own = tablex.update({ workers = 2, values = { backend = backend.port } }, options)
        own.server, own.listen = (options.server or "") .. PROXY, "reuseport backlog=4096 " .. (options.listen or "")
        hosts[i] = world.nginx(own):allow_log("ratelimitly: shed")
    end
    return setmetatable({ backend = backend, hosts = hosts }, Traffic)
end

-- Begins a run of so many `seconds`, which is counted `from` a second on. Each of its `clients` has a `path`
-- and a `rate`. Some take `upload` seconds to send a body, and one that `stalls` never ends it. Some have their
-- own `patience`, and some read nothing for as long as one `stays`.
function Traffic:begin(plan)
    self.plan = tablex.update(tablex.copy(PLAN), plan)
    self.plan.ports = tablex.imap(function(host)
        return host.port
    end, self.hosts)
    system.write(self.backend.dir .. "/plan.lua", "return " .. pretty.write(self.plan))
    self.connection = self.backend:connect():send("/run")
    self.connection.tcp:settimeout(plan.seconds + 60)
    return self
end

-- For each of the clients: the shares that were `served` in time and `refused`, the `p99` of the former, and
-- their `goodput` as a share of what the pool can serve at the end.
function Traffic:results()
    local plan, results = self.plan, {}
    local service = type(plan.service) == "table" and plan.service[plan.service[4] < plan.seconds and 1 or 2]
    local capacity = (plan.seconds - plan.from) * plan.pool / (service or plan.service)
    for offered, served, refused, p99 in self.connection:receive().body:gmatch("(%d+) (%d+) (%d+) (%S+)") do
        table.insert(results, {
            served = served / offered,
            refused = refused / offered,
            goodput = served / capacity,
            p99 = tonumber(p99) >= 0 and tonumber(p99) or math.huge,
        })
    end
    assert(#results == #plan.clients, "the run did not end")
    return results
end

return _M
