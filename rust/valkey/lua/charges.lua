-- What a request does to the records, and its answer, which answers.rs describes.

local buckets = require("buckets")
local keys = require("keys")
local records = require("records")
local replies = require("replies")

local pack, char, now = struct.pack, string.char, keys.now
local NOW = pack("<d", now)

-- Every request of a quota leaves a key for its charge, so those are kept for less long than other operations'.
local KEPT_MS = 60000
local RECEIPT = "<dB"

local charges = {}

---@param job ratelimitly.store.Job
---@return integer? at when its operation was charged or cancelled, if it was
---@return boolean? is_cancelled
function charges.receipt(job)
    local bytes = job.operation and keys.get("c:" .. job.operation)
    if bytes then
        local at, is_cancelled = struct.unpack(RECEIPT, bytes)
        return at, is_cancelled == 1
    end
end

---@param job ratelimitly.store.Job
---@param is_cancelled boolean
function charges.keep_receipt(job, is_cancelled)
    keys.set("c:" .. job.operation, pack(RECEIPT, now, is_cancelled and 1 or 0), now + KEPT_MS)
end

---An answer, but for its letter.
---@param job ratelimitly.store.Job
---@return string
function charges.findings(job)
    local text, resources = NOW .. job.latencies, job.resources
    for i = 1, #resources do
        text = text .. records.write_sized(keys.record(resources[i].place))
    end
    return text
end

---The short way for buckets that have nothing but a rate, which most requests take.
---@param resources ratelimitly.store.Resource[]
---@param may_grant boolean
---@param times integer how many requests ask for these
---@return boolean? fits nil if it is not the way for these
local function charge_plain(resources, may_grant, times)
    local taken, fits = 0, true ---@type integer, boolean?
    -- It goes on past one that does not fit, since a later one may need the long way to start a ban.
    for i = 1, #resources do
        local resource = resources[i]
        local record, tokens = keys.record(resource.place), resource.tokens * times
        local bucket = record.bucket or buckets.new(resource.limit, resource.window, 0, now)
        if record.marks or record.override or resource.bounds or resource.ban > 0 or tokens == 0 then
            fits = nil
            break
        elseif fits and bucket and buckets.used(bucket) + tokens <= bucket.limit then
            record.bucket, bucket.tokens, taken = bucket, bucket.tokens + tokens, i
        else
            fits = false
        end
    end
    for i = 1, taken do
        if fits and may_grant then
            keys.touch(resources[i].place)
        else
            local record = keys.record(resources[i].place)
            buckets.take(record.bucket, -resources[i].tokens * times)
            records.age(record, now)
        end
    end
    return fits
end

---@param job ratelimitly.store.Job
---@return string
function charges.one(job)
    local earlier = replies.known[job.place]
    -- One that was too late and comes again after its TTL shows a sender that waits.
    if earlier and (earlier:sub(1, 1) ~= "L" or struct.unpack("<d", earlier, 2) + job.ttl > job.arrived) then
        return "R" .. earlier
    end
    local found, at, is_cancelled = charges.findings(job), charges.receipt(job)
    if at then
        return is_cancelled and "L" or "P" .. found .. pack("<d", at)
    end
    local is_late = now - job.arrived >= job.ttl
    local may_grant = job.guards_pass and not is_late
    local fits = charge_plain(job.resources, may_grant, 1)
    if fits == nil then
        fits = require("entries").charge(job.resources, may_grant)
    end
    fits = fits and job.guards_pass
    if fits and is_late then
        return replies.remember(job.place, "L" .. pack("<d", job.arrived))
    elseif fits and job.operation then
        charges.keep_receipt(job, false)
    end
    return replies.remember(job.place, (fits and "G" or "D") .. found)
end

---Plain requests that differ only in their IDs. If all are new and all fit, they are charged as one.
---@param job ratelimitly.store.Job
---@param count integer
---@param answers string[] to which theirs are added
function charges.alike(job, count, answers)
    local first, last, known, remember = job.place, job.place + count - 1, replies.known, replies.remember
    local may_grant = count > 1 and job.guards_pass and now - job.arrived < job.ttl
    for place = first, last do
        may_grant = may_grant and not known[place]
    end
    local found = may_grant and charges.findings(job)
    if found and charge_plain(job.resources, true, count) then
        for place = first, last do
            remember(place, "G" .. found .. char(place - first))
        end
        answers[#answers + 1] = "A" .. found .. char(count)
        return
    end
    for place = first, last do
        job.place = place
        answers[#answers + 1] = charges.one(job)
    end
end

return charges
