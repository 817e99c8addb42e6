-- The rules of rust/store, as far as they change anything. src/tests.rs holds the two equal.
-- The server works out each answer from the records as they were, so nothing here words one.
--
-- Numbers are doubles. A bucket therefore counts whole tokens, and beside them the parts of one,
-- of which a token has as many as the window has milliseconds.

local floor, min, max = math.floor, math.min, math.max
local BLOCK, ALLOW, RATE = 0, 1, 2
local LEAST_KEPT_MS = 60000
local QUOTA_GRACE_MS = 60000

---@class ratelimitly.store.Bucket
---@field limit integer
---@field window integer
---@field tokens integer
---@field parts integer
---@field updated integer

---@class ratelimitly.store.Quota
---@field start integer
---@field stop integer
---@field limit integer
---@field used integer
---@field top_up integer
---@field generation integer

---@class ratelimitly.store.Marks
---@field banned integer
---@field kept integer
---@field reset integer
---@field top_up integer

---@class ratelimitly.store.Override
---@field stop integer
---@field effect integer
---@field limit integer
---@field window integer
---@field note string
---@field bucket ratelimitly.store.Bucket?

---All that is kept under one ID. As an entry, it is as one resource finds it now.
---@class ratelimitly.store.Record
---@field bucket ratelimitly.store.Bucket?
---@field quota ratelimitly.store.Quota?
---@field marks ratelimitly.store.Marks?
---@field override ratelimitly.store.Override?
---@field is_stored boolean? in an entry: its bucket or quota is not new

---@class ratelimitly.store.Resource
---@field id string
---@field limit integer
---@field window integer
---@field tokens integer
---@field ban integer
---@field bounds integer[]? for a quota: the three bounds of its two periods
---@field start integer? that of the one which its sender takes to be current
---@field is_by_id boolean

local rules = { BLOCK = BLOCK, ALLOW = ALLOW, RATE = RATE }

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

---@generic T: table
---@param fields T?
---@return T?
local function copy(fields)
    local new = fields and {}
    for name, value in pairs(fields or {}) do
        new[name] = value
    end
    return new
end

---@param limit integer
---@param window integer
---@param tokens integer
---@param now integer
---@return ratelimitly.store.Bucket?
local function new_bucket(limit, window, tokens, now)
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

---@param old ratelimitly.store.Bucket?
---@param now integer
---@return ratelimitly.store.Bucket?
local function refilled(old, now)
    if not old then
        return nil
    end
    local tokens, parts = divide_product(max(now - old.updated, 0), old.limit, old.window)
    if parts > old.parts then
        tokens, parts = tokens + 1, parts - old.window
    end
    local bucket = {
        limit = old.limit,
        window = old.window,
        tokens = old.tokens,
        parts = old.parts - parts,
        updated = max(now, old.updated),
    }
    take(bucket, -tokens)
    return bucket
end

---When the bucket, the quota, the marks and the override are as good as none.
---@param record ratelimitly.store.Record
---@return integer, integer, integer, integer
function rules.expiries(record)
    local bucket, marks, full_at = record.bucket, record.marks, 0
    if bucket then
        local ms, rest = divide_product(bucket.tokens, bucket.window, bucket.limit)
        full_at = bucket.updated + ms + math.ceil((rest + bucket.parts) / bucket.limit)
    end
    return full_at,
        record.quota and record.quota.stop * 1000 + QUOTA_GRACE_MS or 0,
        marks and max(marks.banned, marks.kept) or 0,
        record.override and record.override.stop or 0
end

---Drops what has expired, and refills the bucket.
---@param record ratelimitly.store.Record
---@param now integer
function rules.age(record, now)
    local bucket, quota, marks, override = rules.expiries(record)
    record.bucket, record.quota =
        bucket > now and refilled(record.bucket, now) or nil, quota > now and record.quota or nil
    record.marks, record.override = marks > now and record.marks or nil, override > now and record.override or nil
end

---Whether a rate alone decides, so that the next two may change the record in place.
---@param record ratelimitly.store.Record
---@param resource ratelimitly.store.Resource
---@return boolean
function rules.is_plain(record, resource)
    return not (record.marks or record.override or resource.bounds) and resource.ban == 0 and resource.tokens > 0
end

---@param record ratelimitly.store.Record
---@param resource ratelimitly.store.Resource
---@param tokens integer
---@param now integer
---@return boolean fits
function rules.take_plain(record, resource, tokens, now)
    local bucket = record.bucket or new_bucket(resource.limit, resource.window, 0, now)
    if not bucket or used(bucket) + tokens > bucket.limit then
        return false
    end
    record.bucket, bucket.tokens = bucket, bucket.tokens + tokens
    return true
end

---@param record ratelimitly.store.Record
---@param tokens integer
function rules.return_plain(record, tokens)
    take(record.bucket, -tokens)
    record.bucket = used(record.bucket) > 0 and record.bucket or nil
end

---The bucket whose refill decides.
---@param entry ratelimitly.store.Record
---@return ratelimitly.store.Bucket?
local function deciding(entry)
    return entry.override and entry.override.bucket or entry.bucket
end

---@param entry ratelimitly.store.Record
---@param now integer
---@return integer? effect a ban blocks, and so does having no count
local function restriction(entry, now)
    local effect = entry.override and entry.override.effect
    if effect ~= ALLOW and (entry.marks and now < entry.marks.banned or not (entry.bucket or entry.quota)) then
        return BLOCK
    end
    return effect
end

---@param entry ratelimitly.store.Record
---@param tokens integer
local function give_back(entry, tokens)
    if entry.quota then
        entry.quota.used = max(entry.quota.used - tokens, 0)
    end
    take(entry.bucket, -tokens)
    take(entry.override and entry.override.bucket, -tokens)
end

---@param entry ratelimitly.store.Record
---@param tokens integer
function rules.refund(entry, tokens)
    local own, override = entry.bucket, entry.override
    if not (own and override) then
        give_back(entry, tokens)
        return
    end
    local spared = override.effect == ALLOW and tokens or max(used(override.bucket) - max(own.limit, used(own)), 0)
    take(own, -max(tokens - spared, 0))
    take(override.bucket, -tokens)
end

---@param entry ratelimitly.store.Record
local function draw_top_up(entry)
    local marks = entry.marks
    if marks then
        local drawn = min(marks.top_up, used(deciding(entry)))
        marks.top_up = marks.top_up - drawn
        give_back(entry, drawn)
    end
end

---@param entry ratelimitly.store.Record
---@param now integer
---@return ratelimitly.store.Marks
function rules.keep_marks(entry, now)
    entry.marks = entry.marks or { banned = 0, kept = 0, reset = 0, top_up = 0 }
    entry.marks.kept = now + max(entry.bucket and entry.bucket.window or 0, LEAST_KEPT_MS)
    return entry.marks
end

---@param entry ratelimitly.store.Record
---@param override ratelimitly.store.Override?
---@param now integer
function rules.set_override(entry, override, now)
    if override and override.effect == RATE then
        override.bucket = refilled(override.bucket, now)
            or (entry.bucket or entry.quota)
                and new_bucket(override.limit, override.window, min(used(deciding(entry)), 2 ^ 32 - 1), now)
    end
    entry.override = override
end

---The start and the end of the period that a quota is in at that time.
---@param bounds integer[]
---@param ms integer
---@return integer?, integer?
function rules.period_at(bounds, ms)
    for i = 1, 2 do
        if bounds[i] * 1000 <= ms and ms < bounds[i + 1] * 1000 then
            return bounds[i], bounds[i + 1]
        end
    end
end

---@param record ratelimitly.store.Record with nothing in it that has expired
---@param resource ratelimitly.store.Resource
---@param now integer
---@return ratelimitly.store.Record entry
function rules.load(record, resource, now)
    local entry = {}
    if resource.bounds then
        local start, stop = rules.period_at(resource.bounds, now)
        local quota = start and copy(record.quota)
        if quota and start <= quota.start then
            quota.stop, quota.limit = max(quota.stop, stop), resource.limit
        elseif start and stop then
            quota = { start = start, stop = stop, limit = resource.limit, used = 0, top_up = 0, generation = start }
        end
        entry.quota, entry.is_stored = quota, record.quota ~= nil
    else
        entry.bucket = refilled(record.bucket, now) or new_bucket(resource.limit, resource.window, 0, now)
    end
    if record.marks or record.override then
        local marks = copy(record.marks)
        entry.marks = marks and marks.kept <= now and { banned = marks.banned, kept = 0, reset = 0, top_up = 0 }
            or marks
        rules.set_override(entry, copy(record.override), now)
        draw_top_up(entry)
    end
    return entry
end

---@param entry ratelimitly.store.Record
---@param record ratelimitly.store.Record
function rules.save(entry, record)
    local quota = entry.quota
    record.quota = quota and (entry.is_stored or quota.used + quota.top_up > 0) and quota or record.quota
    record.bucket, record.marks, record.override = entry.bucket or record.bucket, entry.marks, entry.override
end

---@param entry ratelimitly.store.Record
---@param wanted integer
---@param now integer
---@return boolean
function rules.lacks(entry, wanted, now)
    local effect, bucket, quota = restriction(entry, now), deciding(entry), entry.quota
    if effect == BLOCK or effect == ALLOW then
        return effect == BLOCK
    end
    return bucket and used(bucket) + wanted > bucket.limit + (entry.marks and entry.marks.top_up or 0)
        or quota and quota.used + wanted > quota.limit + quota.top_up
        or false
end

---@param entry ratelimitly.store.Record
---@param tokens integer
---@param now integer
function rules.spend(entry, tokens, now)
    local effect, own = restriction(entry, now), entry.bucket
    if entry.quota then
        entry.quota.used = entry.quota.used + tokens
    elseif own and effect == RATE then
        take(own, min(tokens, max(own.limit - used(own), 0)))
    elseif effect ~= ALLOW then
        take(own, tokens)
    end
    take(entry.override and entry.override.bucket, tokens)
    draw_top_up(entry)
end

---@param entry ratelimitly.store.Record
---@param ban integer
---@param now integer
---@return boolean started
function rules.ban(entry, ban, now)
    if restriction(entry, now) == BLOCK then
        return false
    end
    entry.marks = entry.marks or { kept = 0, reset = 0, top_up = 0 }
    entry.marks.banned = now + ban
    return true
end

---@param entry ratelimitly.store.Record
---@param now integer
---@return boolean changed
function rules.reset(entry, now)
    local quota, marks = entry.quota, entry.marks
    local had_any = marks and now < marks.banned or used(deciding(entry)) > 0 or quota and entry.is_stored or false
    give_back(entry, 2 ^ 32 - 1)
    if marks then
        marks.banned = 0
    end
    if quota then
        quota.used, quota.generation = 0, (quota.generation + 1) % 2 ^ 32
    elseif had_any then
        rules.keep_marks(entry, now).reset = now
    end
    return had_any
end

---@param entry ratelimitly.store.Record
---@param tokens integer
---@param now integer
function rules.grant(entry, tokens, now)
    if entry.quota then
        entry.quota.top_up = entry.quota.top_up + tokens
    else
        local marks = rules.keep_marks(entry, now)
        marks.top_up = min(marks.top_up + tokens, 2 ^ 32 - 1)
        draw_top_up(entry)
    end
end

---@param entry ratelimitly.store.Record
---@return integer?
function rules.generation(entry)
    local reset = entry.marks and entry.marks.reset or 0
    return entry.quota and entry.quota.generation or reset > 0 and reset % 2 ^ 32 or nil
end

return rules
