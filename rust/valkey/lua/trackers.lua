-- The rule of rust/store/src/tracker.rs. A tracker is its samples, newest first: each an expiry and a latency.

local keys = require("keys")

local SAMPLE, SIZE = "<dI4", 12

-- By ID, as worked out since its latest sample.
local trackers, latencies = {}, {}

---@param id string
---@param expiry integer
---@param latency integer
---@param room integer
function trackers.record(id, expiry, latency, room)
    local older = (keys.get("t:" .. id) or ""):sub(1, SIZE * (room - 1))
    keys.set("t:" .. id, struct.pack(SAMPLE, expiry, latency) .. older, expiry)
    latencies[id] = nil
end

---@param id string
---@param max_samples integer
---@param min_samples integer
---@return integer
function trackers.latency(id, max_samples, min_samples)
    if latencies[id] then
        return latencies[id]
    end
    local samples, count, least = keys.get("t:" .. id) or "", 0, math.huge
    for at = 1, #samples, SIZE do
        local expiry, latency = struct.unpack(SAMPLE, samples, at)
        if expiry <= keys.now then
            break
        elseif count < max_samples and latency < least then
            least = latency
        end
        count = count + 1
    end
    latencies[id] = (least == math.huge or count < min_samples) and 0 or least
    return latencies[id]
end

return trackers
