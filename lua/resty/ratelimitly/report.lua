-- Latency reports: which tracker a request reports to, and what it measures.

local ledgers = require("resty.ratelimitly.ledger")
local log = require("resty.ratelimitly.log")
local pump = require("resty.ratelimitly.pump")
local variables = require("resty.ratelimitly.variables")

local ngx = ngx
local var = ngx.var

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

---The time to the response header of the last attempt that connected. If that one never answered,
---it is the time spent waiting, or a backend that hangs would never trip a guard.
---@param skipped integer
---@return number? seconds
local function upstream_time(skipped)
    local header_times = var.upstream_header_time
    local only = skipped == 0 and tonumber(header_times)
    if only or not header_times then
        return only or nil
    end
    local connect_times = attempts(var.upstream_connect_time, skipped)
    for i = #connect_times, 1, -1 do
        if tonumber(connect_times[i]) then
            return tonumber(attempts(header_times, skipped)[i])
                or tonumber(attempts(var.upstream_response_time, skipped)[i])
        end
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

---@param config ratelimitly.Config
function _M.send(config)
    -- Subrequests share the main request's variables.
    if ngx.is_subrequest or not var.ratelimitly_ledger then
        return
    end
    local ledger = ledgers.read()
    if not ledger then
        return
    end
    local index, skipped = config.handle:due_report(ledger)
    -- A client that left says nothing about the backend.
    if not index or var.request_completion ~= "OK" then
        return
    end
    ledgers.write(nil)

    local tracker = config.trackers[index]
    local seconds
    if tracker.upstream then
        seconds = upstream_time(skipped)
    else
        ngx.update_time()
        seconds = ngx.now() - ngx.req.start_time()
    end
    if seconds and config:start() then
        variables.read(config, tracker.slots)
        local problem = config.handle:report(index, seconds * 1000)
        if problem then
            log.problem("report", problem)
        else
            pump.flush()
        end
    end
end

return _M
