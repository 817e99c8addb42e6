-- Latency reports: which tracker a request reports to, and what it measures.

local ledgers = require("resty.ratelimitly.ledger")
local log = require("resty.ratelimitly.log")
local pump = require("resty.ratelimitly.pump")
local upstream = require("resty.ratelimitly.upstream")
local variables = require("resty.ratelimitly.variables")

local ngx = ngx
local var = ngx.var

---@type string?, integer?, integer
local latest_ledger, latest_tracker, latest_upstreams = nil, nil, 0

local _M = {}

---How many upstreams the request used before it came to this scope, if its report cares.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@return integer
function _M.upstreams_before(config, scope)
    local used = scope.report and config.trackers[scope.report].upstream and var.upstream_header_time
    return used and 1 + select(2, used:gsub(":", "")) or 0
end

---Requests that met the same scopes mostly have the same ledger, so the latest answer is kept.
---@param config ratelimitly.Config
---@param ledger string
---@return integer? tracker
---@return integer upstreams_before
local function due_report(config, ledger)
    if ledger ~= latest_ledger then
        latest_ledger = ledger
        latest_tracker, latest_upstreams = config.handle.due_report(ledger)
    end
    return latest_tracker, latest_upstreams
end

---@param config ratelimitly.Config
function _M.send(config)
    local ledger = ledgers.final()
    if not ledger then
        return
    end
    local index, skipped = due_report(config, ledger)
    if not index then
        return
    end
    ledgers.write(nil)

    local tracker = config.trackers[index]
    local client_left = var.request_completion ~= "OK"
    local seconds
    if tracker.upstream then
        seconds = upstream.time(skipped, client_left, config.handle.threshold(index))
    elseif not client_left then
        ngx.update_time()
        seconds = ngx.now() - ngx.req.start_time()
    end
    if seconds and config:start() then
        variables.read(config, tracker.slots)
        local problem = config.handle.report(index, seconds * 1000)
        if problem then
            log.problem("report", problem)
        else
            pump.flush()
        end
    end
end

return _M
