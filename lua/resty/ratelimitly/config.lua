-- A loaded configuration: the core's handle on it, and what Lua needs to know of it.

local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")
local sessions = require("resty.ratelimitly.sessions")

local ngx = ngx

---@class ratelimitly.Scope: ratelimitly.core.Scope
---@field index integer

---@class ratelimitly.Config: ratelimitly.core.Config
---@field scopes table<string, ratelimitly.Scope>
local Config = {}
Config.__index = Config

---@param source table|string
---@return ratelimitly.Config?, string?
function Config.load(source)
    if ngx.config.subsystem ~= "http" then
        return nil, "scopes work only in the http block; in stream, use resty.ratelimitly.client"
    elseif not ngx.shared.ratelimitly then
        return nil, "its shared dicts are missing: add `include ratelimitly-http.conf;` to the http block"
    elseif not ngx.shared.ratelimitly_snippet_3 then
        return nil, "ratelimitly-http.conf is of another version: replace it with the one that this version installs"
    end
    local described, err = native.configure(source, ngx.config.prefix())
    if not described then
        return nil, err
    end

    local config = setmetatable(described, Config) --[[@as ratelimitly.Config]]
    config.scopes = {}
    for index, scope in ipairs(config.scope_list) do
        ---@cast scope ratelimitly.Scope
        scope.index = index
        config.scopes[scope.name] = scope
    end
    if config.session then
        config.session.is_counted = true
    end
    log.lines(ngx.WARN, config.warnings)
    log.lines(ngx.NOTICE, config.notes)
    return config
end

---@return boolean usable whether replies can reach this worker's requests
function Config:start()
    return self.session ~= nil and sessions.start(self.session)
end

return Config
