-- Latency reports: which tracker a request reports to, and what it measures.

local ledgers = require("resty.ratelimitly.ledger")
local log = require("resty.ratelimitly.log")
local pump = require("resty.ratelimitly.pump")
local variables = require("resty.ratelimitly.variables")

local ngx = ngx
local var = ngx.var

---@type string?, integer?, integer
local latest_ledger, latest_tracker, latest_upstreams = nil, nil, 0

local _M = {}

---nginx's upstream variables have a group for each upstream that a request used, separated by
---" : ", and in a group an entry for each attempt, separated by ", ".
---@param list string?
---@param skipped integer the groups to pass over
---@return string[] entries of the next group
local function attempts(list, skipped)
    local entries = {}
    for entry in (list or ""):gmatch("[^, ]+") do
        if entry == ":" then
            skipped = skipped - 1
        elseif skipped == 0 then
            table.insert(entries, entry)
        end
    end
    return entries
end

---The time to the response header of the last attempt that connected. If none came, it is the
---time spent waiting, or a backend that hangs would never trip a guard.
---
---A wait that the backend did not end, because the client left or nothing connected, shows only
---that the backend is at least that slow. A guard reads the least sample, so a short one is left
---out: a client could stop the shedding by hanging up.
---@param config ratelimitly.Config
---@param tracker integer
---@param skipped integer
---@param client_left boolean
---@return number? seconds
local function upstream_time(config, tracker, skipped, client_left)
    local header_times = var.upstream_header_time
    if not header_times then
        return nil
    elseif skipped == 0 and tonumber(header_times) then
        return tonumber(header_times)
    end

    local connected
    for i, time in ipairs(attempts(var.upstream_connect_time, skipped)) do
        if tonumber(time) then
            connected = i
        end
    end
    local header_time = connected and tonumber(attempts(header_times, skipped)[connected])
    if header_time then
        return header_time
    end

    local response_times = attempts(var.upstream_response_time, skipped)
    local waited = tonumber(response_times[connected or #response_times])
    if connected and not client_left then
        return waited
    end
    local threshold = config.handle.threshold(tracker)
    if waited and threshold then
        return waited >= threshold and waited or nil
    elseif client_left then
        return waited
    end
end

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
        seconds = upstream_time(config, index, skipped, client_left)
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
