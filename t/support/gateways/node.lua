-- What a running Kong and a running APISIX have in common. Each starts an nginx that leaves its
-- launcher, so its master is known by its pid file.

local http = require("support.http")
local nginx = require("support.nginx")
local system = require("support.system")
local world = require("support.world")

local Node = setmetatable({}, { __index = nginx.methods })
Node.__index = Node

Node.CONSUMERS = { alice = { "alice1", "alice2" }, bob = { "bob1" } }

-- The path of a launcher: the one that `variable` names, or else the one on the PATH.
function Node.find(command, variable)
    local path, code = system.try("command -v " .. system.quote(os.getenv(variable) or command))
    assert(code == 0, ("%s is not on the PATH, and %s does not name it"):format(command, variable))
    return path:match("[^\n]+")
end

function Node.new(class, options)
    local self = setmetatable({ dir = world.dir(), options = options, expected = {}, generation = 0 }, class)
    self.port, self.status_port = system.free_port(), system.free_port()
    -- Nothing listens there. Without it, the gateway would ask the system's resolver.
    self.resolver = "127.0.0.1:" .. system.free_port()
    local prefix = world.readable_prefix()
    self.lua_path, self.lua_cpath = prefix .. "/share/lua/5.1/?.lua", prefix .. "/lib/lua/5.1/?.so"
    self.snippet = prefix .. "/share/ratelimitly/ratelimitly-http.conf"
    return world.own(self)
end

function Node:pid()
    return tonumber(system.read(self.pid_file) or "")
end

function Node:workers()
    local pids = {}
    for _, pid in ipairs(system.children(self:pid())) do
        local is_worker = (system.read("/proc/" .. pid .. "/cmdline") or ""):find("worker process")
        pids[#pids + 1] = is_worker and pid or nil
    end
    return pids
end

-- Each set of routes has one of its own, by which to tell that it is in force.
function Node:with_marker(routes)
    self.generation = self.generation + 1
    return require("pl.tablex").merge(routes, { ["generation" .. self.generation] = {} }, true)
end

function Node:await_routes()
    system.await("the routes to be served", function()
        local connection = http.connect(self.port)
        local served = connection and connection:get("/generation" .. self.generation).status == 200
        return connection and not connection:close() and served
    end, 20)
    return self
end

function Node:reload()
    local old = self:workers()
    self:run("reload")
    system.await_exit(old)
    self:await_routes()
end

function Node:scrape(page)
    local connection = assert(http.connect(self.status_port))
    local response = connection:get(self.pages .. (page or "metrics"))
    connection:close()
    return response
end

function Node:stop()
    local pid = self:pid()
    if pid then
        system.signal(pid, "TERM")
        system.await("the gateway to exit", function()
            return not system.alive(pid)
        end)
    end
    nginx.methods.stop(self)
end

return Node
