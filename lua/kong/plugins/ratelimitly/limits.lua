-- The limits that a configuration sets, shortest first.

local given = require("resty.ratelimitly.gateway.fields").given

local PERIODS = {
    { "second", "Second", 1 },
    { "minute", "Minute", 60 },
    { "hour", "Hour", 3600 },
    { "day", "Day", 86400 },
    { "month", "Month", 30 * 86400 },
    { "year", "Year", 365 * 86400 },
}

---@class ratelimitly.kong.Limit: ratelimitly.gateway.Limit
---@field limit_header string
---@field remaining_header string

---@param conf table
---@return ratelimitly.kong.Limit[]
return function(conf)
    local limits = {}
    for _, period in ipairs(PERIODS) do
        local name, title, seconds = period[1], period[2], period[3]
        if given(conf[name]) then
            table.insert(limits, {
                name = name,
                count = conf[name],
                seconds = seconds,
                burst = #limits == 0 and given(conf.burst) or nil,
                limit_header = "X-RateLimit-Limit-" .. title,
                remaining_header = "X-RateLimit-Remaining-" .. title,
            })
        end
    end
    return limits
end
