-- What each kind of job does to the records, and its answer, which batch.rs describes.

local keys = require("keys")
local records = require("records")
local replies = require("replies")
local rules = require("rules")

local pack, unpack, char, max, now = struct.pack, struct.unpack, string.char, math.max, keys.now

local SPEND, REFUND, READ, RESET, GRANT, CLEAR = 4, 5, 6, 7, 8, 10
-- Every request of a quota leaves a key for its charge, so those are kept for less long.
local CHARGE_KEPT_MS, OPERATION_KEPT_MS = 60000, 600000
local LISTED = 16
local NOW = pack("<d", now)

---@class ratelimitly.store.Job
---@field kind integer
---@field id string of the request
---@field arrived integer
---@field sent integer
---@field ttl integer
---@field operation string? its ID
---@field resources ratelimitly.store.Resource[]
---@field latencies string
---@field guards_pass boolean

local jobs = {}

---An answer, but for its letter.
---@param job ratelimitly.store.Job
---@return string
local function findings(job)
    local text, resources = NOW .. job.latencies, job.resources
    for i = 1, #resources do
        text = text .. records.write_sized(keys.record(resources[i].id))
    end
    return text
end

---The short way for buckets that have nothing but a rate, which most requests take.
---@param resources ratelimitly.store.Resource[]
---@param may_grant boolean
---@param times integer how many requests ask for these
---@return boolean? fits nil if it is not the way for these
local function charge_plain(resources, may_grant, times)
    for i = 1, #resources do
        if not rules.is_plain(keys.record(resources[i].id), resources[i]) then
            return nil
        end
    end
    local taken = 0
    while taken < #resources do
        local resource = resources[taken + 1]
        if not rules.take_plain(keys.record(resource.id), resource, resource.tokens * times, now) then
            break
        end
        taken = taken + 1
    end
    local fits = taken == #resources
    for i = 1, taken do
        if fits and may_grant then
            keys.touch(resources[i].id)
        else
            rules.return_plain(keys.record(resources[i].id), resources[i].tokens * times)
        end
    end
    return fits
end

---@param resources ratelimitly.store.Resource[]
---@param may_grant boolean
---@return boolean fits
local function charge(resources, may_grant)
    local fits = charge_plain(resources, may_grant, 1)
    if fits ~= nil then
        return fits
    end
    fits = true
    local entries, wanted, taken = {}, {}, {}
    for i, resource in ipairs(resources) do
        local id = resource.id
        entries[i], wanted[i] = rules.load(keys.record(id), resource, now), (taken[id] or 0) + resource.tokens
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
                keys.save(entry, id)
            end
        elseif taken[id] > 0 then
            rules.spend(entry, taken[id], now)
            keys.save(entry, id)
            taken[id] = 0
        end
    end
    return fits
end

---@param job ratelimitly.store.Job
---@return string
function jobs.charge(job)
    local earlier, receipt_name = replies.get(job.id), job.operation and "c:" .. job.operation
    local receipt = receipt_name and keys.get(receipt_name)
    -- One that was too late and comes again after its TTL shows a sender that waits.
    if earlier and (earlier:sub(1, 1) ~= "L" or unpack("<d", earlier, 2) + job.ttl > job.arrived) then
        return "R" .. earlier
    elseif receipt then
        local at, is_cancelled = unpack("<dB", receipt)
        return is_cancelled == 1 and "L" or "P" .. findings(job) .. pack("<d", at)
    end
    local found, is_late = findings(job), now - job.arrived >= job.ttl
    local fits = charge(job.resources, job.guards_pass and not is_late) and job.guards_pass
    if fits and is_late then
        return replies.remember(job.id, "L" .. pack("<d", job.arrived))
    elseif fits and receipt_name then
        keys.set(receipt_name, NOW .. "\0", now + CHARGE_KEPT_MS)
    end
    return replies.remember(job.id, (fits and "G" or "D") .. found)
end

---Plain requests that differ only in their IDs. If all are new and all fit, they are charged as one.
---@param job ratelimitly.store.Job
---@param count integer
---@param answers string[] to which theirs are added
function jobs.charge_alike(job, count, answers)
    local first, last = #answers + 1, #answers + count
    local may_grant = count > 1 and job.guards_pass and now - job.arrived < job.ttl
    local grant = may_grant and replies.are_new(first, last) and "G" .. findings(job)
    if grant and charge_plain(job.resources, true, count) then
        for i = first, last do
            answers[i] = replies.remember(ARGV[i + 4], grant .. char(i - first))
        end
        return
    end
    for i = first, last do
        job.id = ARGV[i + 4]
        answers[i] = jobs.charge(job)
    end
end

---@param job ratelimitly.store.Job
function jobs.cancel(job)
    local name = "c:" .. job.operation
    local at, is_cancelled = unpack("<dB", keys.get(name) or pack("<dB", 0, 0))
    if is_cancelled == 1 then
        return
    end
    keys.set(name, NOW .. "\1", now + CHARGE_KEPT_MS)
    for _, resource in ipairs(at > 0 and job.resources or {}) do
        if resource.bounds then
            local start, stop = rules.period_at(resource.bounds, at)
            resource.bounds = { start or 0, stop or 0, stop or 0 }
        end
        local entry = rules.load(keys.record(resource.id), resource, now)
        if entry.bucket or entry.quota then
            rules.refund(entry, resource.tokens)
            keys.save(entry, resource.id)
        end
    end
end

---@param kind integer
---@param resource ratelimitly.store.Resource
---@param number integer a refund's generation, or -1
---@param override ratelimitly.store.Override?
---@return boolean is_done false if it must leave no receipt
local function apply(kind, resource, number, override)
    local record = keys.record(resource.id)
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
        keys.save(entry, resource.id)
    end
    return true
end

---Any operation on one bucket.
---@param job ratelimitly.store.Job
---@param born integer when the store began to remember operations
---@param number integer a refund's generation, or -1
---@param override ratelimitly.store.Override?
---@return string
function jobs.operate(job, born, number, override)
    local name, found = "o:" .. job.operation, findings(job)
    local letter = job.kind ~= READ and (keys.get(name) and "P" or job.sent < born and "W") or "N"
    if letter == "N" and job.kind ~= READ and apply(job.kind, job.resources[1], number, override) then
        keys.set(name, "", now + OPERATION_KEPT_MS)
    end
    return letter .. found
end

---@param after string an ID, or nothing
---@return string
function jobs.list(after)
    -- Passing over a flood of bans that have ended would hold up the store.
    if not keys.unlist_ended() then
        return "W" .. NOW
    end
    local text = "N" .. NOW
    repeat
        local ids = redis.call("ZRANGEBYLEX", keys.prefix .. "listed", "(" .. after, "+", "LIMIT", 0, LISTED)
        local size = #text
        for _, id in ipairs(ids) do
            local record = keys.record(id)
            after = id
            if record.override or record.marks and now < record.marks.banned then
                text = text .. id .. records.write_sized(record)
            end
        end
    until #ids < LISTED or #text > size
    return text
end

return jobs
