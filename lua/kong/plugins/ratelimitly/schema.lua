-- The fields of Kong's `rate-limiting` that can be honoured, and ours. docs/kong.md describes each.

local fields = require("resty.ratelimitly.gateway.fields")
local is_reference = require("kong.pdk.vault").is_reference
local limits_of = require("kong.plugins.ratelimitly.limits")
local typedefs = require("kong.db.schema.typedefs")
local validate_fields = require("resty.ratelimitly.gateway.validate")

---@param description string
---@return table
local function limit(description)
    return { description = description, type = "integer", between = { 1, 4294967295 } }
end

---A field of `rate-limiting` that has no meaning here. It may be null, as in a dump of that plugin.
---@param type string
---@param advice string
---@param harmless any a value that asks for what this plugin does anyway
---@return table
local function refused(type, advice, harmless)
    local message = "cannot be honoured: " .. advice
    return {
        description = message,
        type = type,
        custom_validator = function(value)
            if value == harmless then
                return true
            end
            return nil, message
        end,
    }
end

---@param config table
---@return true?, string?
local function validate(config)
    if not fields.names_a_store(config) then
        return nil, 'needs auth_key, auth_key_file or auth_key_env; or server = "embedded", to count on this node alone'
    end
    if fields.given(config.year) and config.calendar ~= true then
        return nil, "year needs calendar: true; without it, the longest window is month"
    end
    local limits = limits_of(config)
    for i = 2, #limits do
        if limits[i].count < limits[i - 1].count then
            local message = "the limit for %s cannot be lower than the limit for %s"
            return nil, message:format(limits[i].name, limits[i - 1].name)
        end
    end
    local problem = validate_fields(config, limits, is_reference(config.auth_key))
    if problem then
        return nil, problem
    end
    return true
end

local CONFIG = {
    { second = limit("The requests that can be made in a second.") },
    { minute = limit("The requests that can be made in a minute.") },
    { hour = limit("The requests that can be made in an hour.") },
    { day = limit("The requests that can be made in a day.") },
    { month = limit("The requests that can be made in a month, which without calendar is 30 days.") },
    { year = limit("The requests that can be made in a year. It needs calendar.") },
    {
        limit_by = {
            description = "Whose requests are counted together.",
            type = "string",
            default = "consumer",
            one_of = { "consumer", "credential", "ip", "service", "header", "path" },
        },
    },
    { header_name = typedefs.header_name },
    { path = typedefs.path },
    { fault_tolerant = { type = "boolean", required = true, default = true } },
    { hide_client_headers = { type = "boolean", required = true, default = false } },
    { error_code = { type = "integer", required = true, default = 429, between = { 100, 599 } } },
    { error_message = { type = "string", default = "API rate limit exceeded" } },

    { auth_key = { type = "string", referenceable = true, encrypted = true } },
    { auth_key_file = { type = "string" } },
    { auth_key_env = { type = "string" } },
    { server = { type = "string" } },
    { dns_srv = { type = "string" } },
    { dns_resolver = { type = "array", elements = { type = "string" } } },
    { protocol = { type = "integer" } },
    {
        delivery = {
            type = "record",
            required = false,
            fields = {
                { kind = { type = "string" } },
                { unit = { type = "string" } },
                { replays = { type = "integer" } },
                { replay_gap = { type = "string" } },
                { final_wait_units = { type = "integer" } },
                { completion_delivery = { type = "boolean" } },
            },
        },
    },
    { bind = { type = "string" } },
    { breaker = { type = "boolean" } },
    { debug = { type = "boolean" } },

    { fail = { type = "string", one_of = { "open", "close", "local" } } },
    { cache = { type = "string" } },
    { lease = { type = "string" } },
    { credit = { type = "integer" } },
    { dry_run = { type = "boolean", required = true, default = false } },
    { show = { type = "boolean" } },
    { calendar = { type = "boolean" } },
    { burst = { type = "integer" } },
    { ban = { type = "string" } },

    { cost = { type = "integer", between = { 1, 4294967295 } } },
    { cost_from = { type = "string", one_of = { "ai" } } },
    { cost_header = typedefs.header_name },
    { hide_cost_header = { type = "boolean" } },
    { cost_variable = { type = "string" } },
    { refund = { type = "boolean" } },

    { guard = { type = "string" } },
    { shed = { type = "string", one_of = { "gradual", "all" } } },
    { fair = { type = "boolean" } },

    -- Kong itself refuses `redis`, as an unknown field.
    { policy = refused("string", "every node shares the count, so remove it and redis") },
    { sync_rate = refused("number", "remove it; lease and credit spare the round trip", -1) },
}

return {
    name = "ratelimitly",
    fields = {
        { protocols = typedefs.protocols_http },
        { config = { type = "record", fields = CONFIG, custom_validator = validate } },
    },
    entity_checks = {
        {
            at_least_one_of = {
                "config.second",
                "config.minute",
                "config.hour",
                "config.day",
                "config.month",
                "config.year",
            },
        },
        {
            conditional = {
                if_field = "config.limit_by",
                if_match = { eq = "header" },
                then_field = "config.header_name",
                then_match = { required = true },
            },
        },
        {
            conditional = {
                if_field = "config.limit_by",
                if_match = { eq = "path" },
                then_field = "config.path",
                then_match = { required = true },
            },
        },
    },
}
