-- A token bucket, as in rust/store/src/bucket.rs.
--
-- Numbers are doubles. A bucket therefore counts whole tokens, and beside them the parts of one,
-- of which a token has as many as the window has milliseconds.

local floor = math.floor

---@class ratelimitly.store.Bucket
---@field limit integer
---@field window integer
---@field tokens integer
---@field parts integer
---@field updated integer

---The quotient and the remainder of a * b / c, for b and c below 2^32.
---@param a integer
---@param b integer
---@param c integer
---@return integer, integer
local function divide_product(a, b, c)
    local product = a * b
    if product < 2 ^ 52 then
        return floor(product / c), product % c
    end
    local high = a % c * floor(b / 65536)
    local low = high % c * 65536 + a % c * (b % 65536)
    return floor(a / c) * b + floor(high / c) * 65536 + floor(low / c), low % c
end

---@param limit integer
---@param window integer
---@param tokens integer
---@param now integer
---@return ratelimitly.store.Bucket?
local function new(limit, window, tokens, now)
    return limit > 0 and window > 0 and { limit = limit, window = window, tokens = tokens, parts = 0, updated = now }
        or nil
end

---@param bucket ratelimitly.store.Bucket?
---@return integer
local function used(bucket)
    return bucket and bucket.tokens + (bucket.parts > 0 and 1 or 0) or 0
end

---@param bucket ratelimitly.store.Bucket?
---@param tokens integer negative to give back
local function take(bucket, tokens)
    if bucket then
        bucket.tokens = bucket.tokens + tokens
        if bucket.tokens < 0 then
            bucket.tokens, bucket.parts = 0, 0
        end
    end
end

---@param bucket ratelimitly.store.Bucket?
---@param now integer
local function refill(bucket, now)
    if bucket and now > bucket.updated then
        local tokens, parts = divide_product(now - bucket.updated, bucket.limit, bucket.window)
        if parts > bucket.parts then
            tokens, parts = tokens + 1, parts - bucket.window
        end
        bucket.parts, bucket.updated = bucket.parts - parts, now
        take(bucket, -tokens)
    end
end

---@param bucket ratelimitly.store.Bucket
---@return integer
local function full_at(bucket)
    local ms, rest = divide_product(bucket.tokens, bucket.window, bucket.limit)
    return bucket.updated + ms + math.ceil((rest + bucket.parts) / bucket.limit)
end

return { new = new, used = used, take = take, refill = refill, full_at = full_at }
