-- The gateway's handlers. Each account's plan is in a shared dict, so it changes without a reload.

local Usage = require("usage")
local ratelimitly = require("resty.ratelimitly")

local PLANS = {
    free = { requests = "10r/m", tokens = "200000r/m", monthly = "5000000r/720h" },
    pro = { requests = "100r/m", tokens = "2000000r/m", monthly = "500000000r/720h" },
}

local _M = {}

local function choose_rates()
    local plan = PLANS[ngx.shared.plans:get(ngx.var.account) or "free"]
    ngx.var.requests_rate = plan.requests
    ngx.var.tokens_rate = plan.tokens
    ngx.var.monthly_rate = plan.monthly
end

-- The last event states the usage, but a client can leave before it comes. So $tokens_used is an
-- estimate until then: the prompt's size, and a token for each event.
function _M.admit()
    choose_rates()
    ratelimitly.access("chat", function()
        ngx.req.read_body()
        ngx.ctx.usage = Usage.new(ngx.var.request_length)
        ngx.var.tokens_used = math.ceil(ngx.ctx.usage.estimate)
    end)
end

function _M.meter()
    local usage, is_last = ngx.ctx.usage, ngx.arg[2]
    if not usage or ngx.status >= ngx.HTTP_SPECIAL_RESPONSE then
        ngx.var.tokens_used = 0
        return
    end
    usage:feed(ngx.arg[1], is_last)
    local total = usage:total()
    if is_last and not total then
        ngx.log(ngx.ERR, "the response states no usage, so an estimate is charged")
    end
    ngx.var.tokens_used = math.ceil(is_last and total or math.max(usage.estimate, total or 0))
end

function _M.explain_refusal()
    local refusal = '{"error":{"type":"rate_limited","limit":"%s","retry_after":%s}}'
    ngx.say(refusal:format(ngx.var.ratelimitly_zone, tonumber(ngx.var.ratelimitly_retry_after) or "null"))
end

function _M.show_quota()
    choose_rates()
    local quotas, err = ratelimitly.peek("chat")
    if not quotas then
        ngx.log(ngx.ERR, "cannot read the quota: ", err)
        return ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE)
    end
    local members = {}
    for i, quota in ipairs(quotas) do
        local member = '"%s":{"limit":%d,"remaining":%d,"window":%d}'
        members[i] = member:format(quota.zone, quota.limit, quota.remaining, quota.window)
    end
    ngx.say("{", table.concat(members, ","), "}")
end

-- A bucket's rate is part of its identity, so the new plan starts with full buckets.
function _M.change_plan()
    local account, plan = ngx.var.arg_account, ngx.var.arg_plan
    if ngx.req.get_method() ~= "POST" or not (account and PLANS[plan]) then
        return ngx.exit(ngx.HTTP_BAD_REQUEST)
    end
    assert(ngx.shared.plans:safe_set(account, plan))
    return ngx.exit(ngx.HTTP_NO_CONTENT)
end

return _M
