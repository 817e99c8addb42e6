-- `fail local`: limits that this host's workers hold together, in a shared dict.
--
-- A bucket is one counter, which expires a window after its first grant. Each step is one atomic
-- call, so no worker ever holds a lock that it could die with. Requests that cost nothing are in
-- a second counter while they are in progress, since they may outlast the first.

-- A count is kept open for a debt of at most this many buckets.
local MAX_DEBT = 10
-- Seconds after which the requests in progress are forgotten, in case some were never completed.
local UNCOMPLETED = 600

-- nginx does not let `http` and `stream` declare dicts of the same name. Kong adds this prefix by itself.
local counts = ngx.shared.ratelimitly_local or ngx.shared.stream_ratelimitly_local

local _M = {}

---@return string? what is missing for `fail local` to work, and how to add it
function _M.lacking()
    if counts then
        return nil
    elseif ngx.config.subsystem == "stream" then
        return '"local" needs `lua_shared_dict stream_ratelimitly_local 8m;` in the stream block'
    end
    return '"local" needs the shared dict ratelimitly_local: add `include ratelimitly-http.conf;` to the http block'
end

---@param key string
---@return number
local function get(key)
    return tonumber((counts:get(key))) or 0
end

---@param key string
---@param tokens integer
---@param seconds number how long a new counter lasts
---@return number total
local function add(key, tokens, seconds)
    -- A full dict evicts its coldest counter. Should it fail all the same, the request passes.
    return counts:incr(key, tokens, 0, seconds) or 0
end

---Takes tokens off a counter, unless it has ended or been replaced since they were added.
---@param key string
---@param tokens integer
local function subtract(key, tokens)
    if (counts:incr(key, -tokens) or 0) < 0 then
        counts:incr(key, tokens)
    end
end

---@param charge ratelimitly.core.LocalCharge
---@return string
local function in_progress_key(charge)
    return charge.key .. "+"
end

---@param charge ratelimitly.core.LocalCharge
---@return number total the count if this charge were made
local function peek(charge)
    if charge.tokens == 0 then
        return get(charge.key) + get(in_progress_key(charge)) + 1
    end
    return get(charge.key) + charge.tokens
end

---@param charge ratelimitly.core.LocalCharge
---@return number total
local function take(charge)
    local window = charge.window_ms / 1000
    if charge.tokens == 0 then
        return add(in_progress_key(charge), 1, math.max(window, UNCOMPLETED)) + get(charge.key)
    end
    return add(charge.key, charge.tokens, window)
end

---@param charges ratelimitly.core.LocalCharge[]
---@param total_of fun(charge: ratelimitly.core.LocalCharge): number
---@return table<integer, integer>? waits for each charge that does not fit, the seconds until its count ends
local function waits_of(charges, total_of)
    local waits
    for i, charge in ipairs(charges) do
        if total_of(charge) > charge.limit then
            waits = waits or {}
            waits[i] = math.ceil(counts:ttl(charge.key) or 0)
        end
    end
    return waits
end

---Makes every charge, or none.
---@param charges ratelimitly.core.LocalCharge[]
---@return table<integer, integer>? waits absent if all were made
function _M.take(charges)
    -- Peeking comes first: tokens that a refused request took, however briefly, would be missing
    -- for other workers' requests. Only a race for a bucket's last tokens has any to give back.
    local waits = waits_of(charges, peek)
    if waits then
        return waits
    end
    waits = waits_of(charges, take)
    for _, charge in ipairs(waits and charges or {}) do
        subtract(charge.tokens == 0 and in_progress_key(charge) or charge.key, math.max(charge.tokens, 1))
    end
    return waits
end

---@param charge ratelimitly.core.LocalCharge
---@return boolean
function _M.has(charge)
    return get(charge.key) > 0
end

---Takes a final cost, whether or not it fits.
---@param charge ratelimitly.core.LocalCharge
---@param releases boolean whether the request has reserved a token
function _M.owe(charge, releases)
    -- What is over the limit is a debt, and the count lasts for as much longer as that takes to refill.
    local debt = charge.tokens > 0 and math.min(charge.tokens, take(charge) - charge.limit) or 0
    local left = debt > 0 and counts:ttl(charge.key)
    if left then
        local window = charge.window_ms / 1000
        counts:expire(charge.key, math.min(left + window * debt / charge.limit, window * (1 + MAX_DEBT)))
    end
    if releases then
        subtract(in_progress_key(charge), 1)
    end
end

return _M
