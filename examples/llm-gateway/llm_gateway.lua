-- The gateway's handlers. Each account's plan is in a shared dict, so it changes without a reload.

local ratelimitly = require("resty.ratelimitly")

local PLANS = {
    free = { requests = "20r/m", tokens = "200000r/m", monthly = "5000000r/720h" },
    pro = { requests = "600r/m", tokens = "2000000r/m", monthly = "500000000r/720h" },
}
-- The usage may be split over two chunks of the response. This much is kept of the first.
local OVERLAP = 64
local BYTES_PER_TOKEN = 4

local _M = {}

local function choose_rates()
    local plan = PLANS[ngx.shared.plans:get(ngx.var.account) or "free"]
    ngx.var.requests_rate = plan.requests
    ngx.var.tokens_rate = plan.tokens
    ngx.var.monthly_rate = plan.monthly
end

function _M.admit()
    choose_rates()
    ratelimitly.access("chat")
end

-- Keeps $tokens_used up to date. The last event states the usage, but a client can leave before
-- it comes. Until then, the estimate is the prompt's size and a token for each event.
function _M.meter()
    if ngx.status ~= ngx.HTTP_OK then
        return
    end
    local ctx, chunk = ngx.ctx, ngx.arg[1]
    local text = (ctx.tail or "") .. chunk
    ctx.tail = text:sub(-OVERLAP)
    for total in text:gmatch('"total_tokens": *(%d+)%D') do
        ctx.total = total
    end
    ctx.events = (ctx.events or 0) + select(2, chunk:gsub("data:", ""))
    ngx.var.tokens_used = ctx.total or math.ceil(ngx.var.request_length / BYTES_PER_TOKEN) + ctx.events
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
