-- `fail local`: limits that this host's workers hold together, in a shared dict.
--
-- A bucket is one counter, which expires a window after its first grant. Each step is one atomic
-- call, so no worker ever holds a lock that it could die with.

local _M = {}

---@param charge ratelimitly.core.Charge
---@return number total the count if this charge were made
local function peek(charge)
    return (tonumber((ngx.shared.ratelimitly_local:get(charge.key))) or 0) + charge.tokens
end

---@param charge ratelimitly.core.Charge
---@return number total
local function take(charge)
    -- A full dict evicts its coldest counter. Should it fail all the same, the request passes.
    return ngx.shared.ratelimitly_local:incr(charge.key, charge.tokens, 0, charge.window_ms / 1000) or 0
end

---@param charges ratelimitly.core.Charge[]
---@param total_of fun(charge: ratelimitly.core.Charge): number
---@return ratelimitly.Figures?
local function shortfalls(charges, total_of)
    local exhausted
    for _, charge in ipairs(charges) do
        local total = total_of(charge)
        if total > charge.limit then
            exhausted = exhausted or { rows = 0 }
            exhausted.rows = exhausted.rows + 1
            for _, figure in ipairs({ charge.item, charge.limit, charge.window_ms, total, total - charge.limit }) do
                table.insert(exhausted, figure)
            end
        end
    end
    return exhausted
end

---Charges every zone or none.
---@param charges ratelimitly.core.Charge[]
---@return ratelimitly.Figures? exhausted the zones that lacked tokens, if any did
function _M.charge(charges)
    -- Looking comes first: tokens that a refused request took, however briefly, would be missing
    -- for other workers' requests. Only a race for a bucket's last tokens has any to give back.
    local exhausted = shortfalls(charges, peek)
    if exhausted then
        return exhausted
    end
    exhausted = shortfalls(charges, take)
    if exhausted then
        for _, charge in ipairs(charges) do
            ngx.shared.ratelimitly_local:incr(charge.key, -charge.tokens)
        end
    end
    return exhausted
end

return _M
