-- Runs inside plain nginx: as much of Kong and of APISIX as their plugins call. It applies a schema's
-- defaults and the plugin's own checks, and leaves the types to `make gateways`.

local function api_key()
    return ngx.var.http_apikey
end

local function consumer()
    return api_key() and api_key():match("%a+")
end

local function respond(status, body)
    ngx.status = status
    ngx.print(body or "")
    return ngx.exit(status)
end

local function constant(value)
    return function()
        return value
    end
end

local function as_kong()
    local function entity(get_id)
        return function()
            return get_id() and { id = get_id(), name = get_id() }
        end
    end
    rawset(_G, "kong", {
        client = {
            get_consumer = entity(consumer),
            get_credential = entity(api_key),
            get_forwarded_ip = function()
                return ngx.var.remote_addr
            end,
        },
        router = {
            get_route = entity(function()
                return ngx.ctx.route
            end),
            get_service = entity(function()
                return ngx.ctx.service
            end),
        },
        request = {
            get_header = function(name)
                return ngx.req.get_headers()[name]
            end,
            get_path = function()
                return ngx.var.uri
            end,
        },
        response = { error = respond, exit = respond },
        service = {
            response = {
                get_header = function(name)
                    return ngx.var["upstream_http_" .. name:gsub("%-", "_")]
                end,
            },
        },
        ctx = setmetatable({}, {
            __index = function()
                return ngx.ctx
            end,
        }),
    })
    local function is_reference(value)
        return type(value) == "string" and value:find("^{vault://") ~= nil
    end
    package.loaded["kong.pdk.vault"] = { is_reference = is_reference }
    package.loaded["kong.tools.gzip"] = {}
    package.loaded["kong.db.schema.typedefs"] = setmetatable({}, { __index = constant({}) })
    local handler = require("kong.plugins.ratelimitly.handler")
    local record = require("kong.plugins.ratelimitly.schema").fields[2].config

    local gateway = {}

    function gateway.page(name)
        return require("kong.plugins.ratelimitly.status_api")["/ratelimitly/" .. name].GET()
    end

    function gateway.problem(conf)
        for _, field in ipairs(record.fields) do
            local name, definition = next(field)
            if conf[name] == nil then
                conf[name] = definition.default == nil and ngx.null or definition.default
            elseif definition.custom_validator and not definition.custom_validator(conf[name]) then
                return name .. " " .. select(2, definition.custom_validator(conf[name]))
            end
        end
        return (select(2, record.custom_validator(conf)))
    end

    function gateway.install(conf, route)
        assert(not gateway.problem(conf), gateway.problem(conf))
        conf.route_id = route
        if is_reference(conf.auth_key) then
            conf.auth_key = os.getenv("RATELIMITLY_KEY") or ""
        end
        handler:configure({ conf })
    end

    function gateway.run(phase, conf)
        handler[phase](handler, conf)
    end

    return gateway
end

local function as_apisix(state)
    local function resolve_var(template, var)
        local resolved = 0
        local function value(name, default)
            local text = var[name] or default
            resolved = resolved + (text and 1 or 0)
            return text or ""
        end
        return template:gsub("%${([%w_]+) %?%? (%w+)}", value):gsub("%$([%w_]+)", value), nil, resolved
    end
    local function apply_defaults(schema, conf)
        for name, property in pairs(schema.properties) do
            if conf[name] == nil then
                conf[name] = property.default
            end
        end
        return true
    end
    local function set_header(name, value, ...)
        ngx.header[name] = value
        return ... and set_header(...)
    end
    package.loaded["apisix.core"] = {
        utils = { resolve_var = resolve_var },
        schema = { check = apply_defaults, TYPE_METADATA = "metadata" },
        response = { set_header = set_header },
        json = require("cjson"),
    }
    package.loaded["apisix.plugin"] = {
        plugin_metadata = function()
            return state.metadata and { value = state.metadata }
        end,
    }
    package.loaded["apisix.secret"] = {
        fetch_secrets = function(references)
            return { auth_key = os.getenv("RATELIMITLY_KEY") or references.auth_key }
        end,
    }
    local plugin = require("apisix.plugins.ratelimitly")

    local gateway = {}

    function gateway.page(name)
        for _, route in ipairs(plugin.control_api()) do
            if route.uris[1] == "/v1/plugin/ratelimitly/" .. name then
                return respond(route.handler())
            end
        end
    end

    function gateway.problem(conf, kind)
        return (select(2, plugin.check_schema(conf, kind)))
    end

    function gateway.install(conf, route)
        assert(plugin.check_schema(conf))
        assert(not state.metadata or plugin.check_schema(state.metadata, "metadata"))
        conf._meta = { parent = { resource_key = route and "/routes/" .. route or "/global_rules/all" } }
    end

    function gateway.run(phase, conf)
        local ctx = ngx.ctx
        local upstream = { resource_key = "/apisix/services/" .. ctx.service }
        ctx.route_id, ctx.matched_route = ctx.route, { value = { id = ctx.route, upstream = upstream } }
        ctx.conf_type = conf == state.global.ratelimitly and "global_rule" or "route"
        ctx.var = setmetatable({ consumer_name = consumer() }, { __index = ngx.var })
        if phase == "log" and ngx.req.get_body_data() then
            ctx.var.llm_request_body = require("cjson").decode(ngx.req.get_body_data())
        end
        local status, body = plugin[phase](conf, ctx)
        return status and respond(status, body and body.error_msg)
    end

    return gateway
end

return function(kind, dir)
    local state = {}
    local gateway = (kind == "kong" and as_kong or as_apisix)(state)
    local host = { page = gateway.page }

    function host.load()
        local document = dofile(dir .. "/routes.lua")
        state.routes, state.global, state.metadata = document.routes, document.global or {}, document.metadata
        for name, route in pairs(state.routes) do
            if route.ratelimitly then
                gateway.install(route.ratelimitly, name)
            end
        end
        if state.global.ratelimitly then
            gateway.install(state.global.ratelimitly)
        end
    end

    function host.problem()
        return gateway.problem(dofile(dir .. "/probe.lua"), ngx.var.arg_kind)
    end

    for _, phase in ipairs({ "access", "header_filter", "body_filter", "log" }) do
        host[phase] = function()
            local name = ngx.var.uri:match("%w+")
            local route = state.routes[name]
            ngx.ctx.route, ngx.ctx.service = name, route.service or name
            -- Kong runs only the most specific instance of a plugin.
            if state.global.ratelimitly and not (kind == "kong" and route.ratelimitly) then
                gateway.run(phase, state.global.ratelimitly)
            end
            if route.ratelimitly then
                gateway.run(phase, route.ratelimitly)
            end
        end
    end

    return host
end
