-- Recent answers by their request's ID, since every copy is sent each request. A key for each would cost
-- more than its decision, so those of one second share a hash, and a batch reads and writes them together.

local keys = require("keys")

local SPAN_MS = 1000
local call, now = redis.call, keys.now
-- A request may come up to its TTL after the first, and then wait for as long again. It may also
-- reach one copy much later than another, whatever its TTL.
local span, kept_ms = math.floor(now / SPAN_MS), math.max(2 * tonumber(ARGV[4]), 2000)

-- `known` is by ID, and `new` has IDs and answers in turn.
local replies, known, new = {}, {}, {}

---@param number integer
---@return string
local function key_of(number)
    return ("%sr:%d"):format(keys.prefix, number)
end

function replies.read()
    for number = math.floor((now - kept_ms) / SPAN_MS), span do
        local answers = call("HMGET", key_of(number), unpack(ARGV, 5))
        for i = 1, #answers do
            if answers[i] then
                known[ARGV[i + 4]] = answers[i]
            end
        end
    end
end

---@param id string
---@return string?
function replies.get(id)
    return known[id]
end

---Whether none of the batch's requests from `first` to `last` has been answered.
---@param first integer
---@param last integer
---@return boolean
function replies.are_new(first, last)
    for i = first + 4, last + 4 do
        if known[ARGV[i]] then
            return false
        end
    end
    return true
end

---@param id string
---@param answer string
---@return string answer
function replies.remember(id, answer)
    local size = #new
    known[id], new[size + 1], new[size + 2] = answer, id, answer
    return answer
end

function replies.write()
    local key, life = key_of(span), keys.life(now + SPAN_MS + kept_ms)
    if new[1] then
        call("HSET", key, unpack(new))
        if call("PTTL", key) < tonumber(life) - SPAN_MS then
            call("PEXPIRE", key, life)
        end
    end
end

return replies
