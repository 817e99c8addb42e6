-- What a request remembers across internal redirects, which empty `ngx.ctx` but not a variable.
--
-- `$ratelimitly_ledger` holds `key=value` pairs:
--   z<n>, g<n>, s<n>  the outcome mark of a zone, a guard or a scope that has been evaluated
--   outcome           the mark behind `$ratelimitly_outcome`
--   held, retry       a refusal that is to be enforced, and its Retry-After in seconds
--   sent              present once that refusal has been sent
--   report, upstream  the tracker to report to, and how many upstreams were used before its scope

---@alias ratelimitly.Ledger table<string, string>

local _M = { EMPTY = "-" }

---@param text string
---@return ratelimitly.Ledger
function _M.parse(text)
    local ledger = {}
    for key, value in text:gmatch("(%w+)=(%S+)") do
        ledger[key] = value
    end
    return ledger
end

---@param ledger ratelimitly.Ledger
---@return string
function _M.format(ledger)
    local text = ""
    for key, value in pairs(ledger) do
        text = text .. key .. "=" .. value .. " "
    end
    return text
end

return _M
