-- A real Kong. $KONG names its launcher. It has no database, unless `mode` is "postgres", or "hybrid" for a
-- data plane with a control plane of its own.

local Node = require("support.gateways.node")
local databases = require("support.gateways.databases")
local json = require("dkjson")
local system = require("support.system")
local world = require("support.world")

local LAUNCHER = Node.find("kong", "KONG")

local CONF = [[
prefix = {{dir}}/prefix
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
plugins = ratelimitly,rate-limiting,key-auth,ai-proxy,response-transformer
lua_package_path = {{lua_path}};;
lua_package_cpath = {{lua_cpath}};;
]]

local Kong = setmetatable({ pages = "/ratelimitly/" }, Node)
Kong.__index = Kong

local function ai_proxy(provider, backend)
    local options = { upstream_url = backend:url("/" .. provider), max_tokens = 1000 }
    options.anthropic_version = provider == "anthropic" and "2023-06-01" or nil
    local model = { provider = provider, name = "mock", options = options }
    return { route_type = "llm/v1/chat", auth = { header_name = "Authorization", header_value = "-" }, model = model }
end

local function plugins_of(route, backend)
    local plugins = { route.auth and { name = "key-auth" } or nil }
    plugins[#plugins + 1] = route.ai and { name = "ai-proxy", config = ai_proxy(route.ai, backend) }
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
        local entity = { name = name, service = service, strip_path = false }
        entity.plugins = plugins_of(route, self.options.backend)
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
    local line = "echo $$; exec env %s %s %s -c %s/kong.conf"
    local output =
        system.run("sh -c " .. system.quote(line:format(self.options.env or "", LAUNCHER, command, self.dir)))
    system.forget_fake_clock(output:match("%d+"))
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

-- `settings` are lines of kong.conf.
local function prepare(routes, options, settings)
    local self = Node.new(Kong, options)
    self.admin_port, self.pid_file = system.free_port(), self.dir .. "/prefix/pids/nginx.pid"
    local conf =
        { system.fill(CONF .. settings, self), "nginx_worker_processes = " .. (options.workers or 1), options.conf }
    if options.snippet then
        table.insert(conf, "nginx_http_include = " .. self.snippet)
    end
    if options.stream then
        table.insert(conf, "stream_listen = 127.0.0.1:" .. system.free_port())
        table.insert(conf, "nginx_stream_include = " .. system.write(self.dir .. "/stream.conf", options.stream))
    end
    system.write(self.dir .. "/kong.conf", table.concat(conf, "\n") .. "\n")
    system.write(self.dir .. "/kong.json", self:document(routes))
    return self:allow_log(
        "is deprecated, please use",
        'the "user" directive',
        "already exists timer",
        "event worker failed"
    )
end

local function on_postgres(routes, options, settings)
    local postgres = databases.postgres()
    local database = "database = postgres\npg_host = 127.0.0.1\npg_database = postgres\npg_port = %d\n"
    local self = prepare(routes, options, database:format(postgres.port) .. settings)
    self.sql, self.options.env = postgres.sql, ("%s LUA_CPATH='%s'"):format(options.env or "", self.lua_cpath)
    self:run("migrations bootstrap")
    self:run("config db_import " .. self.dir .. "/kong.json")
    return self
end

local function data_plane(routes, options)
    local dir, address = world.dir(), "127.0.0.1:" .. system.free_port()
    local request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kong_clustering -keyout key -out certificate"
    system.run(("cd %s && %s && chmod a+r key"):format(dir, request))
    local cluster = ("cluster_cert = %s/certificate\ncluster_cert_key = %s/key\n"):format(dir, dir)
    local control = on_postgres(routes, options, cluster .. "role = control_plane\ncluster_listen = " .. address)
    control:allow_log("%[clustering%]"):run("start")
    local self =
        prepare(routes, options, cluster .. "role = data_plane\ndatabase = off\ncluster_control_plane = " .. address)
    return self:allow_log("%[clustering%]")
end

return function(routes, options)
    local self = options.mode == "hybrid" and data_plane(routes, options)
        or options.mode == "postgres" and on_postgres(routes, options, "")
        or prepare(routes, options, "database = off\ndeclarative_config = {{dir}}/kong.json")
    self:run("start")
    return self:await_routes()
end
