-- Resets a scope's buckets, as after a login that succeeded.

local pump = require("resty.ratelimitly.pump")
local variables = require("resty.ratelimitly.variables")

---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@return true?, string?
return function(config, scope)
    if not scope.asks then
        return true
    elseif not config:start() then
        return nil, "not_running"
    end
    variables.read(config, scope.bucket_slots)
    local err = config.handle.reset(scope.index)
    if err then
        return nil, err
    end
    pump.flush()
    return true
end
