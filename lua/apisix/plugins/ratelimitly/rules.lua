-- Which limits of a configuration apply to a request, by the rules of `limit-count`.

local core = require("apisix.core")
local fields = require("resty.ratelimitly.gateway.fields")

local resolve_var = core.utils.resolve_var

local MOST_TOKENS = 2 ^ 32 - 1
local MOST_SECONDS = MOST_TOKENS / 1000

---@class ratelimitly.apisix.Limit: ratelimitly.gateway.Limit
---@field key string whose count it is. It names state on the servers, so its spelling must never change.
---@field header_prefix string?

---@param value integer|string a number, or text with variables
---@param ctx table
---@return integer?
local function whole_number(value, ctx)
    local number = tonumber(type(value) == "string" and resolve_var(value, ctx.var) or value)
    if number and number >= 0 and number % 1 == 0 then
        return math.min(number, MOST_TOKENS)
    end
end

---A count of zero, which only a variable can give, refuses every request.
---@param conf table
---@param rule table
---@param ctx table
---@return ratelimitly.apisix.Limit? limit whose key is still to be set
local function limit_of(conf, rule, ctx)
    local count, seconds = whole_number(rule.count, ctx), whole_number(rule.time_window, ctx)
    if not count or not seconds then
        return nil
    elseif conf.calendar and fields.PERIODS[seconds] == nil then
        return nil
    elseif conf.calendar or seconds >= 1 and seconds <= MOST_SECONDS then
        return { name = "count", key = "", count = count, seconds = seconds, burst = rule.burst }
    end
end

---@param template string
---@param ctx table
---@return string? text absent if none of its variables has a value
local function render(template, ctx)
    local text, _, resolved = resolve_var(template, ctx.var)
    return text and resolved > 0 and text or nil
end

---A key is marked as one, or a header could name another client's address and spend its tokens.
---@param conf table
---@param ctx table
---@return string
local function key_of(conf, ctx)
    local key
    if conf.key_type == "constant" then
        key = conf.key
    elseif conf.key_type == "var_combination" then
        key = render(conf.key, ctx)
    else
        key = ctx.var[conf.key]
    end
    return key ~= nil and "key=" .. tostring(key) or "ip=" .. ctx.var.remote_addr
end

local UNUSABLE = "count is not a whole number, or time_window is not one from 1 to 4294967 or, with calendar, a period"

---@param conf table
---@param ctx table
---@return ratelimitly.apisix.Limit[] limits those that are usable
---@return string? problem present if any is not, or none applies
return function(conf, ctx)
    if not conf.rules then
        local limit = limit_of(conf, conf, ctx)
        if not limit then
            return {}, UNUSABLE
        end
        limit.key = key_of(conf, ctx)
        return { limit }
    end

    local limits, problem = {}, nil
    for index, rule in ipairs(conf.rules) do
        local key = render(rule.key, ctx)
        local limit = key and limit_of(conf, rule, ctx)
        if limit then
            limit.header_prefix = rule.header_prefix or tostring(index)
            limit.name, limit.key = "rule " .. limit.header_prefix, ("rule=%d:%s"):format(#rule.key, rule.key) .. key
            table.insert(limits, limit)
        elseif key then
            problem = problem or ("rules[%d]: %s"):format(index, UNUSABLE)
        end
    end
    return limits, problem or #limits == 0 and "no rule's key has a variable with a value" or nil
end
