-- What can come of evaluating a scope.

---@class ratelimitly.Outcome
---@field mark string its key in this module, and how the ledger spells it
---@field name string the value of `$ratelimitly_outcome`
---@field refusal? "limited"|"shed"|"unavailable" the `status` to refuse with; absent if the request goes on
---@field rank integer of a request's several outcomes, the highest stands

---@type table<string, ratelimitly.Outcome>
local _M = {}

for rank, outcome in ipairs({
    { mark = "none", name = "-" },
    { mark = "allowed", name = "allowed" },
    { mark = "local_allowed", name = "local_allowed" },
    { mark = "unavailable", name = "unavailable" },
    { mark = "invalid", name = "invalid" },
    { mark = "unavailable_refused", name = "unavailable", refusal = "unavailable" },
    { mark = "invalid_refused", name = "invalid", refusal = "limited" },
    { mark = "shed", name = "shed", refusal = "shed" },
    { mark = "local_limited", name = "local_limited", refusal = "limited" },
    { mark = "limited", name = "limited", refusal = "limited" },
}) do
    outcome.rank = rank
    _M[outcome.mark] = outcome
end

return _M
