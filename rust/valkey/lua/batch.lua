-- Decides a batch of datagrams. batch.rs writes it, and docs/high-availability.md lists the keys.
--
-- Its keys are `format`, `none`, and then each record that a job names. Its arguments are the jobs, an ID for
-- a store that has none, a test's clock, the jobs' longest TTL, and then each request ID that a job names.
--
-- A store runs a module anew in each call that requires it, so those that few jobs need are required late.

local keys = require("keys")

local FORMAT = "1"
local REPORT, PLAIN, CHARGE, CANCEL, OVERRIDE, LIST = 0, 1, 2, 3, 9, 11

---@class ratelimitly.store.Job
---@field kind integer
---@field place integer of its ID among the request IDs
---@field arrived integer
---@field ttl integer
---@field operation string? its ID
---@field sent integer? for an operation
---@field resources ratelimitly.store.Resource[]
---@field latencies string
---@field guards_pass boolean

---@class ratelimitly.store.Resource
---@field place integer of its record in KEYS
---@field limit integer
---@field window integer
---@field tokens integer
---@field ban integer
---@field bounds integer[]? for a quota: the three bounds of its two periods
---@field start integer? that of the one which its sender takes to be current
---@field is_by_id boolean

local unpack, now, batch, at = struct.unpack, keys.now, ARGV[1], 1

local format = keys.format or ("%s %s %d"):format(FORMAT, ARGV[2], now)
local version, store_id, born = format:match("^(%d+) (%x+) (%d+)$")
if version ~= FORMAT then
    return redis.error_reply("FORMAT " .. format:match("^%d*"))
elseif batch == "" or not keys.format then
    keys.set("format", format, math.huge)
end
if batch == "" then
    -- A call with nothing to decide must fail where others would, as on a replica or in a full store.
    keys.write()
    require("listed").tidy()
    return { now, store_id, {} }
end

local charges = require("charges")
local replies = require("replies")

---@return ratelimitly.store.Resource
local function read_resource()
    local place, limit, window, tokens, ban, kind
    place, limit, window, tokens, ban, kind, at = unpack("<I2I4I4I4I4B", batch, at)
    local resource = { place = place, limit = limit, window = window, tokens = tokens, ban = ban, is_by_id = kind == 2 }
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
    local is_new = not replies.known[job.place]
    for _ = 1, samples do
        local tracker, ttl, latency, room
        tracker, ttl, latency, room, at = unpack("<c32I4I4I4", batch, at)
        if is_new then
            require("trackers").record(tracker, job.arrived + ttl, latency, room)
        end
    end
    return replies.remember(job.place, "N" .. struct.pack("<d", 0))
end

---@param job ratelimitly.store.Job
---@param guards integer
---@param resources integer
local function read_blocks(job, guards, resources)
    job.resources, job.latencies, job.guards_pass, job.operation = {}, "", true, nil
    for _ = 1, guards do
        local tracker, max_samples, min_samples, threshold
        tracker, max_samples, min_samples, threshold, at = unpack("<c32I4I4I4", batch, at)
        local latency = require("trackers").latency(tracker, max_samples, min_samples)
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
    job.operation, job.sent, number, effect, limit, window, text, at = unpack("<c32ddBI4I4I2c0", batch, at)
    if job.kind == CHARGE then
        return charges.one(job)
    elseif job.kind == CANCEL then
        require("operations").cancel(job)
        return "N"
    elseif job.kind == LIST then
        return require("listed").page(text)
    end
    local override = { stop = now + math.max(number, 1), effect = effect, limit = limit, window = window, note = text }
    return require("operations").operate(job, tonumber(born) or 0, number, job.kind == OVERRIDE and override or nil)
end

local answers, job = {}, {}
while at <= #batch do
    local count, trackers, resources
    count, job.place, job.kind, job.arrived, job.ttl, trackers, resources, at = unpack("<BI2BdI4BB", batch, at)
    if job.kind == REPORT then
        answers[#answers + 1] = report(job, trackers)
    else
        read_blocks(job, trackers, resources)
        if job.kind == PLAIN then
            charges.alike(job, count, answers)
        else
            answers[#answers + 1] = operation(job)
        end
    end
end
keys.write()
replies.write()
return { now, store_id, answers }
