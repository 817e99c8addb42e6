-- How long a request's backend took, from nginx's upstream variables.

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

---How many upstreams the request has used so far.
---@return integer
function _M.count()
    local used = ngx.req.is_internal() and var.upstream_header_time
    return used and 1 + select(2, used:gsub(":", "")) or 0
end

---The time to the response header of the last attempt that connected. If none came, it is the
---time spent waiting, or a backend that hangs would never trip a guard.
---@param skipped integer the upstreams that the request used before the one to measure
---@param client_left boolean
---@return number? seconds absent if there was no such upstream
---@return boolean is_cut_short whether the wait was ended by the client, or by a failure to connect
function _M.time(skipped, client_left)
    local header_times = var.upstream_header_time
    if not header_times then
        return nil, false
    elseif skipped == 0 and tonumber(header_times) then
        return tonumber(header_times), false
    end

    local connected
    for i, time in ipairs(attempts(var.upstream_connect_time, skipped)) do
        if tonumber(time) then
            connected = i
        end
    end
    local header_time = connected and tonumber(attempts(header_times, skipped)[connected])
    if header_time then
        return header_time, false
    end

    local response_times = attempts(var.upstream_response_time, skipped)
    local waited = tonumber(response_times[connected or #response_times])
    return waited, waited ~= nil and (client_left or not connected)
end

return _M
