-- What APISIX knows of a request that has ended.

local core = require("apisix.core")
local timing = require("resty.ratelimitly.timing")

local ngx = ngx

---@type ratelimitly.gateway.Gateway
return {
    upstream_header = function(name)
        return ngx.var["upstream_http_" .. name:lower():gsub("%-", "_")]
    end,

    variable = function(name, ctx)
        return ctx.var[name]
    end,

    ai_call = function(ctx)
        local total = tonumber(ctx.ai_token_usage and ctx.ai_token_usage.total_tokens)
        return total and total > 0 and math.ceil(total) or nil, ctx.ai_stream_aborted ~= nil
    end,

    ai_request = function(ctx)
        local request = ctx.var.llm_request_body
        return type(request) == "table" and core.json.encode(request) or ""
    end,

    times = function()
        return timing.measure(0)
    end,
}
