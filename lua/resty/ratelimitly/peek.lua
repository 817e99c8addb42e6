-- Reads a scope's buckets without charging them.

local supervisor = require("resty.ratelimitly.supervisor")
local variables = require("resty.ratelimitly.variables")
local waiters = require("resty.ratelimitly.waiters")

---@class ratelimitly.Quota
---@field zone string
---@field limit integer
---@field remaining integer
---@field window integer in seconds
---@field used integer? for a zone with a `quota`, like `reset`
---@field reset integer? the seconds until its period ends

---Yields.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@return ratelimitly.Quota[]?, string?
return function(config, scope)
    if not scope.asks then
        return {}
    elseif not config:start() then
        return nil, "not_running"
    end
    variables.read(config, scope.bucket_slots)
    local check, waits, unusable = config.handle.begin_peek(scope.index)
    if not check then
        return nil, unusable
    elseif waits then
        supervisor.await(waiters.enlist(check), config.session)
    end
    return config.handle.finish_peek(check)
end
