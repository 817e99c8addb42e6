-- A real APISIX. $APISIX names its launcher, and $APISIX_HOME the folder that holds its `apisix`, `deps` and
-- `conf`. It reads a file, unless `mode` is "etcd"; "decoupled", for a data plane with a control plane of its
-- own; or "api", for a standalone one that is given its routes through the Admin API.

local Node = require("support.gateways.node")
local databases = require("support.gateways.databases")
local json = require("dkjson")
local system = require("support.system")

local LAUNCHER = Node.find("apisix", "APISIX")
local HOME = os.getenv("APISIX_HOME") or "/usr/local/apisix"
assert(system.read(HOME .. "/apisix/init.lua"), "APISIX is not in " .. HOME .. "; set APISIX_HOME")

local Apisix = setmetatable({ pages = "/v1/plugin/ratelimitly/" }, Node)
Apisix.__index = Apisix

local ADMIN_KEY = "a-key-for-the-specs"

local function plugins_of(route, backend)
    local plugins = { ["key-auth"] = route.auth and { header = "apikey" } or nil }
    plugins["ai-proxy"] = route.ai
        and {
            provider = route.ai,
            auth = { header = { Authorization = "-" } },
            options = { model = "mock" },
            override = { endpoint = backend:url("/" .. route.ai) },
        }
    for name, config in pairs(route) do
        plugins[name] = type(config) == "table" and config or nil
    end
    return next(plugins) and plugins
end

function Apisix:settings(role, etcd)
    local options = self.options
    return {
        deployment = {
            role = role,
            ["role_" .. role] = { config_provider = etcd and "etcd" or "yaml" },
            etcd = etcd and { host = { etcd } },
            admin = {
                admin_listen = { ip = "127.0.0.1", port = self.admin_port },
                admin_key = { { name = "admin", key = ADMIN_KEY, role = "admin" } },
                enable_admin_ui = false,
            },
        },
        apisix = {
            node_listen = { { ip = "127.0.0.1", port = self.port }, { ip = "127.0.0.1", port = self.inner_port } },
            enable_ipv6 = false,
            enable_admin = role ~= "data_plane",
            lua_module_hook = options.hook,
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
        plugins = {
            "ratelimitly",
            "limit-count",
            "key-auth",
            "public-api",
            "ai-proxy",
            "ai-rate-limiting",
            "prometheus",
        },
        -- `ai-proxy` does not load without that one.
        plugin_attr = {
            prometheus = { enable_export_server = false },
            ["ai-proxy"] = { http_client = "lua-resty-http" },
        },
        stream_plugins = options.stream and { "ip-restriction" } or {},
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
        local plugins = plugins_of(route, self.options.backend)
        table.insert(document.routes, { id = name, uris = uris, service_id = service, plugins = plugins })
    end
    for name, keys in pairs(Node.CONSUMERS) do
        table.insert(document.consumers, { username = name, plugins = { ["key-auth"] = { key = keys[1] } } })
    end
    document.global_rules = self.options.global and { { id = "all", plugins = self.options.global } }
    if self.options.metadata then
        document.plugin_metadata = { require("pl.tablex").merge(self.options.metadata, { id = "ratelimitly" }, true) }
    end
    if self.options.mode == "api" then
        assert(self:put("configs", document) < 300)
    elseif self.options.mode then
        for _, kind in ipairs({ "plugin_metadata", "services", "routes" }) do
            for _, item in ipairs(document[kind] or {}) do
                assert(self:put(kind .. "/" .. item.id, item) < 300)
            end
        end
    else
        self:load(json.encode(document) .. "\n#END\n")
    end
end

-- To the Admin API. Returns the status and the body.
function Apisix:put(path, value)
    local command = "curl -s --noproxy '*' --retry 9 --retry-connrefused -X PUT -w '%%{http_code}' -H 'X-API-KEY: %s' "
        .. "-H 'X-Digest: %d' -H 'Content-Type: application/json' -d %s http://127.0.0.1:%d/apisix/admin/%s"
    local body = system.quote(json.encode(value))
    local output = system.run(command:format(ADMIN_KEY, self.generation, body, self.admin_port, path))
    return tonumber(output:sub(-3)), output:sub(1, -4)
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

-- What is wrong with a configuration of the plugin, or with its "metadata", or nil.
function Apisix:problem_with(config, kind)
    local name = ("probe%dx"):format(self.generation)
    self:allow_log("failed to check item data")
    if kind == "metadata" then
        self.options.metadata = require("pl.tablex").merge(config, { limit_header = name }, true)
    end
    self:configure({ [name] = kind ~= "metadata" and { ratelimitly = config } or nil })
    return (self:log_lines(name)[1] or ""):match(".*err: ?(.-) ,val")
end

local function prepare(options, role, etcd)
    local self = Node.new(Apisix, options)
    self.admin_port, self.inner_port = system.free_port(), system.free_port()
    self.pid_file = self.dir .. "/logs/nginx.pid"
    -- The launcher takes a folder that has these for its home.
    local home = system.quote(HOME)
    local command = "cd %s && mkdir conf logs && ln -s %s/apisix %s/deps . && cp %s/conf/mime.types conf"
    system.run(command:format(self.dir, home, home, home))
    system.write(self.dir .. "/conf/config.yaml", json.encode(self:settings(role, etcd)))
    return self:allow_log("new plugins: ", "apisix.yaml reloaded", "event worker failed")
end

local function launch(self)
    local output = self:run("start")
    assert(not output:find("%[emerg%]"), output)
    return self
end

return function(routes, options)
    local self
    if not options.mode then
        self = prepare(options, "data_plane")
        self:write_routes(routes)
        return launch(self):await_routes()
    elseif options.mode == "decoupled" then
        local etcd = databases.etcd()
        local control = launch(prepare(options, "control_plane", etcd))
        self = launch(prepare(options, "data_plane", etcd))
        self.admin_port = control.admin_port
    else
        self = launch(prepare(options, "traditional", options.mode == "etcd" and databases.etcd() or nil))
    end
    self:configure(routes)
    return self
end
