-- The fields of Kong's `rate-limiting` that can be honoured, and ours. docs/kong.md describes each.

local PERIODS = require("kong.plugins.ratelimitly.periods")
local fields = require("resty.ratelimitly.gateway.fields")
local is_reference = require("kong.pdk.vault").is_reference
local typedefs = require("kong.db.schema.typedefs")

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
    local limits = {}
    for _, period in ipairs(PERIODS) do
        local count, shorter = fields.given(config[period.field]), limits[#limits]
        if count and shorter and count < shorter.count then
            return nil, ("the limit for %s cannot be lower than the limit for %s"):format(period.field, shorter.field)
        elseif count then
            table.insert(limits, { field = period.field, count = count, seconds = period.seconds })
        end
    end
    local problem = fields.validate(config, limits, is_reference(config.auth_key))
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
    { month = limit("The requests that can be made in 30 days.") },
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
    { cost_header = typedefs.header_name },
    { guard = { type = "string" } },

    -- Kong itself refuses `redis`, as an unknown field.
    { year = refused("number", "the longest window is month") },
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
        { at_least_one_of = { "config.second", "config.minute", "config.hour", "config.day", "config.month" } },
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
