-- A real APISIX, in standalone mode. $APISIX names its launcher, and $APISIX_HOME the folder that
-- holds its `apisix`, `deps` and `conf`.

local Node = require("support.gateways.node")
local json = require("dkjson")
local system = require("support.system")

local LAUNCHER = Node.find("apisix", "APISIX")
local HOME = os.getenv("APISIX_HOME") or "/usr/local/apisix"
assert(system.read(HOME .. "/apisix/init.lua"), "APISIX is not in " .. HOME .. "; set APISIX_HOME")

local Apisix = setmetatable({ pages = "/v1/plugin/ratelimitly/" }, Node)
Apisix.__index = Apisix

local function plugins_of(route)
    local plugins = { ["key-auth"] = route.auth and { header = "apikey" } or nil }
    for name, config in pairs(route) do
        plugins[name] = type(config) == "table" and config or nil
    end
    return next(plugins) and plugins
end

function Apisix:settings()
    local options = self.options
    return {
        deployment = { role = "data_plane", role_data_plane = { config_provider = "yaml" } },
        apisix = {
            node_listen = { { ip = "127.0.0.1", port = self.port } },
            enable_ipv6 = false,
            enable_admin = false,
            control = { ip = "127.0.0.1", port = self.status_port },
            ssl = { enable = false },
            dns_resolver = { self.resolver },
            extra_lua_path = self.lua_path,
            extra_lua_cpath = self.lua_cpath,
            proxy_mode = options.stream and "http&stream",
            stream_proxy = options.stream and { tcp = { "127.0.0.1:" .. system.free_port() } },
        },
        nginx_config = {
            error_log = self.dir .. "/error.log",
            worker_processes = options.workers or 1,
            worker_rlimit_nofile = 4096,
            event = { worker_connections = 2048 },
            http = { enable_access_log = false },
            http_configuration_snippet = "keepalive_requests 100000000;"
                .. (options.snippet and ("include %s;"):format(self.snippet) or ""),
            stream_configuration_snippet = options.stream,
        },
        plugins = { "ratelimitly", "limit-count", "key-auth", "public-api" },
        stream_plugins = { "ip-restriction" },
    }
end

-- JSON is YAML too.
function Apisix:write_routes(routes)
    local upstream = { type = "roundrobin", nodes = { ["127.0.0.1:" .. self.options.backend.port] = 1 } }
    local document, declared = { routes = {}, services = {}, consumers = {} }, {}
    for name, route in pairs(self:with_marker(routes)) do
        local service = route.service or name
        if not declared[service] then
            declared[service] = true
            table.insert(document.services, { id = service, upstream = upstream })
        end
        local uris = { "/" .. name, "/" .. name .. "/*" }
        table.insert(document.routes, { id = name, uris = uris, service_id = service, plugins = plugins_of(route) })
    end
    for name, keys in pairs(Node.CONSUMERS) do
        table.insert(document.consumers, { username = name, plugins = { ["key-auth"] = { key = keys[1] } } })
    end
    document.global_rules = self.options.global and { { id = "all", plugins = self.options.global } }
    if self.options.metadata then
        document.plugin_metadata = { require("pl.tablex").merge(self.options.metadata, { id = "ratelimitly" }, true) }
    end
    self:load(json.encode(document) .. "\n#END\n")
end

-- APISIX sees that the file has changed by its time, in whole seconds.
function Apisix:load(text)
    system.await("the next second", function()
        return os.time() > (self.written or 0)
    end)
    system.write(self.dir .. "/conf/apisix.yaml", text)
    self.written = system.now() + 0.1
end

function Apisix:run(command)
    return system.run(("cd %s && env %s %s %s"):format(self.dir, self.options.env or "", LAUNCHER, command))
end

function Apisix:configure(routes)
    self:write_routes(routes)
    self:await_routes()
end

-- What is wrong with a configuration of the plugin, or nil.
function Apisix:problem_with(config)
    local name = ("probe%dx"):format(self.generation)
    self:allow_log("failed to check item data"):configure({ [name] = { ratelimitly = config } })
    return (self:log_lines(name)[1] or ""):match("plugin ratelimitly err: (.-) ,val")
end

return function(routes, options)
    local self = Node.new(Apisix, options)
    self.pid_file = self.dir .. "/logs/nginx.pid"
    -- The launcher takes a folder that has these for its home.
    local home = system.quote(HOME)
    local prepare = "cd %s && mkdir conf logs && ln -s %s/apisix %s/deps . && cp %s/conf/mime.types conf"
    system.run(prepare:format(self.dir, home, home, home))
    system.write(self.dir .. "/conf/config.yaml", json.encode(self:settings()))
    self:write_routes(routes)
    local output = self:run("start")
    assert(not output:find("%[emerg%]"), output)
    return self:allow_log("new plugins: ", "apisix.yaml reloaded", "event worker failed"):await_routes()
end
