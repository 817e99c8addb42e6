-- The gateway plugins' clients: one for each distinct set of settings, however many routes have it.

local library = require("resty.ratelimitly.client")

---By the spelling of their settings. A client goes with the last route that uses it.
---@type table<string, ratelimitly.Client>
local clients = setmetatable({}, { __mode = "v" })

local _M = {}

---@param value any
---@return string spelling the same for equal values, and only for those
local function spell(value)
    if type(value) ~= "table" then
        return ("%q"):format(tostring(value))
    end
    local members = {}
    for name, member in pairs(value) do
        table.insert(members, name .. "=" .. spell(member))
    end
    table.sort(members)
    return "{" .. table.concat(members, ",") .. "}"
end

---Finds or makes the client, and starts it, so that it knows its servers before the first request.
---@param settings table
---@return ratelimitly.Client?, string?
function _M.get(settings)
    local spelling = spell(settings)
    local known = clients[spelling]
    if known then
        return known
    end
    local client, err = library.new(settings)
    if not client then
        return nil, err
    end
    clients[spelling] = client
    client:count_in_metrics()
    -- A privileged agent has no ID and serves no requests.
    if ngx.worker.id() then
        client:start()
    end
    return client
end

return _M
