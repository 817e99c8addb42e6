-- Latency reports: which tracker a request reports to, and what it measures.

local driver = require("resty.ratelimitly.driver")
local ledgers = require("resty.ratelimitly.ledger")
local log = require("resty.ratelimitly.log")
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
---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope
---@return integer
function _M.upstreams_before(setup, scope)
    local used = scope.report and setup.trackers[scope.report].upstream and var.upstream_header_time
    return used and 1 + select(2, used:gsub(":", "")) or 0
end

---Makes the scope's report the request's, unless an earlier scope had one.
---@param ledger ratelimitly.Ledger
---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope
function _M.claim(ledger, setup, scope)
    if scope.report and not ledger.report then
        ledger.report, ledger.upstream = tostring(scope.report), tostring(_M.upstreams_before(setup, scope))
    end
end

---@param setup ratelimitly.Setup
function _M.send(setup)
    local text = var.ratelimitly_ledger
    ---@type integer?, integer
    local index, skipped = setup.clean_reports[text], 0
    if not index and text and text:find("report=", 1, true) then
        local ledger = ledgers.parse(text)
        index, skipped = not ledger.held and tonumber(ledger.report) or nil, tonumber(ledger.upstream) or 0
    end
    -- A client that left says nothing about the backend. Subrequests share the main request's variables.
    if not index or ngx.is_subrequest or var.request_completion ~= "OK" then
        return
    end
    var.ratelimitly_ledger = ledgers.EMPTY

    local tracker = setup.trackers[index]
    local seconds
    if tracker.upstream then
        seconds = upstream_time(skipped)
    else
        ngx.update_time()
        seconds = ngx.now() - ngx.req.start_time()
    end
    if seconds and setup:start() then
        local problem = setup.gate:report(index, variables.read(setup.variables, tracker.slots), seconds * 1000)
        if problem then
            log.problem("report", problem)
        else
            driver.flush()
        end
    end
end

return _M
