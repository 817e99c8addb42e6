-- Recent answers by their request's ID, since every copy is sent each request. A key for each would cost
-- more than its decision, so those of one span of time share a hash, and a batch reads and writes them together.

local keys = require("keys")

-- A request may reach one copy a whole span later than another, whatever its TTL. Copies of two
-- releases share these hashes during an upgrade, so the span and the answers' bytes are a stored format.
local SPAN_MS = 2000
-- A hash outlives its use by this much, so that a batch can UNLINK it first. Redis frees one that
-- expires on its main thread, while all wait.
local SLACK_MS = 500
-- The arguments that come before the IDs.
local OTHERS = 4
local call, now = redis.call, keys.now
-- A request may come up to its TTL after the first, and then wait for as long again.
local span, earlier_spans = math.floor(now / SPAN_MS), math.ceil(2 * ARGV[4] / SPAN_MS)

---@param number integer
---@return string
local function key_of(number)
    return ("%sr:%d"):format(keys.prefix, number)
end

-- `known` is by the ID's place among the IDs, and `new` has IDs and answers in turn.
local key, new, size = key_of(span), {}, 0
local known = call("HMGET", key, unpack(ARGV, OTHERS + 1))
for number = span - 1, span - earlier_spans, -1 do
    local answers = call("HMGET", key_of(number), unpack(ARGV, OTHERS + 1))
    for place = 1, #answers do
        known[place] = known[place] or answers[place]
    end
end

---@param place integer
---@param answer string
---@return string answer
local function remember(place, answer)
    known[place], new[size + 1], new[size + 2], size = answer, ARGV[OTHERS + place], answer, size + 2
    return answer
end

local function write()
    if size == 0 then
        return
    end
    call("HSET", key, unpack(new))
    local used_until = (span + 1 + earlier_spans) * SPAN_MS
    -- This holds for a span's first batch, and for one with a longer TTL than those before it.
    if call("PTTL", key) < used_until - now then
        call("PEXPIRE", key, keys.life(used_until + SLACK_MS))
        local spent = key_of(span - earlier_spans - 1)
        if call("PTTL", spent) <= SLACK_MS then
            call("UNLINK", spent)
        end
    end
end

---@type { known: (string|false)[], remember: (fun(place: integer, answer: string): string), write: fun() }
return { known = known, remember = remember, write = write }
