-- Finds what is wrong with the fields that both plugins add. The core has the rules for their values, so
-- each gateway's schema states only their types.

local fields = require("resty.ratelimitly.gateway.fields")
local native = require("resty.ratelimitly.native")

local KEYS = { "auth_key", "auth_key_file", "auth_key_env" }
local FINAL_COSTS = { "cost_from", "cost_header", "cost_variable" }
-- Each field, and those of which it needs one.
local NEEDS = {
    { "refund", FINAL_COSTS },
    { "hide_cost_header", { "cost_header" } },
    { "fair", { "guard" } },
    { "shed", { "guard" } },
}

---@param conf table
---@param names string[]
---@return integer
local function count_given(conf, names)
    local count = 0
    for _, name in ipairs(names) do
        count = count + (conf[name] and 1 or 0)
    end
    return count
end

---@param names string[]
---@param last string the word before the last
---@return string
local function listed(names, last)
    return (table.concat(names, ", "):gsub("^(.*), ", "%1 " .. last .. " "))
end

---@param conf table
---@return string?
local function check_combination(conf)
    for _, names in ipairs({ KEYS, FINAL_COSTS }) do
        if count_given(conf, names) > 1 then
            return "give only one of " .. listed(names, "and")
        end
    end
    for _, need in ipairs(NEEDS) do
        if conf[need[1]] and count_given(conf, need[2]) == 0 then
            return ("%s needs %s"):format(need[1], listed(need[2], "or"))
        end
    end
    if conf.cost_variable and not conf.cost_variable:find("^%$?[%w_]+$") then
        return "cost_variable must be the name of one variable, such as upstream_http_x_cost"
    end
end

---@param conf table
---@param limit ratelimitly.gateway.Limit
---@return string?
local function check_limit(conf, limit)
    local period, size = fields.PERIODS[limit.seconds], limit.burst and limit.burst + 1 or limit.count
    if conf.calendar and period == nil then
        return limit.name .. " must be 1, 60, 3600, 86400, 604800, 2592000 or 31536000 beside calendar"
    elseif conf.calendar and period and limit.burst then
        return "burst cannot stand beside calendar, with which a limit does not refill"
    elseif not conf.calendar and period == "year" then
        return limit.name .. " needs calendar: true for a year, which is too long a window"
    elseif conf.cost and conf.cost > size then
        local text = "cost is more than the %d that a bucket holds for %s, so every request would be refused"
        return text:format(size, limit.name)
    end
end

---It reads no key file, environment or secret store, because the node that validates, such as a control
---plane, need not have them.
---@param conf table
---@param limits ratelimitly.gateway.Limit[] those that are known by now, each named for its field
---@param key_is_opaque boolean `auth_key` is a reference to the key, or is encrypted
---@return string? problem
return function(conf, limits, key_is_opaque)
    conf = fields.all_given(conf)
    local problem = check_combination(conf)
    for _, limit in ipairs(limits) do
        problem = problem or check_limit(conf, limit)
    end
    if problem then
        return problem
    end

    local settings = fields.connection(conf)
    settings.auth_key_file, settings.auth_key_env = nil, nil
    if key_is_opaque then
        settings.auth_key = nil
    elseif not fields.names_a_store(conf) then
        -- The connection is given elsewhere, and may be to a server that honours every field.
        settings.server = "127.0.0.1:1"
    end
    -- With no known limit, one stands in, so that the other fields are checked all the same.
    limits = limits[1] and limits or { { name = "time_window", count = 1, seconds = conf.calendar and 60 or 1 } }
    -- What is wrong with a ban is to be known before the dry run ends.
    conf.dry_run = nil
    problem = native.validate(settings, fields.request(conf, limits, conf.guard and "-"))
    return problem and fields.explain(problem, limits)
end
