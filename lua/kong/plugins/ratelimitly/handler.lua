-- Kong's `rate-limiting`, with one count for the whole fleet.

local Completion = require("resty.ratelimitly.gateway.completion")
local Limiter = require("resty.ratelimitly.gateway.limiter")
local fields = require("resty.ratelimitly.gateway.fields")
local gateway = require("kong.plugins.ratelimitly.gateway")
local inflate_gzip = require("kong.tools.gzip").inflate_gzip
local library = require("resty.ratelimitly.client")
local limits_of = require("kong.plugins.ratelimitly.limits")

local kong = kong
local ngx = ngx
local given = fields.given

-- One above `rate-limiting`, so that a dry run beside it sees the requests that it refuses.
local Handler = { PRIORITY = 911, VERSION = library._VERSION }

---@class ratelimitly.kong.Instance
---@field limiter ratelimitly.gateway.Limiter
---@field owner string names its counts on the servers, so its spelling must never change
---@field limits ratelimitly.kong.Limit[]

---By configuration. Kong makes a new one for every change, except that of a vault's secret.
---@type table<table, ratelimitly.kong.Instance>
local instances = setmetatable({}, { __mode = "k" })

---@param conf table
---@return ratelimitly.kong.Instance
local function instance_of(conf)
    local instance = instances[conf]
    if instance and instance.limiter.key == given(conf.auth_key) then
        return instance
    end
    local route, service, consumer = given(conf.route_id), given(conf.service_id), given(conf.consumer_id)
    instance = {
        limiter = Limiter.new(conf, conf, conf.fault_tolerant),
        owner = ("kong|%s|%s|%s|"):format(route or "", service or "", consumer or ""),
        limits = limits_of(conf),
    }
    instances[conf] = instance
    return instance
end

---What `limit_by` names, if the request has it.
---@param conf table
---@return string?
local function identifier(conf)
    local entity
    if conf.limit_by == "consumer" then
        entity = kong.client.get_consumer() or kong.client.get_credential()
    elseif conf.limit_by == "credential" then
        entity = kong.client.get_credential()
    elseif conf.limit_by == "service" then
        entity = kong.router.get_service()
    elseif conf.limit_by == "header" then
        return kong.request.get_header(conf.header_name)
    elseif conf.limit_by == "path" and kong.request.get_path() == conf.path then
        return conf.path
    end
    return entity and entity.id
end

---The kind is part of the key, or a header could name another client's address and spend its tokens.
---@param conf table
---@return string
local function key_of(conf)
    local id = identifier(conf)
    return id and conf.limit_by .. "=" .. id or "ip=" .. kong.client.get_forwarded_ip()
end

---@param limits ratelimitly.kong.Limit[]
---@param decision ratelimitly.Decision
local function set_headers(limits, decision)
    ---@type table<string, any>
    local header = ngx.header
    local tightest
    for i, quota in ipairs(decision.quotas) do
        if quota.remaining then
            header[limits[i].limit_header] = quota.limit
            header[limits[i].remaining_header] = quota.remaining
            if not tightest or quota.remaining <= tightest.remaining then
                tightest = quota
            end
        end
    end
    if tightest then
        header["RateLimit-Limit"] = tightest.limit
        header["RateLimit-Remaining"] = tightest.remaining
        header["RateLimit-Reset"] = decision.retry_after or math.max(tightest.reset, 1)
    end
    if decision.retry_after then
        header["Retry-After"] = decision.retry_after
    end
end

---Kong calls this at the start and after every change, so the servers are known before any request.
---@param configs table[]?
function Handler.configure(_, configs)
    for _, conf in ipairs(configs or {}) do
        instance_of(conf)
    end
end

---@param conf table
---@return any
function Handler.access(_, conf)
    local instance = instance_of(conf)
    local key, keys = key_of(conf), { owner = instance.owner }
    for i = 1, #instance.limits do
        keys[i] = key
    end
    local route = kong.router.get_route()
    local watched = given(conf.guard) and "kong|" .. (kong.router.get_service() or route).id
    local result = instance.limiter:decide(route.name or route.id, instance.limits, keys, watched)

    if result.decision and not conf.hide_client_headers then
        set_headers(instance.limits, result.decision)
    end
    if result.refusal == "limit" then
        return kong.response.error(conf.error_code, given(conf.error_message))
    elseif result.refusal == "outage" then
        return kong.response.error(500, "An unexpected error occurred")
    elseif result.completion then
        kong.ctx.plugin.completion = result.completion
    end
end

---@param conf table
function Handler.header_filter(_, conf)
    if conf.hide_cost_header == true then
        Completion.hide_header(conf.cost_header)
    end
end

---It runs before `ai-proxy`, and so reads the provider's own bytes.
---@param conf table
function Handler.body_filter(_, conf)
    local completion = given(conf.cost_from) and kong.ctx.plugin.completion
    if completion and completion.usage and ngx.arg[1] ~= "" then
        local is_packed = kong.service.response.get_header("Content-Encoding") == "gzip"
        completion.usage:read(is_packed and inflate_gzip(ngx.arg[1]) or ngx.arg[1])
    end
end

---@param conf table
function Handler.log(_, conf)
    local may_have_one = given(conf.guard)
        or given(conf.cost_from)
        or given(conf.cost_header)
        or given(conf.cost_variable)
    local completion = may_have_one and kong.ctx.plugin.completion
    if completion then
        completion:finish(gateway, ngx.ctx)
    end
end

return Handler
