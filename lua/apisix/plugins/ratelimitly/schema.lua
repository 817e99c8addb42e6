-- The fields of APISIX's `limit-count` that can be honoured, and ours. docs/apisix.md describes each.

local core = require("apisix.core")
local fields = require("resty.ratelimitly.gateway.fields")
local validate = require("resty.ratelimitly.gateway.validate")

local TEXT = { type = "string", minLength = 1 }
local FLAG = { type = "boolean" }
local WHOLE = { type = "integer" }
local HEADER_NAME = { type = "string", pattern = "^[A-Za-z0-9_-]+$" }
local NUMBER_OR_VARIABLE = { oneOf = { { type = "integer", minimum = 1, maximum = 4294967295 }, TEXT } }

-- What to say of each field of `limit-count` that has no meaning here, by how its name begins.
local REFUSED = {
    policy = "every node shares the count, so remove it",
    redis = "the RateLimitly servers keep the count, so remove it",
    sentinel = "the RateLimitly servers keep the count, so remove it",
    sync = "remove it; lease and credit spare the round trip",
    window = "a bucket refills as its server does, so remove it",
}

local _M = {}

---@param properties table
---@return table
local function with_connection(properties)
    for _, name in ipairs({ "auth_key", "auth_key_file", "auth_key_env", "dns_srv", "bind" }) do
        properties[name] = TEXT
    end
    properties.server = { oneOf = { TEXT, { type = "array", items = TEXT } } }
    properties.dns_resolver = { type = "array", items = TEXT }
    properties.protocol = WHOLE
    properties.delivery = { type = "object" }
    properties.breaker = FLAG
    properties.debug = FLAG
    return properties
end

_M.route = {
    type = "object",
    properties = with_connection({
        count = NUMBER_OR_VARIABLE,
        time_window = NUMBER_OR_VARIABLE,
        rules = {
            type = "array",
            minItems = 1,
            maxItems = 16,
            items = {
                type = "object",
                properties = {
                    count = NUMBER_OR_VARIABLE,
                    time_window = NUMBER_OR_VARIABLE,
                    key = TEXT,
                    header_prefix = HEADER_NAME,
                    burst = WHOLE,
                },
                required = { "count", "time_window", "key" },
                additionalProperties = false,
            },
        },
        group = { type = "string" },
        key = { type = "string", default = "remote_addr" },
        key_type = { type = "string", enum = { "var", "var_combination", "constant" }, default = "var" },
        rejected_code = { type = "integer", minimum = 200, maximum = 599, default = 503 },
        rejected_msg = TEXT,
        allow_degradation = { type = "boolean", default = false },
        show_limit_quota_header = { type = "boolean", default = true },

        fail = { type = "string", enum = { "open", "close", "local" } },
        cache = TEXT,
        lease = TEXT,
        credit = WHOLE,
        dry_run = { type = "boolean", default = false },
        show = FLAG,
        calendar = FLAG,
        burst = WHOLE,
        ban = TEXT,

        cost = { type = "integer", minimum = 1, maximum = 4294967295 },
        cost_from = { type = "string", enum = { "ai" } },
        cost_header = HEADER_NAME,
        hide_cost_header = FLAG,
        cost_variable = TEXT,
        refund = FLAG,

        guard = TEXT,
        shed = { type = "string", enum = { "gradual", "all" } },
        fair = FLAG,
    }),
    encrypt_fields = { "auth_key" },
}

_M.metadata = {
    type = "object",
    properties = with_connection({
        id = {},
        limit_header = HEADER_NAME,
        remaining_header = HEADER_NAME,
        reset_header = HEADER_NAME,
    }),
    encrypt_fields = { "auth_key" },
}

---@param key string?
---@return boolean whether it names a secret, as `$env://` and `$secret://` do
function _M.is_reference(key)
    return key ~= nil and (key:find("^%$secret://.") or key:lower():find("^%$env://.")) ~= nil
end

---@param key string?
---@return boolean whether it is whole blocks of AES in Base64, and enough of them for a key
local function may_be_encrypted(key)
    local bytes = key and #key % 4 == 0 and ngx.decode_base64(key)
    return bytes and #bytes >= 32 and #bytes % 16 == 0 or false
end

---A misspelt field would otherwise be ignored. APISIX's own additions begin with an underscore.
---@param schema table
---@param conf table
---@return string?
local function find_stranger(schema, conf)
    for name in pairs(conf) do
        local advice = REFUSED[tostring(name):match("^%l*")]
        if advice then
            return name .. " cannot be honoured: " .. advice
        elseif not schema.properties[name] and not tostring(name):find("^_") then
            return "unknown field " .. name
        elseif fields.CONNECTION[name] and not fields.names_a_store(conf) then
            return name .. " needs a key beside it: a connection is given whole, in one place"
        end
    end
end

---@param conf table
---@return string?
local function check_shape(conf)
    if conf.rules and (conf.count or conf.time_window) then
        return "count/time_window and rules cannot be specified at the same time"
    elseif conf.rules and conf.group then
        return "group and rules cannot be specified at the same time"
    elseif conf.rules and conf.burst then
        return "burst belongs in a rule, beside its count"
    elseif not conf.rules and not (conf.count and conf.time_window) then
        return "needs count and time_window, or rules"
    end
    -- Two such rules would charge one bucket twice whenever their rates came to be the same.
    local keys = {}
    for _, rule in ipairs(conf.rules or {}) do
        if keys[rule.key] then
            return ("duplicate key '%s' in rules"):format(rule.key)
        end
        keys[rule.key] = true
    end
end

---The windows that no variable has a part in. Where one gives the count, the most that it can be stands in.
---@param conf table
---@return ratelimitly.gateway.Limit[]
local function known_limits(conf)
    local limits = {}
    for i, rule in ipairs(conf.rules or { conf }) do
        if type(rule.time_window) == "number" then
            table.insert(limits, {
                name = conf.rules and ("rules[%d].time_window"):format(i) or "time_window",
                count = type(rule.count) == "number" and rule.count or 4294967295,
                seconds = rule.time_window,
                burst = rule.burst,
            })
        end
    end
    return limits
end

---@param conf table
---@param is_metadata boolean
---@return string? problem
function _M.check(conf, is_metadata)
    local schema = is_metadata and _M.metadata or _M.route
    local valid, err = core.schema.check(schema, conf)
    if not valid then
        return err
    end
    -- A worker validates the metadata from etcd before it decrypts the key.
    local key_is_opaque = _M.is_reference(conf.auth_key) or is_metadata and may_be_encrypted(conf.auth_key)
    return find_stranger(schema, conf)
        or (not is_metadata and check_shape(conf))
        or validate(conf, known_limits(conf), key_is_opaque)
end

return _M
