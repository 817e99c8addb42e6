-- The keys of one call. No count is written until all is decided. So a store that is
-- full or read-only fails a batch whole.

local records = require("records")

-- Lua passes on fewer than 8,000 arguments.
local READ_AT_ONCE = 4000
local call = redis.call
local time = call("TIME")
-- The tests bring a clock of their own, and a grace that keeps the store's from ending their keys.
local now = tonumber(ARGV[3]) or time[1] * 1000 + math.floor(time[2] / 1000)
local grace_ms = ARGV[3] == "" and 0 or 3600000
local prefix = KEYS[1]:sub(1, -#"format" - 1)

-- What each of KEYS holds. Here and below, `false` is a key that is not there.
local stored = call("MGET", unpack(KEYS, 1, math.min(#KEYS, READ_AT_ONCE)))
for place = READ_AT_ONCE + 1, #KEYS do
    stored[place] = call("GET", KEYS[place])
end

-- MGET passes over a key that is no string, as a newer format's might be. GET fails on it.
local format = stored[1] or call("GET", KEYS[1])

-- `LONGEST_MS` is longer than any override.
local keys = { LONGEST_MS = 4000 * 86400000, now = now, prefix = prefix, format = format }

-- By name: other keys that have been read, and until when to write them.
local values, expiries = {}, {}
-- By their place in KEYS: the records; those to write; and those that may have a ban or an override.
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

---@param place integer in KEYS
---@return ratelimitly.store.Record record with nothing in it that has expired
function keys.record(place)
    local record = known[place]
    if not record then
        record = stored[place] and records.read(stored[place], now) or {}
        known[place] = record
    end
    return record
end

---@param place integer of a record that has been changed
---@param is_controlled boolean? whether that may have started or ended a ban or an override
function keys.touch(place, is_controlled)
    changed[place] = true
    if is_controlled then
        controlled[place] = true
    end
end

---As an argument of PX or PEXPIRE.
---@param expiry integer
---@return string
function keys.life(expiry)
    return ("%d"):format(math.min(math.max(expiry - now, 1) + grace_ms, keys.LONGEST_MS))
end

-- Once a script has written anything, even a deletion, a full store lets it go on. So this starts with SET.
function keys.write()
    for place in pairs(changed) do
        -- Ageing drops what has ended, so it comes first.
        local life = keys.life(records.age(known[place], now))
        call("SET", KEYS[place], records.write(known[place]), "PX", life)
    end
    for name, expiry in pairs(expiries) do
        call("SET", prefix .. name, values[name], "PX", keys.life(expiry))
    end
    for place in pairs(controlled) do
        require("listed").update(KEYS[place]:sub(#prefix + #"b:" + 1), known[place])
    end
end

return keys
