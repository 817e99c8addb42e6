-- The counters, on Kong's Status API.

local Limiter = require("resty.ratelimitly.gateway.limiter")

return {
    ["/ratelimitly/metrics"] = {
        GET = function()
            local status, body, content_type = Limiter.metrics()
            return kong.response.exit(status, body, { ["Content-Type"] = content_type })
        end,
    },
}
