-- What nginx's `limit_req` does around a decision: it decides once for a request, whatever the
-- internal redirects, and tells the result in a variable.

local host = require("resty.ratelimitly.host")

local ngx = ngx
local var = ngx.var

---@param scope ratelimitly.Scope
---@param outcome string
---@param hold number?
---@return string
local function status_of(scope, outcome, hold)
    if outcome == "limited" or outcome == "local_limited" then
        return scope.dry_run and "REJECTED_DRY_RUN" or "REJECTED"
    elseif hold then
        return scope.dry_run and "DELAYED_DRY_RUN" or "DELAYED"
    end
    return "PASSED"
end

---May yield.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@return integer? status present if the request is not to go on
return function(config, scope)
    local earlier = var.ratelimitly_limit_req_status
    if not earlier then
        error("ratelimitly: limit_req() needs the variables of this version's ratelimitly-http.conf", 3)
    elseif earlier ~= "-" then
        return nil
    end
    local outcome, status, hold = host.apply(config, scope, true)
    if outcome ~= "-" then
        var.ratelimitly_limit_req_status = status and "REJECTED" or status_of(scope, outcome, hold)
    end
    host.hold(scope, hold)
    return status
end
