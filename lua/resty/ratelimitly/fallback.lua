-- `fail local`: limits that this host's workers hold together, in a shared dict.
--
-- A bucket is one counter, which expires a window after its first request. Each step is one
-- atomic `incr`, so no worker ever holds a lock that it could die with.

local _M = {}

---Charges every zone or none.
---@param charges ratelimitly.core.Charge[]
---@return ratelimitly.Figures? exhausted the zones that lacked tokens, if any did
function _M.charge(charges)
    local counts = ngx.shared.ratelimitly_local
    local exhausted
    for _, charge in ipairs(charges) do
        -- A full dict evicts its oldest counter. Should it fail all the same, the request passes.
        local used = counts:incr(charge.key, charge.tokens, 0, charge.window_ms / 1000) or 0
        if used > charge.limit then
            exhausted = exhausted or { rows = 0 }
            exhausted.rows = exhausted.rows + 1
            for _, figure in ipairs({ charge.item, charge.limit, charge.window_ms, used, used - charge.limit }) do
                table.insert(exhausted, figure)
            end
        end
    end
    if exhausted then
        for _, charge in ipairs(charges) do
            counts:incr(charge.key, -charge.tokens)
        end
    end
    return exhausted
end

return _M
