-- The long way to a record, by all the rules: as an entry that is loaded, changed and saved.

local keys = require("keys")
local records = require("records")
local rules = require("rules")

local now = keys.now

local entries = {}

---@param resource ratelimitly.store.Resource
---@return ratelimitly.store.Record entry
function entries.load(resource)
    return rules.load(keys.record(resource.place), resource, now)
end

---@param entry ratelimitly.store.Record
---@param place integer
function entries.save(entry, place)
    local record = keys.record(place)
    keys.touch(place, (entry.marks or entry.override) ~= nil)
    rules.save(entry, record)
    records.age(record, now)
end

---@param resources ratelimitly.store.Resource[]
---@param may_grant boolean
---@return boolean fits
function entries.charge(resources, may_grant)
    local fits, loaded, wanted, taken = true, {}, {}, {}
    for i, resource in ipairs(resources) do
        local place = resource.place
        loaded[i], wanted[i] = entries.load(resource), (taken[place] or 0) + resource.tokens
        if rules.lacks(loaded[i], wanted[i], now) then
            fits = false
        else
            taken[place] = wanted[i]
        end
    end
    for i = #resources, 1, -1 do
        local entry, place, ban = loaded[i], resources[i].place, resources[i].ban
        if not (fits and may_grant) then
            if ban > 0 and rules.lacks(entry, math.max(wanted[i], 1), now) and rules.ban(entry, ban, now) then
                entries.save(entry, place)
            end
        elseif taken[place] > 0 then
            rules.spend(entry, taken[place], now)
            entries.save(entry, place)
            taken[place] = 0
        end
    end
    return fits
end

return entries
