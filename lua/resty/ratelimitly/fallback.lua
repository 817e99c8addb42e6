-- `fail local`: limits that this host's workers hold together, in a shared dict.
--
-- A bucket is one counter, which expires a window after its first grant. Each step is one atomic
-- call, so no worker ever holds a lock that it could die with.

-- A count is kept open for a debt of at most this many buckets.
local MAX_DEBT = 10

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

---Marks each charge that would take its count over the limit.
---@param charges ratelimitly.core.Charge[]
---@param total_of fun(charge: ratelimitly.core.Charge): number
---@return boolean fits whether none would
local function all_fit(charges, total_of)
    local fits = true
    for _, charge in ipairs(charges) do
        if total_of(charge) > charge.limit then
            charge.exhausted_s = math.ceil(ngx.shared.ratelimitly_local:ttl(charge.key) or 0)
            fits = false
        end
    end
    return fits
end

---Makes every charge, or marks those that lack tokens and makes none.
---@param charges ratelimitly.core.Charge[]
function _M.charge(charges)
    -- Looking comes first: tokens that a refused request took, however briefly, would be missing
    -- for other workers' requests. Only a race for a bucket's last tokens has any to give back.
    if all_fit(charges, peek) and not all_fit(charges, take) then
        for _, charge in ipairs(charges) do
            ngx.shared.ratelimitly_local:incr(charge.key, -charge.tokens)
        end
    end
end

---Takes a final cost, whether or not it fits, or gives tokens back.
---@param charge ratelimitly.core.Charge
function _M.settle(charge)
    local counts = ngx.shared.ratelimitly_local
    if charge.tokens <= 0 then
        counts:incr(charge.key, charge.tokens)
        return
    end
    -- What is over the limit is a debt, and the count lasts for as much longer as that takes to refill.
    local debt = math.min(charge.tokens, take(charge) - charge.limit)
    local left = debt > 0 and counts:ttl(charge.key)
    if left then
        local window = charge.window_ms / 1000
        counts:expire(charge.key, math.min(left + window * debt / charge.limit, window * (1 + MAX_DEBT)))
    end
end

return _M
