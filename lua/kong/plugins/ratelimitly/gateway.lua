-- What Kong knows of a request that has ended.

local timing = require("resty.ratelimitly.timing")

local kong = kong
local ngx = ngx

-- A subrequest that got no response has one of these.
local UNANSWERED = { [499] = true, [502] = true }

---@type ratelimitly.gateway.Gateway
return {
    upstream_header = function(name)
        return kong.service.response.get_header(name)
    end,

    -- A route that buffers has its upstream in a subrequest, where nginx's variables do not show it.
    variable = function(name)
        local header = name:match("^upstream_http_(.+)")
        return ngx.var[name] or header and kong.service.response.get_header(header)
    end,

    -- Its `ai-proxy` does not read the usage in OpenAI's streams, and reports a guess at the prompt as their
    -- total. It reads that of other streams only with `log_statistics`.
    ai_call = function()
        return nil, false
    end,

    ai_request = function()
        return ngx.req.get_body_data() or ""
    end,

    -- Nor do they show its times. Until the balancer has run, the wait is for the client's body.
    times = function(ctx)
        local request, client_left, waited, is_cut_short, backend = timing.measure(0)
        if not waited and ctx.KONG_BALANCER_START and ctx.KONG_WAITING_TIME then
            waited = ctx.KONG_WAITING_TIME / 1000
            is_cut_short, backend = not ctx.buffered_status or UNANSWERED[ctx.buffered_status], waited
        end
        return request, client_left, waited, is_cut_short, backend
    end,
}
