-- What a cancellation, a final cost, a refund or a control does to the records, and its answer.

local charges = require("charges")
local entries = require("entries")
local keys = require("keys")
local rules = require("rules")

local now = keys.now

local SPEND, REFUND, READ, RESET, GRANT, CLEAR = 4, 5, 6, 7, 8, 10
local KEPT_MS = 600000

local operations = {}

---@param job ratelimitly.store.Job
function operations.cancel(job)
    local at, is_cancelled = charges.receipt(job)
    if is_cancelled then
        return
    end
    charges.keep_receipt(job, true)
    if not at then
        return
    end
    for _, resource in ipairs(job.resources) do
        if resource.bounds then
            local start, stop = rules.period_at(resource.bounds, at)
            resource.bounds = { start or 0, stop or 0, stop or 0 }
        end
        local entry = entries.load(resource)
        if entry.bucket or entry.quota then
            rules.refund(entry, resource.tokens)
            entries.save(entry, resource.place)
        end
    end
end

---@param kind integer
---@param resource ratelimitly.store.Resource
---@param number integer a refund's generation, or -1
---@param override ratelimitly.store.Override?
---@return boolean is_done false if it must leave no receipt
local function apply(kind, resource, number, override)
    local record = keys.record(resource.place)
    local quota, bucket = resource.is_by_id and record.quota, resource.is_by_id and record.bucket
    if quota then
        resource.limit, resource.bounds, resource.start =
            quota.limit, { quota.start, quota.stop, quota.stop }, quota.start
    elseif bucket then
        resource.limit, resource.window = bucket.limit, bucket.window
    end
    local entry = entries.load(resource)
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
        entries.save(entry, resource.place)
    end
    return true
end

---Any operation on one bucket.
---@param job ratelimitly.store.Job
---@param born integer when the store began to remember operations
---@param number integer a refund's generation, or -1
---@param override ratelimitly.store.Override?
---@return string
function operations.operate(job, born, number, override)
    local name, found = "o:" .. job.operation, charges.findings(job)
    local letter = job.kind ~= READ and (keys.get(name) and "P" or job.sent < born and "W") or "N"
    if letter == "N" and job.kind ~= READ and apply(job.kind, job.resources[1], number, override) then
        keys.set(name, "", now + KEPT_MS)
    end
    return letter .. found
end

return operations
