-- Where a request keeps its ledger: in a variable, which an internal redirect leaves as it is,
-- unlike `ngx.ctx`. Only the core can read what is in it.

local ngx = ngx
local var = ngx.var

local EMPTY = "-"

local _M = {}

---@return string? ledger absent while it is empty
function _M.read()
    local ledger = var.ratelimitly_ledger
    return ledger ~= EMPTY and ledger or nil
end

---The ledger for `log()` to act on. A subrequest has none of its own, though it shares the main
---request's variables.
---@return string?
function _M.final()
    local ledger = var.ratelimitly_ledger
    if ledger ~= EMPTY and not ngx.is_subrequest then
        return ledger
    end
end

---@param ledger string?
function _M.write(ledger)
    var.ratelimitly_ledger = ledger or EMPTY
end

return _M
