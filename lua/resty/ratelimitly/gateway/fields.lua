-- The fields that both gateway plugins add to those of the gateway's own limiter, as the client library
-- spells them.

local null = ngx.null

-- Without it, a guard would make the requests wait that `lease` and `credit` spare.
local GUARD_CACHE = "100ms"
local MONTH = 30 * 86400

---@class ratelimitly.gateway.Limit
---@field name string for the counters and the log
---@field count integer
---@field seconds integer
---@field burst integer?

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

---What `calendar` makes of each window. A second stays a rate, since clocks may differ by more than that.
---@type table<integer, string|false>
_M.PERIODS = {
    [1] = false,
    [60] = "minute",
    [3600] = "hour",
    [86400] = "day",
    [7 * 86400] = "week",
    [MONTH] = "month",
    [365 * 86400] = "year",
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
---@return table copy without the fields that are unset
function _M.all_given(conf)
    local copy = {}
    for name, value in pairs(conf) do
        copy[name] = _M.given(value)
    end
    return copy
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
    settings.policy = settings.policy and _M.all_given(settings.policy)
    -- A field of Kong's has one type, so several servers are words of one text.
    if type(settings.server) == "string" and settings.server:find("[%s,]") then
        local servers = {}
        for server in settings.server:gmatch("[^%s,]+") do
            table.insert(servers, server)
        end
        settings.server = servers
    end
    return settings
end

---@param conf table with no null
---@param limit ratelimitly.gateway.Limit
---@return table
local function resource_of(conf, limit)
    local resource = {
        name = limit.name,
        bucket = "-",
        tokens = conf.cost,
        burst = limit.burst,
        -- A dry run bans nobody.
        ban = not conf.dry_run and conf.ban or nil,
        refund = conf.refund,
        cache = conf.cache,
        lease = conf.lease,
        credit = conf.credit,
        show = conf.show,
        period = conf.calendar and _M.PERIODS[limit.seconds] or nil,
    }
    if not resource.period then
        resource.rate = ("%dr/%ds"):format(limit.count, limit.seconds)
    else
        -- A year is too long for a rate. Its share of a month must still hold one request.
        local seconds = math.min(limit.seconds, MONTH)
        local count = math.ceil(limit.count * (seconds / limit.seconds))
        count = math.max(count, math.min(conf.cost or 1, limit.count), 1)
        resource.quota, resource.local_rate = limit.count, ("%dr/%ds"):format(count, seconds)
    end
    return resource
end

---What all requests with these limits ask. Each has buckets and a tenant of its own in place of "-".
---@param conf table with no null
---@param limits ratelimitly.gateway.Limit[]
---@param service string? what the guard watches
---@return table request for the client library
function _M.request(conf, limits, service)
    local request = { resources = {}, guards = {} }
    for i, limit in ipairs(limits) do
        request.resources[i] = resource_of(conf, limit)
    end
    request.guards[1] = service
        and {
            name = "guard",
            service = service,
            threshold = conf.guard,
            cache = (conf.lease or conf.credit) and GUARD_CACHE,
            shed = conf.shed,
            fair = conf.fair and "-" or nil,
        }
    return request
end

---Puts a plugin's names in place of the library's, in one of the core's messages.
---@param problem string
---@param limits ratelimitly.gateway.Limit[]?
---@return string
function _M.explain(problem, limits)
    local index, rest = problem:match("^resources%[(%d+)%]%.rate(.*)")
    if index and limits then
        return limits[tonumber(index)].name .. rest
    end
    problem =
        problem:gsub("^resources%[%d+%][.:] ?", ""):gsub("^quota", "calendar"):gsub("beside quota", "beside calendar")
    problem = problem:gsub("^guards%[1%]%.threshold", "guard"):gsub("^guards%[1%]%.", "")
    return (problem:gsub("^policy", "delivery"))
end

return _M
