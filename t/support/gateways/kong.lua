-- A real Kong, without a database. $KONG names its launcher.

local Node = require("support.gateways.node")
local json = require("dkjson")
local system = require("support.system")

local LAUNCHER = Node.find("kong", "KONG")

local CONF = [[
prefix = {{dir}}/prefix
database = off
declarative_config = {{dir}}/kong.json
proxy_listen = 127.0.0.1:{{port}} reuseport backlog=4096
admin_listen = 127.0.0.1:{{admin_port}}
status_listen = 127.0.0.1:{{status_port}}
admin_gui_listen = off
dns_resolver = {{resolver}}
anonymous_reports = off
log_level = warn
proxy_access_log = off
proxy_error_log = {{dir}}/error.log
proxy_stream_error_log = {{dir}}/error.log
nginx_http_keepalive_requests = 100000000
plugins = ratelimitly,rate-limiting,key-auth
lua_package_path = {{lua_path}};;
lua_package_cpath = {{lua_cpath}};;
]]

local Kong = setmetatable({ pages = "/ratelimitly/" }, Node)
Kong.__index = Kong

local function plugins_of(route)
    local plugins = { route.auth and { name = "key-auth" } or nil }
    for name, config in pairs(route) do
        plugins[#plugins + 1] = type(config) == "table" and { name = name, config = config } or nil
    end
    return plugins
end

function Kong:document(routes)
    local document = { _format_version = "3.0", services = {}, routes = {}, consumers = {} }
    local declared = {}
    for name, route in pairs(self:with_marker(routes)) do
        local service = route.service or name
        if not declared[service] then
            declared[service] = true
            table.insert(document.services, { name = service, url = self.options.backend:url("") })
        end
        local entity = { name = name, service = service, plugins = plugins_of(route), strip_path = false }
        entity.paths = { "~/" .. name .. "(/|$)" }
        table.insert(document.routes, entity)
    end
    for name, keys in pairs(Node.CONSUMERS) do
        local credentials = require("pl.tablex").imap(function(key)
            return { key = key }
        end, keys)
        table.insert(document.consumers, { username = name, keyauth_credentials = credentials })
    end
    document.plugins = plugins_of(self.options.global or {})
    return json.encode(document)
end

-- Runs the launcher with this node's settings.
function Kong:run(command)
    return system.run(("env %s %s %s -c %s/kong.conf"):format(self.options.env or "", LAUNCHER, command, self.dir))
end

function Kong:post(path, body)
    local command = "curl -s --noproxy '*' -H 'Content-Type: application/json' --data-binary @%s http://127.0.0.1:%d%s"
    return system.run(command:format(system.write(self.dir .. "/body.json", body), self.admin_port, path))
end

-- The file is what a reload reads.
function Kong:load(document)
    system.write(self.dir .. "/kong.json", document)
    self:post("/config", json.encode({ config = document }))
end

function Kong:configure(routes)
    self:load(self:document(routes))
    self:await_routes()
end

-- What is wrong with a configuration of the plugin, or nil.
function Kong:problem_with(config)
    local body = json.encode({ name = "ratelimitly", config = config })
    local reply = json.decode(self:post("/schemas/plugins/validate", body))
    return reply.fields and reply.message
end

return function(routes, options)
    local self = Node.new(Kong, options)
    self.admin_port, self.pid_file = system.free_port(), self.dir .. "/prefix/pids/nginx.pid"
    local conf = { system.fill(CONF, self), "nginx_worker_processes = " .. (options.workers or 1), options.conf }
    if options.snippet then
        table.insert(conf, "nginx_http_include = " .. self.snippet)
    end
    if options.stream then
        table.insert(conf, "stream_listen = 127.0.0.1:" .. system.free_port())
        table.insert(conf, "nginx_stream_include = " .. system.write(self.dir .. "/stream.conf", options.stream))
    end
    system.write(self.dir .. "/kong.conf", table.concat(conf, "\n") .. "\n")
    system.write(self.dir .. "/kong.json", self:document(routes))
    self:run("start")
    self:allow_log("is deprecated, please use", 'the "user" directive', "already exists timer", "event worker failed")
    return self:await_routes()
end
