-- The rules of rust/store, as far as they change anything. src/tests/rules.rs holds the two equal.
-- The server works out each answer from the records as they were, so nothing here words one.

local buckets = require("buckets")

local min, max, take, used = math.min, math.max, buckets.take, buckets.used
local BLOCK, ALLOW, RATE = 0, 1, 2
local LEAST_KEPT_MS = 60000

local rules = { BLOCK = BLOCK, ALLOW = ALLOW, RATE = RATE }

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
        override.bucket = copy(override.bucket)
            or (entry.bucket or entry.quota)
                and buckets.new(override.limit, override.window, min(used(deciding(entry)), 2 ^ 32 - 1), now)
        buckets.refill(override.bucket, now)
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
        entry.bucket = copy(record.bucket) or buckets.new(resource.limit, resource.window, 0, now)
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
