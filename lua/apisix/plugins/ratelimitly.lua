-- APISIX's `limit-count`, with one count for the whole fleet.

local Completion = require("resty.ratelimitly.gateway.completion")
local Limiter = require("resty.ratelimitly.gateway.limiter")
local core = require("apisix.core")
local fields = require("resty.ratelimitly.gateway.fields")
local gateway = require("apisix.plugins.ratelimitly.gateway")
local limits_of = require("apisix.plugins.ratelimitly.rules")
local memory = require("resty.ratelimitly.memory")
local native = require("resty.ratelimitly.native")
local pages = require("resty.ratelimitly.gateway.pages")
local plugin = require("apisix.plugin")
local schema = require("apisix.plugins.ratelimitly.schema")
local secret = require("apisix.secret")

local ngx = ngx

local NAME = "ratelimitly"
local NONE = {}

-- APISIX declares this dict in every mode, and has stopped using it.
memory.borrow(native, ngx.shared["worker-events"])

local _M = {
    version = 0.1,
    -- Above `limit-count`, so that a dry run beside it sees the requests that it refuses. APISIX's own
    -- plugins have every number between.
    priority = 1007,
    name = NAME,
    schema = schema.route,
    metadata_schema = schema.metadata,
}

local WEAK_KEYS = { __mode = "k" }

---By the table that has the connection, and then by configuration. APISIX makes new ones for every change.
---@type table<table, table<table, ratelimitly.gateway.Limiter>>
local limiters = setmetatable({}, WEAK_KEYS)

---The configurations that have been validated and not started yet.
---@type table[]
local unstarted = {}

---@return table
local function metadata()
    local item = plugin.plugin_metadata(NAME)
    return item and item.value or NONE
end

---May yield, to read a secret store.
---@param conf table
---@param shared table the plugin's metadata
---@return ratelimitly.gateway.Limiter
local function limiter_of(conf, shared)
    local connection = fields.names_a_store(conf) and conf or shared
    local key = connection.auth_key
    if schema.is_reference(key) then
        key = secret.fetch_secrets({ auth_key = key }, true).auth_key
    end
    limiters[connection] = limiters[connection] or setmetatable({}, WEAK_KEYS)
    local limiter = limiters[connection][conf]
    if not limiter or limiter.key ~= key then
        local resolved = setmetatable({ auth_key = key }, { __index = connection })
        limiter = Limiter.new(conf, resolved, conf.allow_degradation)
        limiters[connection][conf] = limiter
    end
    return limiter
end

---@param premature boolean
local function start(premature)
    while #unstarted > 0 and not premature do
        limiter_of(table.remove(unstarted), metadata())
    end
end

---APISIX tells a plugin of a new configuration only by validating it. So this also has a timer start
---the connection, which then knows its servers before the first request.
---@param conf table
---@param schema_type any
---@return boolean, string?
function _M.check_schema(conf, schema_type)
    local problem = schema.check(conf, schema_type == core.schema.TYPE_METADATA)
    if problem then
        return false, problem
    end
    if fields.names_a_store(conf) and ngx.get_phase() ~= "init" and (#unstarted > 0 or ngx.timer.at(0, start)) then
        table.insert(unstarted, conf)
    end
    return true
end

---@param holder table? what APISIX has marked with the key of its resource
---@return string? resource such as `routes/1`, without etcd's prefix
local function resource_of(holder)
    return holder and holder.resource_key and holder.resource_key:match("[^/]+/[^/]+$")
end

---The route, service, consumer or other resource that has this configuration, or else its group.
---It names counts on the servers, so its spelling must never change.
---@param conf table
---@param ctx table
---@return string
local function owner_of(conf, ctx)
    if conf.group then
        return "apisix|group=" .. conf.group
    end
    return "apisix|" .. (resource_of(conf._meta and conf._meta.parent) or ctx.conf_type .. "/" .. ctx.conf_id)
end

---@param ctx table
---@return string? service what the guard watches: the resource that declares the route's upstream
local function service_of(ctx)
    local route = ctx.matched_route and ctx.matched_route.value
    if not route then
        return nil
    elseif route.upstream_id then
        return "apisix|upstreams/" .. route.upstream_id
    end
    return "apisix|" .. (resource_of(route.upstream) or ("routes/" .. route.id))
end

---@param name string
---@param prefix string?
---@return string
local function prefixed(name, prefix)
    return prefix and name:gsub("RateLimit%-", prefix .. "-RateLimit-", 1) or name
end

---Like `limit-count`, it tells of no rule after the first that refused.
---@param limits ratelimitly.apisix.Limit[]
---@param decision ratelimitly.Decision
---@param names table the plugin's metadata
local function set_headers(limits, decision, names)
    for i, quota in ipairs(decision.quotas) do
        local prefix = limits[i].header_prefix
        if quota.remaining then
            core.response.set_header(
                prefixed(names.limit_header or "X-RateLimit-Limit", prefix),
                quota.limit,
                prefixed(names.remaining_header or "X-RateLimit-Remaining", prefix),
                quota.remaining,
                prefixed(names.reset_header or "X-RateLimit-Reset", prefix),
                quota.denied and decision.retry_after or quota.reset
            )
        end
        if quota.denied then
            return
        end
    end
end

---@param conf table
---@param ctx table
---@return integer? status
---@return table? body
function _M.access(conf, ctx)
    local shared = metadata()
    local limiter, route = limiter_of(conf, shared), tostring(ctx.route_id or "-")
    local limits, problem = limits_of(conf, ctx)
    if problem and limiter:give_up(route, "invalid", problem).refusal then
        return 500
    elseif #limits == 0 then
        return
    end

    local keys = { owner = owner_of(conf, ctx) }
    for i, limit in ipairs(limits) do
        keys[i] = limit.key
    end
    local result = limiter:decide(route, limits, keys, conf.guard and service_of(ctx))

    if result.decision and conf.show_limit_quota_header then
        set_headers(limits, result.decision, shared)
    end
    if result.refusal == "limit" then
        return conf.rejected_code, conf.rejected_msg and { error_msg = conf.rejected_msg }
    elseif result.refusal == "outage" then
        return 500, { error_msg = "failed to limit count" }
    elseif result.completion then
        -- A global rule and a route may each have the plugin.
        ctx.ratelimitly_completions = ctx.ratelimitly_completions or {}
        table.insert(ctx.ratelimitly_completions, { completion = result.completion, conf_type = ctx.conf_type })
    end
end

---@param conf table
function _M.header_filter(conf)
    if conf.hide_cost_header then
        Completion.hide_header(conf.cost_header)
    end
end

---@param _ table
---@param ctx table
function _M.body_filter(_, ctx)
    for _, admitted in ipairs(ctx.ratelimitly_completions or NONE) do
        if admitted.completion.usage and admitted.conf_type == ctx.conf_type then
            admitted.completion.usage:read(ngx.arg[1])
        end
    end
end

---@param _ table
---@param ctx table
function _M.log(_, ctx)
    while ctx.ratelimitly_completions and #ctx.ratelimitly_completions > 0 do
        table.remove(ctx.ratelimitly_completions).completion:finish(gateway, ctx)
    end
end

---@param prefix string
---@return table[] routes as either of APISIX's APIs takes them
local function routes_of_pages(prefix)
    local routes = {}
    for name, page in pairs(pages) do
        local function handler()
            local status, body, content_type = page()
            core.response.set_header("Content-Type", content_type)
            return status, body
        end
        table.insert(
            routes,
            { methods = { "GET" }, uri = prefix .. name, uris = { prefix .. name }, handler = handler }
        )
    end
    return routes
end

---@return table[]
function _M.control_api()
    return routes_of_pages("/v1/plugin/ratelimitly/")
end

---For the `public-api` plugin to expose.
---@return table[]
function _M.api()
    return routes_of_pages("/apisix/ratelimitly/")
end

return _M
