-- What both plugins serve about all the workers of their node.

local memory = require("resty.ratelimitly.memory")
local metrics = require("resty.ratelimitly.metrics")
local native = require("resty.ratelimitly.native")

---@param body fun(): string
---@param content_type string
---@return fun(): integer, string, string page which gives its status, its body and that one's type
local function page(body, content_type)
    return function()
        if native.has_shared_memory() then
            return ngx.HTTP_OK, body(), content_type
        end
        return ngx.HTTP_SERVICE_UNAVAILABLE, "the counters need host memory: " .. memory.ADVICE .. "\n", "text/plain"
    end
end

return { metrics = page(metrics.text, metrics.CONTENT_TYPE), top = page(native.top, "application/json") }
