-- Carries a decision out in nginx: variables, headers and the error log.

local admission = require("resty.ratelimitly.admission")
local log = require("resty.ratelimitly.log")
local request_state = require("resty.ratelimitly.request_state")

local ngx = ngx
local var = ngx.var

local QUOTA_HEADERS = {
    "RateLimit-Policy",
    "RateLimit",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
}

local _M = {}

---Whether `error_page` has brought the request here after a refusal by someone else: `deny`,
---`auth_basic`, or a handler acting on `check`. Charging for that page would let strangers drain
---a protected location's buckets, and refusing again would lose the page.
---@return boolean
local function refused_elsewhere()
    local status = ngx.status
    return (status == 401 or status == 403 or status == 429) and ngx.req.is_internal()
end

---Copies to the response the quota headers that the core has left in a table, and clears that.
---@param quota table<string, string|false>
local function set_quota_headers(quota)
    local too_late = ngx.headers_sent
    for i = 1, #QUOTA_HEADERS do
        local name = QUOTA_HEADERS[i]
        if quota[name] ~= nil and not too_late then
            ngx.header[name] = quota[name] or nil
        end
        quota[name] = nil
    end
end

---It is one function, so that LuaJIT compiles as one trace what follows the wait.
---@param config ratelimitly.Config
---@param decision ratelimitly.core.Decision
---@param state string
---@param enforce boolean
---@param is_first boolean
local function carry_out(config, decision, state, enforce, is_first)
    request_state.write(state)
    if decision.answered then
        log.decided(config.session.index)
    end
    for i = 1, #decision.lines do
        log.problem(decision.lines[i].cause, decision.lines[i].text, nil, config.session.index)
    end

    if not is_first or decision.shown ~= "allowed" then
        var.ratelimitly_outcome = decision.shown
    end
    if decision.zone then
        var.ratelimitly_zone = decision.zone
        var.ratelimitly_retry_after = decision.retry_after or "-"
    end
    if decision.headers_changed then
        set_quota_headers(config.headers)
    end
    if enforce and decision.status and decision.tells_wait and decision.retry_after then
        ngx.header["Retry-After"] = decision.retry_after
    end
end

---Applies a scope to the request, short of delaying it or sending the refusal. May yield.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@param enforce boolean whether the caller will send the refusal
---@return string outcome
---@return integer? status present if the request is not to go on
---@return number? delay the seconds that a zone's `delay` asks for
function _M.apply(config, scope, enforce)
    if
        not config.session
        or ngx.is_subrequest
        or (enforce and not scope.limits_error_pages and refused_elsewhere())
    then
        return "-"
    end
    local decision, state, delay, is_first = admission.decide(config, scope, enforce)
    carry_out(config, decision, state, enforce, is_first)
    return decision.outcome, decision.status, not decision.status and delay or nil
end

return _M
