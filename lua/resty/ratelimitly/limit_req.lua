-- What nginx's `limit_req` does around a decision: it decides once for a request, whatever the
-- internal redirects, and tells the result in a variable.

local delay = require("resty.ratelimitly.delay")
local enforcement = require("resty.ratelimitly.enforcement")

local ngx = ngx
local var = ngx.var

---@param scope ratelimitly.Scope
---@param outcome string
---@param seconds number?
---@return string
local function status_of(scope, outcome, seconds)
    if outcome == "limited" or outcome == "local_limited" then
        return scope.dry_run and "REJECTED_DRY_RUN" or "REJECTED"
    elseif seconds then
        return scope.dry_run and "DELAYED_DRY_RUN" or "DELAYED"
    end
    return "PASSED"
end

---May yield. It does not return if the request is refused.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@param handler function?
return function(config, scope, handler)
    local outcome = "-"
    if var.ratelimitly_limit_req_done ~= "1" then
        local status, seconds
        outcome, status, seconds = enforcement.apply(config, scope, true)
        if status then
            var.ratelimitly_limit_req_status, var.ratelimitly_limit_req_done = "REJECTED", "1"
            -- Otherwise `ngx.exit` sets it, and Lua behind `error_page 503 = @name` would answer 503.
            ngx.status = ngx.HTTP_OK
            ngx.exit(status)
        elseif outcome ~= "-" then
            var.ratelimitly_limit_req_status = status_of(scope, outcome, seconds)
        end
        delay(scope, seconds)
    end
    -- Under nginx, a handler that redirects ran first, and so the limits of its target applied.
    if handler then
        handler()
    end
    if outcome ~= "-" then
        var.ratelimitly_limit_req_done = "1"
    end
end
