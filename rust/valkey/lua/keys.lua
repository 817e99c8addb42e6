-- The keys of one call. Each is read once, and nothing is written until all is decided. So a store
-- that is full or read-only fails a batch whole.

local records = require("records")
local rules = require("rules")

local UNLISTED = 2000
local call, max = redis.call, math.max
local time = call("TIME")
-- The tests bring a clock of their own, and a grace that keeps the store's from ending their keys.
local now = tonumber(ARGV[3]) or time[1] * 1000 + math.floor(time[2] / 1000)
local grace_ms = ARGV[3] == "" and 0 or 3600000
local prefix = KEYS[1]:sub(1, -#"format" - 1)

-- Longer than any override.
local keys = { LONGEST_MS = 4000 * 86400000, now = now, prefix = prefix }

-- By name: what has been read, and is `false` if it is not there; and until when to write it.
local values, expiries = {}, {}
-- By ID: the records; those to write; and until when each has a ban or an override.
local known, changed, controlled = {}, {}, {}

---@param name string
---@return string|false
function keys.get(name)
    if values[name] == nil then
        values[name] = call("GET", prefix .. name)
    end
    return values[name]
end

---@param name string
---@param value string
---@param expiry integer
function keys.set(name, value, expiry)
    values[name], expiries[name] = value, expiry
end

---@param id string
---@return ratelimitly.store.Record record with nothing in it that has expired
function keys.record(id)
    local record = known[id]
    if not record then
        local bytes = call("GET", prefix .. "b:" .. id)
        record = bytes and records.read(bytes) or {}
        known[id] = record
        if bytes then
            rules.age(record, now)
        end
    end
    return record
end

---@param id string of a record that has been changed in place
function keys.touch(id)
    changed[id] = true
end

---@param entry ratelimitly.store.Record
---@param id string
function keys.save(entry, id)
    local record = known[id]
    rules.save(entry, record)
    rules.age(record, now)
    changed[id] = true
    if entry.marks or entry.override then
        controlled[id] = max(record.marks and record.marks.banned or 0, record.override and record.override.stop or 0)
    end
end

---As an argument of PX or PEXPIRE.
---@param expiry integer
---@return string
function keys.life(expiry)
    return ("%d"):format(math.min(max(expiry - now, 1) + grace_ms, keys.LONGEST_MS))
end

---Takes some of the bans and overrides that have ended off the list.
---@return boolean is_done
function keys.unlist_ended()
    local ended = call("ZRANGEBYSCORE", prefix .. "ends", 0, ("%d"):format(now), "LIMIT", 0, UNLISTED)
    if ended[1] then
        call("ZREM", prefix .. "ends", unpack(ended))
        call("ZREM", prefix .. "listed", unpack(ended))
    end
    return #ended < UNLISTED
end

---@param id string
---@param expiry integer of its ban and its override
local function list(id, expiry)
    for key, score in pairs({ [prefix .. "listed"] = 0, [prefix .. "ends"] = expiry }) do
        if expiry > now then
            call("ZADD", key, ("%d"):format(score), id)
            call("PEXPIRE", key, keys.life(math.huge))
        else
            call("ZREM", key, id)
        end
    end
end

-- Once a script has written anything, even a deletion, a full store lets it go on. So this starts with SET.
function keys.write()
    for id in pairs(changed) do
        local record = known[id]
        call("SET", prefix .. "b:" .. id, records.write(record), "PX", keys.life(max(rules.expiries(record))))
    end
    for name, expiry in pairs(expiries) do
        call("SET", prefix .. name, values[name], "PX", keys.life(expiry))
    end
    for id, expiry in pairs(controlled) do
        list(id, expiry)
    end
end

return keys
