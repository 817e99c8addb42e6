-- Recent answers by their request's ID, since every copy is sent each request. A key for each would cost
-- more than its decision, so those of half a second share a hash, and a batch reads and writes them together.

local keys = require("keys")

local SPAN_MS = 500
local call, now, longest_ttl = redis.call, keys.now, tonumber(ARGV[4])
local span = math.floor(now / SPAN_MS)

-- `known` is by ID, and `new` has IDs and answers in turn.
local replies, known, new = {}, {}, {}

---@param number integer
---@return string
local function key_of(number)
    return ("%sr:%d"):format(keys.prefix, number)
end

-- A request may come up to its TTL after the first, and then wait for as long again.
function replies.read()
    for number = math.floor((now - 2 * longest_ttl) / SPAN_MS), span do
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

---@param id string
---@param answer string
---@return string answer
function replies.remember(id, answer)
    local size = #new
    known[id], new[size + 1], new[size + 2] = answer, id, answer
    return answer
end

function replies.write()
    local key, life = key_of(span), keys.life(now + SPAN_MS + 2 * longest_ttl)
    if new[1] then
        call("HSET", key, unpack(new))
        if call("PTTL", key) < tonumber(life) - SPAN_MS then
            call("PEXPIRE", key, life)
        end
    end
end

return replies
