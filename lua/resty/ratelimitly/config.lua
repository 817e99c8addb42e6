-- A loaded configuration: the core's handle on it, and what Lua needs to know of it.

local fallback = require("resty.ratelimitly.fallback")
local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")
local store = require("resty.ratelimitly.store")
local supervisor = require("resty.ratelimitly.supervisor")

local ngx = ngx

---@class ratelimitly.Scope: ratelimitly.core.Scope
---@field index integer

---@class ratelimitly.Config: ratelimitly.core.Config
---@field handle ratelimitly.core.ConfigHandle
---@field scopes table<string, ratelimitly.Scope>
---@field reports boolean whether any scope reports
---@field servers_key string? where the shared dict keeps the known servers
---@field started boolean
local Config = {}
Config.__index = Config

---@param source table|string
---@return ratelimitly.Config?, string?
function Config.load(source)
    if ngx.config.subsystem ~= "http" then
        return nil, "scopes work only in the http block; in stream, use resty.ratelimitly.client"
    elseif not (ngx.shared.ratelimitly and ngx.shared.ratelimitly_local) then
        return nil, "its shared dicts are missing: add `include ratelimitly-http.conf;` to the http block"
    elseif not ngx.shared.ratelimitly_snippet_2 then
        return nil, "ratelimitly-http.conf is of another version: replace it with the one that this version installs"
    end
    local handle, err = native.configure(source, ngx.config.prefix(), fallback.charge)
    if not handle then
        return nil, err
    end

    local config = setmetatable(handle.describe(), Config) --[[@as ratelimitly.Config]]
    config.handle = handle
    config.started = false
    config.reports = false
    config.scopes = {}
    for index, scope in ipairs(config.scope_list) do
        ---@cast scope ratelimitly.Scope
        scope.index = index
        config.scopes[scope.name] = scope
        if scope.report then
            config.reports = true
        end
    end
    if config.connection and config.connection.dns_name then
        config.servers_key = "servers:" .. config.connection.dns_name
    end
    log.lines(ngx.WARN, config.warnings)
    log.lines(ngx.NOTICE, config.notes)
    return config
end

---Starts this worker's link if need be, with the servers that other workers already know.
---@return boolean usable
function Config:start()
    if not (self.connection and supervisor.ensure()) then
        return false
    end
    if not self.started then
        self.started = true
        local known = self.servers_key and store.get(self.servers_key)
        self.handle.start(tostring(known or ""))
    end
    return true
end

---Also leaves the known servers for the workers that start later.
---@return ratelimitly.core.Health? health absent before `start`
function Config:take_health()
    local health = self.handle.health()
    if health and self.servers_key and health.server_count > 0 and not ngx.worker.exiting() then
        store.set(self.servers_key, health.servers)
    end
    return health
end

return Config
