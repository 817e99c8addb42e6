-- The fields that both gateway plugins add to those of the gateway's own limiter. The core has the
-- rules for their values, so each gateway's schema states only their types.

local native = require("resty.ratelimitly.native")

local null = ngx.null

local _M = {}

---The client library's name for each connection setting. Both gateways have a `policy` of their own.
_M.CONNECTION = {
    auth_key = "auth_key",
    auth_key_file = "auth_key_file",
    auth_key_env = "auth_key_env",
    server = "server",
    dns_srv = "dns_srv",
    dns_resolver = "dns_resolver",
    protocol = "protocol",
    delivery = "policy",
    bind = "bind",
    breaker = "breaker",
    debug = "debug",
}

---Kong gives an unset field as `ngx.null` or as nil.
---@param value any
---@return any
function _M.given(value)
    if value ~= null then
        return value
    end
end

---@param conf table
---@return boolean whether it says where the counts are
function _M.names_a_store(conf)
    local key = _M.given(conf.auth_key) or _M.given(conf.auth_key_file) or _M.given(conf.auth_key_env)
    return key ~= nil or conf.server == "embedded"
end

---@param conf table
---@return table settings for the client library
function _M.connection(conf)
    local settings = {}
    for field, setting in pairs(_M.CONNECTION) do
        settings[setting] = _M.given(conf[field])
    end
    if settings.policy then
        local policy = {}
        for name, value in pairs(settings.policy) do
            policy[name] = _M.given(value)
        end
        settings.policy = policy
    end
    return settings
end

---@param conf table
---@return table resource with only `cache`, `lease` and `credit` so far
function _M.mode(conf)
    return { cache = _M.given(conf.cache), lease = _M.given(conf.lease), credit = _M.given(conf.credit) }
end

---@param count integer
---@param seconds integer
---@return string
function _M.rate(count, seconds)
    return ("%dr/%ds"):format(count, seconds)
end

---Puts a plugin's names in place of the library's, in one of the core's messages.
---@param problem string
---@param limits { field: string }[]?
---@return string
function _M.explain(problem, limits)
    local index, rest = problem:match("^resources%[(%d+)%]%.rate(.*)")
    if index and limits then
        return limits[tonumber(index)].field .. rest
    end
    problem = problem:gsub("^resources%[%d+%]%.", "")
    problem = problem:gsub("^guards%[1%]%.threshold", "guard")
    return (problem:gsub("^policy", "delivery"))
end

---Finds what is wrong with a plugin's fields. It reads no key file, environment or secret store,
---because the node that validates, such as a control plane, need not have them.
---@param conf table
---@param limits { field: string, count: integer, seconds: integer }[] those that are known by now
---@param key_is_opaque boolean `auth_key` is a reference to the key, or is encrypted
---@return string? problem
function _M.validate(conf, limits, key_is_opaque)
    local settings = _M.connection(conf)
    local keys = (settings.auth_key and 1 or 0)
        + (settings.auth_key_file and 1 or 0)
        + (settings.auth_key_env and 1 or 0)
    if keys > 1 then
        return "give only one of auth_key, auth_key_file and auth_key_env"
    end
    settings.auth_key_file, settings.auth_key_env = nil, nil
    if key_is_opaque then
        settings.auth_key = nil
    end

    local request = { resources = {} }
    -- With no known limit, one second stands in, so that the mode is checked all the same.
    for i, limit in ipairs(limits[1] and limits or { { count = 1, seconds = 1 } }) do
        local resource = _M.mode(conf)
        resource.bucket = "-"
        resource.rate = _M.rate(limit.count, limit.seconds)
        request.resources[i] = resource
    end
    if _M.given(conf.guard) then
        request.guards = { { service = "-", threshold = conf.guard } }
    end
    local problem = native.validate(settings, request)
    return problem and _M.explain(problem, limits)
end

return _M
