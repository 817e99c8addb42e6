-- Reads a scope's buckets without charging them.

local supervisor = require("resty.ratelimitly.supervisor")
local variables = require("resty.ratelimitly.variables")
local waiters = require("resty.ratelimitly.waiters")

---@class ratelimitly.Quota
---@field zone string
---@field limit integer
---@field remaining integer
---@field window integer in seconds

---Yields.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@return ratelimitly.Quota[]?, string?
return function(config, scope)
    if scope.asks and not config:start() then
        return nil, "not_running"
    end
    variables.read(config, scope.bucket_slots)

    local waiter = waiters.acquire()
    local quotas
    local waits, err = config.handle.peek(waiter.ticket, scope.index)
    if waits then
        supervisor.await(waiter, config.connection)
    end
    if not err then
        quotas, err = config.handle.peeked(waiter.ticket)
    end
    waiters.release(waiter)
    return quotas, err
end
