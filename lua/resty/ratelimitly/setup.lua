-- A loaded configuration, with all that requests need of it worked out once.

local driver = require("resty.ratelimitly.driver")
local ledger = require("resty.ratelimitly.ledger")
local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")
local outcomes = require("resty.ratelimitly.outcomes")

local ngx = ngx

---@class ratelimitly.Scope: ratelimitly.core.Scope
---@field index integer
---@field key string in the ledger
---@field keys string[] the ledger key of each item: the zones, then the guards
---@field clean ratelimitly.Outcome the outcome when all goes well
---@field clean_ledger string the ledger of a request that met only this scope, and all went well
---@field series table<string, string> metric keys by outcome, made on demand

---@class ratelimitly.Setup: ratelimitly.core.Config
---@field gate ratelimitly.core.Gate
---@field scopes table<string, ratelimitly.Scope>
---@field clean_reports table<string, integer> the tracker of each clean ledger that has one
---@field reports boolean whether any scope reports
---@field servers_key string? where the shared dict keeps the known servers
---@field started boolean
local Setup = {}
Setup.__index = Setup

---@param scope ratelimitly.core.Scope
---@param index integer
---@return ratelimitly.Scope
local function complete(scope, index)
    ---@cast scope ratelimitly.Scope
    scope.index, scope.key, scope.keys, scope.series = index, "s" .. index, {}, {}
    for _, zone in ipairs(scope.zones) do
        table.insert(scope.keys, "z" .. zone)
    end
    for _, guard in ipairs(scope.guards) do
        table.insert(scope.keys, "g" .. guard)
    end
    scope.clean = #scope.keys > 0 and outcomes.allowed or outcomes.none

    local mark = scope.clean.mark
    local clean = { [scope.key] = mark, outcome = mark, report = scope.report and tostring(scope.report) }
    for _, key in ipairs(scope.keys) do
        clean[key] = mark
    end
    scope.clean_ledger = ledger.format(clean)
    return scope
end

---@param source table|string
---@return ratelimitly.Setup?, string?
function Setup.load(source)
    if not (ngx.shared.ratelimitly and ngx.shared.ratelimitly_local) then
        return nil, "its shared dicts are missing: add `include ratelimitly-http.conf;` to the http block"
    end
    local gate, err = native.configure(source, ngx.config.prefix())
    if not gate then
        return nil, err
    end

    local config = gate:describe()
    local scopes, clean_reports = {}, {}
    for index, described in ipairs(config.scope_list) do
        local scope = complete(described, index)
        scopes[scope.name], clean_reports[scope.clean_ledger] = scope, scope.report
    end
    log.lines(ngx.WARN, config.warnings)

    local setup = setmetatable(config, Setup) --[[@as ratelimitly.Setup]]
    local dns_name = config.connection and config.connection.dns_name
    setup.gate, setup.scopes, setup.clean_reports, setup.started = gate, scopes, clean_reports, false
    setup.reports, setup.servers_key = next(clean_reports) ~= nil, dns_name and "servers:" .. dns_name
    return setup
end

---Starts this worker's client if need be, with the servers that other workers already know.
---@return boolean usable
function Setup:start()
    if not (self.connection and driver.ensure()) then
        return false
    elseif not self.started then
        self.started = true
        self.gate:start(tostring(self.servers_key and ngx.shared.ratelimitly:get(self.servers_key) or ""))
    end
    return true
end

return Setup
