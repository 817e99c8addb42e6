-- The gateway's handlers. Each account's plan is in a shared dict, so it changes without a reload.

local ratelimitly = require("resty.ratelimitly")

local PLANS = {
    free = { requests = "10r/m", tokens = "200000r/m", monthly = "5000000r/720h" },
    pro = { requests = "100r/m", tokens = "2000000r/m", monthly = "500000000r/720h" },
}
-- The usage is looked for in this many bytes at the end of the response.
local TAIL = 1024
local BYTES_PER_TOKEN = 4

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
    ratelimitly.enforce("chat")
    ngx.req.read_body()
    ngx.var.tokens_used = math.ceil(ngx.var.request_length / BYTES_PER_TOKEN)
end

function _M.meter()
    if ngx.status ~= ngx.HTTP_OK then
        ngx.var.tokens_used = 0
        return
    end
    local chunk, is_last = ngx.arg[1], ngx.arg[2]
    local _, events = chunk:gsub("data:", "")
    ngx.var.tokens_used = ngx.var.tokens_used + events
    ngx.ctx.tail = ((ngx.ctx.tail or "") .. chunk):sub(-TAIL)
    -- An earlier event may echo the client's own words, so only the last figure of all counts.
    if is_last then
        ngx.var.tokens_used = ngx.ctx.tail:match('.*"total_tokens": *(%d+)') or ngx.var.tokens_used
    end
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
