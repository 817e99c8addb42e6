-- The limits that a configuration may set, shortest first.

local PERIODS = {}

for i, period in ipairs({
    { "second", "Second", 1 },
    { "minute", "Minute", 60 },
    { "hour", "Hour", 3600 },
    { "day", "Day", 86400 },
    { "month", "Month", 30 * 86400 },
}) do
    local field, title, seconds = unpack(period)
    PERIODS[i] = {
        field = field,
        seconds = seconds,
        limit_header = "X-RateLimit-Limit-" .. title,
        remaining_header = "X-RateLimit-Remaining-" .. title,
    }
end

return PERIODS
