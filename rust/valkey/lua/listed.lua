-- The IDs that have a ban or an override: `listed` has them in order, and `ends` by their end.

local keys = require("keys")
local records = require("records")

local LISTED, UNLISTED = 16, 2000
local call, now, by_id, by_end = redis.call, keys.now, keys.prefix .. "listed", keys.prefix .. "ends"

local listed = {}

---@param record ratelimitly.store.Record
---@return integer
local function end_of(record)
    return math.max(record.marks and record.marks.banned or 0, record.override and record.override.stop or 0)
end

---@param id string
---@param record ratelimitly.store.Record
function listed.update(id, record)
    local stop = end_of(record)
    for key, score in pairs({ [by_id] = 0, [by_end] = stop }) do
        if stop > now then
            call("ZADD", key, ("%d"):format(score), id)
            call("PEXPIRE", key, keys.life(math.huge))
        else
            call("ZREM", key, id)
        end
    end
end

---Takes off some of those that have ended.
---@return boolean is_done
function listed.tidy()
    local ended = call("ZRANGEBYSCORE", by_end, 0, ("%d"):format(now), "LIMIT", 0, UNLISTED)
    if ended[1] then
        call("ZREM", by_end, unpack(ended))
        call("ZREM", by_id, unpack(ended))
    end
    return #ended < UNLISTED
end

---The next few, as they were before this batch.
---@param after string an ID, or nothing
---@return string answer
function listed.page(after)
    local text = ""
    -- Passing over a flood of bans that have ended would hold up the store.
    if not listed.tidy() then
        return "W" .. struct.pack("<d", now)
    end
    repeat
        local ids = call("ZRANGEBYLEX", by_id, "(" .. after, "+", "LIMIT", 0, LISTED)
        for _, id in ipairs(ids) do
            local record = records.read(keys.get("b:" .. id) or "", now)
            after = id
            if end_of(record) > now then
                text = text .. id .. records.write_sized(record)
            end
        end
    until #ids < LISTED or text ~= ""
    return "N" .. struct.pack("<d", now) .. text
end

return listed
