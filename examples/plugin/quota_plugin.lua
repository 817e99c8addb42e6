-- Limits that are looked up for each request, as a gateway's plugin would from its database.

local ratelimitly = require("resty.ratelimitly.client")

-- Stands in for the database.
local CONSUMERS = {
    ["example-key-free"] = { id = 1, rate = "3r/m" },
    ["example-key-pro"] = { id = 2, rate = "600r/m" },
}

---@type ratelimitly.Client
local client

local plugin = {}

---@param settings table
function plugin.init(settings)
    client = assert(ratelimitly.new(settings))
end

-- Like a gateway's plugin, it returns when the request goes on. In plain nginx, that would open a
-- location with `satisfy any`.
function plugin.access()
    local consumer = CONSUMERS[ngx.var.http_x_api_key]
    if not consumer then
        return ngx.exit(ngx.HTTP_UNAUTHORIZED)
    end

    -- With `fail` set, an outage is a decision too. Only a bad value is an error.
    local decision = assert(client:check({
        resources = { { name = "plan", bucket = "consumer:" .. consumer.id, rate = consumer.rate, cache = "1s" } },
        guards = { { name = "backend", service = "backend", threshold = "500ms" } },
    }))
    for name, value in pairs(decision:headers("ietf")) do
        ngx.header[name] = value
    end
    if not decision.allowed then
        return ngx.exit(decision.outcome == "limited" and ngx.HTTP_TOO_MANY_REQUESTS or ngx.HTTP_SERVICE_UNAVAILABLE)
    end
end

function plugin.log()
    local seconds = tonumber(ngx.var.upstream_header_time)
    if seconds then
        client:report({ service = "backend" }, seconds * 1000)
    end
end

return plugin
