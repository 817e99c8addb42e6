-- The counters and the busiest buckets, on Kong's Status API.

local pages = require("resty.ratelimitly.gateway.pages")

local routes = {}
for name, page in pairs(pages) do
    routes["/ratelimitly/" .. name] = {
        GET = function()
            local status, body, content_type = page()
            return kong.response.exit(status, body, { ["Content-Type"] = content_type })
        end,
    }
end
return routes
