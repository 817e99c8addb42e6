-- The bytes of a record, which record.rs defines. They are a stored format.

local pack, unpack = struct.pack, struct.unpack
local BUCKET, QUOTA, MARKS, OVERRIDE = "<I4I4dI4d", "<I4I4I4ddI4", "<dddI4", "<dBI4I4I2c0"
local SIZED_BUCKET, BUCKET_SIZE = "<I2c1" .. BUCKET, 29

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

---@param bytes string
---@return ratelimitly.store.Record
function records.read(bytes)
    local record, at = {}, 1
    while at <= #bytes do
        local tag, it = bytes:sub(at, at), {}
        if tag == "b" then
            record.bucket, at = read_bucket(bytes, at + 1)
        elseif tag == "q" then
            it.start, it.stop, it.limit, it.used, it.top_up, it.generation, at = unpack(QUOTA, bytes, at + 1)
            record.quota = it
        elseif tag == "m" then
            it.banned, it.kept, it.reset, it.top_up, at = unpack(MARKS, bytes, at + 1)
            record.marks = it
        elseif tag == "o" then
            it.stop, it.effect, it.limit, it.window, it.note, at = unpack(OVERRIDE, bytes, at + 1)
            record.override = it
        else
            assert(tag == "r", "a key under the prefix holds no record")
            record.override.bucket, at = read_bucket(bytes, at + 1)
        end
    end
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
