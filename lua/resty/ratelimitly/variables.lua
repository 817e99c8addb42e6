-- Reads the nginx variables that the core's templates need.

local var = ngx.var

-- These need no declaration, and so cannot be found misspelt. `$args` must not be written to.
local PREFIXES = {
    "http_",
    "sent_http_",
    "sent_trailer_",
    "upstream_http_",
    "upstream_trailer_",
    "upstream_cookie_",
    "cookie_",
    "arg_",
    "args$",
    "proxy_protocol_tlv_",
}

---@type table<string|integer, true>
local seen_missing = {}
local seen_socket = false

local _M = {}

---@param name string|integer
local function note_missing(name)
    seen_missing[name] = true
    if type(name) == "number" then
        return
    end
    for _, prefix in ipairs(PREFIXES) do
        if name:find("^" .. prefix) then
            return
        end
    end
    -- Only a write tells a variable with no value from one that does not exist.
    local _, err = pcall(function()
        var[name] = nil
    end)
    if err and err:find("not found") then
        ngx.log(ngx.ERR, "ratelimitly: the variable $", name, " has no value; is it misspelt? (logged once)")
    end
end

---@param name string|integer of a variable whose value is `unix:`
local function note_socket(name)
    if name == "remote_addr" or name == "binary_remote_addr" then
        seen_socket = true
        ngx.log(
            ngx.ERR,
            "ratelimitly: clients on a unix socket have no address, so they all share one bucket; ",
            "add `set_real_ip_from unix:;` and a real_ip_header that the proxy sets (logged once)"
        )
    end
end

---Leaves the values where the core looks for them. They are valid until the caller yields.
---@param config ratelimitly.Config
---@param slots integer[] the variables to read
function _M.read(config, slots)
    local names, values = config.variables, config.values
    for i = 1, #slots do
        local slot = slots[i]
        local value = var[names[slot]]
        if not value and not seen_missing[names[slot]] then
            note_missing(names[slot])
        elseif value == "unix:" and not seen_socket then
            note_socket(names[slot])
        end
        values[slot] = value or ""
    end
end

return _M
