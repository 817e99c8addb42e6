-- The gateway's handlers. Each account's plan is in a shared dict, so it changes without a reload.

local Usage = require("usage")
local json = require("cjson.safe")
local ratelimitly = require("resty.ratelimitly")

local PLANS = {
    free = { requests = "10r/m", tokens = "200000r/m", monthly = 5000000 },
    pro = { requests = "100r/m", tokens = "2000000r/m", monthly = 500000000 },
}

-- The most that the model writes in one answer.
local MOST_OUTPUT = 16384

local _M = {}

local function choose_rates()
    local plan = PLANS[ngx.shared.plans:get(ngx.var.account) or "free"]
    ngx.var.requests_rate = plan.requests
    ngx.var.tokens_rate = plan.tokens
    ngx.var.monthly_tokens = plan.monthly
end

-- A field of the request that counts something, or nil.
local function count_of(request, name)
    local count = type(request) == "table" and request[name]
    return type(count) == "number" and count >= 1 and math.ceil(math.min(count, MOST_OUTPUT)) or nil
end

-- A token of the prompt takes at least a byte.
function _M.admit()
    ngx.req.read_body()
    local body = ngx.req.get_body_data() or ""
    local request = json.decode(body)
    local output = math.max(count_of(request, "max_tokens") or 0, count_of(request, "max_completion_tokens") or 0)
    ngx.var.most_tokens = #body + (output > 0 and output or MOST_OUTPUT) * (count_of(request, "n") or 1)
    choose_rates()
    ngx.ctx.usage = Usage.new()
    ratelimitly.access("chat")
end

-- Until the response has ended, $tokens_used is empty. So a client that leaves early gets nothing back.
function _M.meter()
    local usage, is_last = ngx.ctx.usage, ngx.arg[2]
    if not usage or ngx.status >= ngx.HTTP_SPECIAL_RESPONSE then
        ngx.var.tokens_used = 0
        return
    end
    usage:feed(ngx.arg[1], is_last)
    if is_last and usage:total() then
        ngx.var.tokens_used = math.ceil(usage:total())
    elseif is_last then
        ngx.log(ngx.ERR, "the response states no usage, so all that was reserved is charged")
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

-- The month keeps what was used. A rate is part of its bucket's identity, so the other two start full.
function _M.change_plan()
    local account, plan = ngx.var.arg_account, ngx.var.arg_plan
    if ngx.req.get_method() ~= "POST" or not (account and PLANS[plan]) then
        return ngx.exit(ngx.HTTP_BAD_REQUEST)
    end
    assert(ngx.shared.plans:safe_set(account, plan))
    return ngx.exit(ngx.HTTP_NO_CONTENT)
end

return _M
