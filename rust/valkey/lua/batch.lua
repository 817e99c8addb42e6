-- Decides a batch of datagrams. batch.rs writes it, and docs/high-availability.md lists the keys.
--
-- Its arguments are the jobs, an ID for a store that has none, a test's clock, the jobs' longest TTL,
-- and then the request ID of each.

local jobs = require("jobs")
local keys = require("keys")
local replies = require("replies")
local trackers = require("trackers")

local FORMAT = 1
local REPORT, PLAIN, CHARGE, CANCEL, OVERRIDE, LIST = 0, 1, 2, 3, 9, 11

local unpack, now, batch, at = struct.unpack, keys.now, ARGV[1], 1

local format = keys.get("format") or ("%d %s %d"):format(FORMAT, ARGV[2], now)
local version, store_id, born = format:match("^(%d+) (%x+) (%d+)$")
if tonumber(version) ~= FORMAT then
    return redis.error_reply("FORMAT " .. format:match("^%d*"))
elseif batch == "" or not keys.get("format") then
    -- A call with nothing to decide must fail where others would: on a replica, in a full store, and
    -- while a Cluster moves the slot, when it refuses to look for a key that it lacks.
    keys.get("none")
    keys.set("format", format, math.huge)
end

---@return ratelimitly.store.Resource
local function read_resource()
    local id, limit, window, tokens, ban, kind
    id, limit, window, tokens, ban, kind, at = unpack("<c32I4I4I4I4B", batch, at)
    local resource = { id = id, limit = limit, window = window, tokens = tokens, ban = ban, is_by_id = kind == 2 }
    if kind == 1 then
        local first, second, third
        first, second, third, resource.start, at = unpack("<I4I4I4I4", batch, at)
        resource.bounds = { first, second, third }
    end
    return resource
end

---@param job ratelimitly.store.Job
---@param samples integer
---@return string
local function report(job, samples)
    local is_new = not replies.get(job.id)
    for _ = 1, samples do
        local tracker, ttl, latency, room
        tracker, ttl, latency, room, at = unpack("<c32I4I4I4", batch, at)
        if is_new then
            trackers.record(tracker, job.arrived + ttl, latency, room)
        end
    end
    return replies.remember(job.id, "N" .. struct.pack("<d", 0))
end

---@param job ratelimitly.store.Job
---@param guards integer
---@param resources integer
local function read_blocks(job, guards, resources)
    job.resources, job.latencies, job.guards_pass, job.operation = {}, "", true, nil
    for _ = 1, guards do
        local tracker, max_samples, min_samples, threshold
        tracker, max_samples, min_samples, threshold, at = unpack("<c32I4I4I4", batch, at)
        local latency = trackers.latency(tracker, max_samples, min_samples)
        job.latencies = job.latencies .. struct.pack("<I4", latency)
        job.guards_pass = job.guards_pass and latency < threshold
    end
    for i = 1, resources do
        job.resources[i] = read_resource()
    end
end

---@param job ratelimitly.store.Job
---@return string
local function operation(job)
    local number, effect, limit, window, text
    job.operation, number, effect, limit, window, text, at = unpack("<c32dBI4I4I2c0", batch, at)
    if job.kind == CHARGE then
        return jobs.charge(job)
    elseif job.kind == CANCEL then
        jobs.cancel(job)
        return "N"
    elseif job.kind == LIST then
        return jobs.list(text)
    end
    local override = { stop = now + math.max(number, 1), effect = effect, limit = limit, window = window, note = text }
    return jobs.operate(job, tonumber(born) or 0, number, job.kind == OVERRIDE and override or nil)
end

local answers, job = {}, {}
if batch ~= "" then
    replies.read()
end
while at <= #batch do
    local index = #answers + 1
    local count, trackers_named, resources
    job.id = ARGV[index + 4]
    count, job.kind, job.arrived, job.sent, job.ttl, trackers_named, resources, at = unpack("<BBddI4BB", batch, at)
    if job.kind == REPORT then
        answers[index] = report(job, trackers_named)
    else
        read_blocks(job, trackers_named, resources)
        if job.kind == PLAIN then
            jobs.charge_alike(job, count, answers)
        else
            answers[index] = operation(job)
        end
    end
end
keys.write()
replies.write()
if batch == "" then
    keys.unlist_ended()
end
return { now, store_id, answers }
