-- What is kept under one ID, and for how long. Its bytes, which record.rs defines, are a stored format.

local buckets = require("buckets")

local pack, unpack = struct.pack, struct.unpack
local BUCKET, QUOTA, MARKS, OVERRIDE = "<I4I4dI4d", "<I4I4I4ddI4", "<dddI4", "<dBI4I4I2c0"
local SIZED_BUCKET, BUCKET_SIZE = "<I2c1" .. BUCKET, 29
local QUOTA_GRACE_MS = 60000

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

local records = {}

---@param bytes string
---@param at integer
---@return ratelimitly.store.Bucket, integer
local function read_bucket(bytes, at)
    local limit, window, tokens, parts, updated, next = unpack(BUCKET, bytes, at)
    return { limit = limit, window = window, tokens = tokens, parts = parts, updated = updated }, next
end

---@param tag string
---@param it ratelimitly.store.Bucket?
---@return string
local function write_bucket(tag, it)
    return it and tag .. pack(BUCKET, it.limit, it.window, it.tokens, it.parts, it.updated) or ""
end

---Drops what is as good as none, and refills the bucket.
---@param record ratelimitly.store.Record
---@param now integer
---@return integer expiry of what is left
function records.age(record, now)
    local bucket, quota, marks, override = record.bucket, record.quota, record.marks, record.override
    local full = bucket and buckets.full_at(bucket) or 0
    buckets.refill(bucket, now)
    record.bucket = full > now and bucket or nil
    if not (quota or marks or override) then
        return full
    end
    local ended = quota and quota.stop * 1000 + QUOTA_GRACE_MS or 0
    local kept, lifted = marks and math.max(marks.banned, marks.kept) or 0, override and override.stop or 0
    record.quota, record.marks = ended > now and quota or nil, kept > now and marks or nil
    record.override = lifted > now and override or nil
    return math.max(full, ended, kept, lifted)
end

---@param bytes string
---@param now integer
---@return ratelimitly.store.Record record with nothing in it that has expired
function records.read(bytes, now)
    local record, at = {}, 1
    while at <= #bytes do
        local tag = bytes:sub(at, at)
        if tag == "b" then
            record.bucket, at = read_bucket(bytes, at + 1)
        elseif tag == "q" then
            local it = {}
            it.start, it.stop, it.limit, it.used, it.top_up, it.generation, at = unpack(QUOTA, bytes, at + 1)
            record.quota = it
        elseif tag == "m" then
            local it = {}
            it.banned, it.kept, it.reset, it.top_up, at = unpack(MARKS, bytes, at + 1)
            record.marks = it
        elseif tag == "o" then
            local it = {}
            it.stop, it.effect, it.limit, it.window, it.note, at = unpack(OVERRIDE, bytes, at + 1)
            record.override = it
        else
            assert(tag == "r", "a key under the prefix holds no record")
            record.override.bucket, at = read_bucket(bytes, at + 1)
        end
    end
    records.age(record, now)
    return record
end

---@param record ratelimitly.store.Record
---@return string
function records.write(record)
    local bytes, quota, marks, override = write_bucket("b", record.bucket), record.quota, record.marks, record.override
    if quota then
        bytes = bytes
            .. "q"
            .. pack(QUOTA, quota.start, quota.stop, quota.limit, quota.used, quota.top_up, quota.generation)
    end
    if marks then
        bytes = bytes .. "m" .. pack(MARKS, marks.banned, marks.kept, marks.reset, marks.top_up)
    end
    if override then
        local note = override.note
        bytes = bytes
            .. "o"
            .. pack("<dBI4I4I2", override.stop, override.effect, override.limit, override.window, #note)
            .. note
        bytes = bytes .. write_bucket("r", override.bucket)
    end
    return bytes
end

---As an answer has it, after its size.
---@param record ratelimitly.store.Record
---@return string
function records.write_sized(record)
    local it = record.bucket
    if it and not (record.quota or record.marks or record.override) then
        return pack(SIZED_BUCKET, BUCKET_SIZE, "b", it.limit, it.window, it.tokens, it.parts, it.updated)
    end
    local bytes = records.write(record)
    return pack("<I2", #bytes) .. bytes
end

return records
