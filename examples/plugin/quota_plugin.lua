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

function plugin.access()
    local consumer = CONSUMERS[ngx.var.http_x_api_key]
    if not consumer then
        ngx.exit(ngx.HTTP_UNAUTHORIZED)
    end

    local decision, err = client:check({
        resources = { { bucket = "consumer:" .. consumer.id, rate = consumer.rate } },
        guards = { { service = "backend", threshold = "500ms" } },
    })
    if err == "overload" then
        -- A client can cause this with a flood, so it must not pass.
        return ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE)
    elseif not decision then
        -- This plugin fails open.
        ngx.log(ngx.WARN, "no rate-limit decision: ", err)
    else
        ngx.header["X-Quota-Remaining"] = decision.resources[1].remaining
        if not decision.allowed then
            ngx.exit(ngx.HTTP_TOO_MANY_REQUESTS)
        end
    end
    -- Returning instead would open a `satisfy any` location.
    ngx.exit(ngx.DECLINED)
end

function plugin.log()
    local seconds = tonumber(ngx.var.upstream_header_time)
    if seconds then
        client:report({ service = "backend" }, seconds * 1000)
    end
end

return plugin
