-- Decides a batch of datagrams. batch.rs describes its arguments and its answers, and docs/high-availability.md the keys.
--
-- Nothing is written until all is decided. So a store that is full or read-only fails a batch whole.

local records = require("records")
local rules = require("rules")

local pack, unpack, call, max = struct.pack, struct.unpack, redis.call, math.max

local FORMAT = 1
local REPORT, PLAIN, CHARGE, CANCEL, SPEND, REFUND, READ, RESET, GRANT, OVERRIDE, CLEAR, LIST =
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
local CHARGE_KEPT_MS, OPERATION_KEPT_MS, REPORT_KEPT_MS = 60000, 600000, 2000
-- Longer than any override.
local LONGEST_MS = 4000 * 86400000
local LISTED = 16

local format_key, batch = KEYS[1], ARGV[1]
local prefix = format_key:sub(1, -#"format" - 1)
local time = call("TIME")
-- The tests bring a clock of their own, and a grace that keeps the store's from ending their keys.
local now, grace_ms = tonumber(ARGV[3]) or time[1] * 1000 + math.floor(time[2] / 1000), ARGV[3] and 3600000 or 0

-- What has been read, and is `false` if it is not there; and for each key to write, until when.
local values, expiries = {}, {}
local known, controlled, latencies = {}, {}, {}

---@param key string
---@return string|false
local function get(key)
    if values[key] == nil then
        values[key] = call("GET", key)
    end
    return values[key]
end

---@param key string
---@param value string
---@param expiry integer
local function set(key, value, expiry)
    values[key], expiries[key] = value, expiry
end

---@param record ratelimitly.store.Record
---@return integer expiry of what is left
local function drop_expired(record)
    local bucket, quota, marks, override = rules.expiries(record)
    record.bucket, record.quota = bucket > now and record.bucket or nil, quota > now and record.quota or nil
    record.marks, record.override = marks > now and record.marks or nil, override > now and record.override or nil
    return max(bucket, quota, marks, override)
end

---@param id string
---@return ratelimitly.store.Record
local function record_of(id)
    if not known[id] then
        known[id] = records.read(get(prefix .. "b:" .. id) or "")
        drop_expired(known[id])
    end
    return known[id]
end

---As an answer has it.
---@param id string
---@return string
local function snapshot(id)
    local bytes = get(prefix .. "b:" .. id) or ""
    return pack("<I2", #bytes) .. bytes
end

---@param entry ratelimitly.store.Record
---@param id string
local function save(entry, id)
    local record = record_of(id)
    rules.save(entry, record)
    local expiry = drop_expired(record)
    set(prefix .. "b:" .. id, records.write(record), expiry)
    if entry.marks or entry.override then
        controlled[id] = max(record.marks and record.marks.banned or 0, record.override and record.override.stop or 0)
    end
end

---@param at integer
---@return ratelimitly.store.Resource, integer
local function read_resource(at)
    local id, limit, window, tokens, ban, kind, next = unpack("<c32I4I4I4I4B", batch, at)
    local resource = { id = id, limit = limit, window = window, tokens = tokens, ban = ban, is_by_id = kind == 2 }
    if kind == 1 then
        local first, second, third
        first, second, third, resource.start, next = unpack("<I4I4I4I4", batch, next)
        resource.bounds = { first, second, third }
    end
    return resource, next
end

---A tracker is its samples, newest first.
---@param tracker string
---@param max_samples integer
---@param min_samples integer
---@return integer
local function latency_of(tracker, max_samples, min_samples)
    local samples, count, least = get(prefix .. "t:" .. tracker) or "", 0, math.huge
    for at = 1, #samples, 12 do
        local expiry, latency = unpack("<dI4", samples, at)
        if expiry <= now then
            break
        elseif count < max_samples and latency < least then
            least = latency
        end
        count = count + 1
    end
    return (least == math.huge or count < min_samples) and 0 or least
end

---@param resources ratelimitly.store.Resource[]
---@param may_grant boolean
---@return boolean fits
local function charge(resources, may_grant)
    local entries, wanted, taken, fits = {}, {}, {}, true
    for i, resource in ipairs(resources) do
        local id = resource.id
        entries[i], wanted[i] = rules.load(record_of(id), resource, now), (taken[id] or 0) + resource.tokens
        if rules.lacks(entries[i], wanted[i], now) then
            fits = false
        else
            taken[id] = wanted[i]
        end
    end
    for i = #resources, 1, -1 do
        local entry, id, ban = entries[i], resources[i].id, resources[i].ban
        if not (fits and may_grant) then
            if ban > 0 and rules.lacks(entry, max(wanted[i], 1), now) and rules.ban(entry, ban, now) then
                save(entry, id)
            end
        elseif taken[id] > 0 then
            rules.spend(entry, taken[id], now)
            save(entry, id)
            taken[id] = 0
        end
    end
    return fits
end

---@class ratelimitly.store.Job
---@field kind integer
---@field id string of the request
---@field arrived integer
---@field sent integer
---@field ttl integer
---@field operation string
---@field resources ratelimitly.store.Resource[]
---@field latencies string
---@field guards_pass boolean

---@param job ratelimitly.store.Job
---@param verdict string
---@return string
local function answer(job, verdict)
    local text = verdict .. pack("<d", now) .. job.latencies
    for _, resource in ipairs(job.resources) do
        text = text .. snapshot(resource.id)
    end
    return text
end

---@param job ratelimitly.store.Job
---@return string
local function respond(job)
    local key, receipt_key = prefix .. "r:" .. job.id, job.kind == CHARGE and prefix .. "c:" .. job.operation
    local earlier, receipt = get(key), receipt_key and get(receipt_key)
    if earlier and unpack("<d", earlier) > job.arrived then
        return "R" .. earlier:sub(9)
    elseif receipt then
        local at, is_cancelled = unpack("<dB", receipt)
        return is_cancelled == 1 and "L" or answer(job, "P") .. pack("<d", at)
    end
    local text, is_late = answer(job, ""), job.ttl > 0 and now - job.arrived >= job.ttl
    local fits = charge(job.resources, job.guards_pass and not is_late) and job.guards_pass
    if fits and is_late then
        set(key, pack("<d", job.arrived + job.ttl) .. "L", job.arrived + 2 * job.ttl)
        return "L"
    elseif fits and receipt_key then
        set(receipt_key, pack("<dB", now, 0), now + CHARGE_KEPT_MS)
    end
    text = (fits and "G" or "D") .. text
    set(key, pack("<d", now + job.ttl) .. text, now + 2 * job.ttl)
    return text
end

---@param job ratelimitly.store.Job
local function cancel(job)
    local key = prefix .. "c:" .. job.operation
    local at, is_cancelled = unpack("<dB", get(key) or pack("<dB", 0, 0))
    if is_cancelled == 1 then
        return
    end
    set(key, pack("<dB", now, 1), now + CHARGE_KEPT_MS)
    for _, resource in ipairs(at > 0 and job.resources or {}) do
        if resource.bounds then
            local start, stop = rules.period_at(resource.bounds, at)
            resource.bounds = { start or 0, stop or 0, stop or 0 }
        end
        local entry = rules.load(record_of(resource.id), resource, now)
        if entry.bucket or entry.quota then
            rules.refund(entry, resource.tokens)
            save(entry, resource.id)
        end
    end
end

---@param kind integer
---@param resource ratelimitly.store.Resource
---@param number integer a refund's generation, or -1
---@param override ratelimitly.store.Override?
---@return boolean is_done false if it must leave no receipt
local function apply(kind, resource, number, override)
    local record = record_of(resource.id)
    local quota, bucket = resource.is_by_id and record.quota, resource.is_by_id and record.bucket
    if quota then
        resource.limit, resource.bounds, resource.start =
            quota.limit, { quota.start, quota.stop, quota.stop }, quota.start
    elseif bucket then
        resource.limit, resource.window = bucket.limit, bucket.window
    end
    local entry = rules.load(record, resource, now)
    local is_counted, has_changed = (entry.bucket or entry.quota) ~= nil, false
    if kind == SPEND and resource.bounds and now < resource.start * 1000 or kind == GRANT and not is_counted then
        return false
    elseif kind == SPEND and is_counted then
        has_changed = true
        rules.spend(entry, resource.tokens, now)
    elseif kind == REFUND and is_counted then
        has_changed = number < 0 or (rules.generation(entry) or number) == number
        rules.refund(entry, resource.tokens)
    elseif kind == RESET then
        has_changed = rules.reset(entry, now)
    elseif kind == GRANT then
        has_changed = true
        rules.grant(entry, resource.tokens, now)
    elseif override then
        has_changed = override.effect ~= rules.RATE or override.limit > 0 and override.window > 0
        rules.set_override(entry, override, now)
    elseif kind == CLEAR and entry.override then
        has_changed, entry.override = true, nil
        rules.keep_marks(entry, now)
    end
    if has_changed then
        save(entry, resource.id)
    end
    return true
end

---@param after string an ID, or nothing
---@return string
local function list(after)
    local text, ids = "N" .. pack("<d", now), nil
    repeat
        ids = call("ZRANGEBYLEX", prefix .. "listed", "(" .. after, "+", "LIMIT", 0, LISTED)
        local size = #text
        for _, id in ipairs(ids) do
            local record = record_of(id)
            after = id
            if record.override or record.marks and now < record.marks.banned then
                text = text .. id .. snapshot(id)
            end
        end
    until #ids < LISTED or #text > size
    return text
end

local format = get(format_key)
local version, store_id, born = (format or ""):match("^(%d+) (%x+) (%d+)$")
if not format then
    store_id, born = ARGV[2], now
    set(format_key, ("%d %s %.0f"):format(FORMAT, store_id, now), now + LONGEST_MS)
elseif tonumber(version) ~= FORMAT then
    return redis.error_reply("FORMAT " .. format:match("^%d*"))
end

local answers, at = {}, 1
while at <= #batch do
    local job, count = { resources = {}, latencies = "", guards_pass = true }, nil
    job.kind, job.id, job.arrived, job.sent, job.ttl, count, at = unpack("<Bc32ddI4B", batch, at)
    local kind, text = job.kind, "N"
    if kind == REPORT then
        -- Each copy is sent it.
        local key = prefix .. "r:" .. job.id
        local is_new = not get(key)
        set(key, pack("<d", 0), now + REPORT_KEPT_MS)
        for _ = 1, count do
            local tracker, ttl, latency, room
            tracker, ttl, latency, room, at = unpack("<c32I4I4I4", batch, at)
            if is_new then
                local samples = (get(prefix .. "t:" .. tracker) or ""):sub(1, 12 * (room - 1))
                set(prefix .. "t:" .. tracker, pack("<dI4", job.arrived + ttl, latency) .. samples, job.arrived + ttl)
                latencies[tracker] = nil
            end
        end
    else
        for _ = 1, count do
            local tracker, max_samples, min_samples, threshold
            tracker, max_samples, min_samples, threshold, at = unpack("<c32I4I4I4", batch, at)
            latencies[tracker] = latencies[tracker] or latency_of(tracker, max_samples, min_samples)
            job.latencies, job.guards_pass =
                job.latencies .. pack("<I4", latencies[tracker]), job.guards_pass and latencies[tracker] < threshold
        end
        count, at = unpack("B", batch, at)
        for i = 1, count do
            job.resources[i], at = read_resource(at)
        end
        local number, effect, limit, window, note
        if kind ~= PLAIN then
            job.operation, number, effect, limit, window, note, at = unpack("<c32dBI4I4I2c0", batch, at)
        end
        if kind == PLAIN or kind == CHARGE then
            text = respond(job)
        elseif kind == CANCEL then
            cancel(job)
        elseif kind == LIST then
            text = list(note)
        else
            local key = prefix .. "o:" .. job.operation
            local verdict = kind ~= READ and (get(key) and "P" or job.sent < tonumber(born) and "W") or "N"
            local override = kind == OVERRIDE
                    and { stop = now + max(number, 1), effect = effect, limit = limit, window = window, note = note }
                or nil
            text = answer(job, verdict)
            if verdict == "N" and kind ~= READ and apply(kind, job.resources[1], number, override) then
                set(key, "", now + OPERATION_KEPT_MS)
            end
        end
    end
    answers[#answers + 1] = text
end

-- A call with nothing to write must still find out that it has come to a replica.
if batch == "" then
    set(format_key, values[format_key], now + LONGEST_MS)
end
for key, expiry in pairs(expiries) do
    -- Once a script has written anything, even a deletion, a full store lets it go on.
    call("SET", key, values[key], "PX", ("%.0f"):format(math.min(max(expiry - now, 1) + grace_ms, LONGEST_MS)))
end
for id, expiry in pairs(controlled) do
    if expiry > now then
        for _, ended in ipairs(call("ZRANGEBYSCORE", prefix .. "ends", 0, ("%.0f"):format(now), "LIMIT", 0, 2)) do
            call("ZREM", prefix .. "ends", ended)
            call("ZREM", prefix .. "listed", ended)
        end
        call("ZADD", prefix .. "ends", ("%.0f"):format(expiry), id)
        call("ZADD", prefix .. "listed", 0, id)
        call("PEXPIRE", prefix .. "ends", ("%.0f"):format(LONGEST_MS))
        call("PEXPIRE", prefix .. "listed", ("%.0f"):format(LONGEST_MS))
    end
end
return { now, store_id, answers }
