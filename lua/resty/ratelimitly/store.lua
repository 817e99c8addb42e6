-- The shared dict `ratelimitly`, written so that nothing in it is ever evicted: a counter that
-- vanished would look like a quiet day.

local log = require("resty.ratelimitly.log")

local dict = ngx.shared.ratelimitly

---The latest entry that could not be stored. The problem has ended once that one is.
---@type string?
local refused_key

-- A gateway may run the plugins without the snippet. Nothing else here may then be called.
local _M = { exists = dict ~= nil }

---@param key string
---@param err string?
local function note_result(key, err)
    if err == "no memory" then
        refused_key = key
        log.problem(
            "metrics",
            "new counters and health have no room; enlarge `lua_shared_dict ratelimitly` in ratelimitly-http.conf"
        )
    elseif err then
        refused_key = key
        log.problem("metrics", "the shared dict refuses an entry: " .. err)
    elseif key == refused_key then
        refused_key = nil
        log.recovered("metrics")
    end
end

---@param key string
---@param amount number
function _M.add(key, amount)
    if amount == 0 or dict:incr(key, amount) then
        return
    end
    local _, err = dict:safe_add(key, amount)
    if err == "exists" then
        _, err = dict:incr(key, amount)
    end
    note_result(key, err)
end

---@param key string
---@param text string
---@param lifetime number? in seconds
function _M.set(key, text, lifetime)
    local _, err = dict:safe_set(key, text, lifetime)
    note_result(key, err)
end

---@param key string
---@return any
function _M.get(key)
    return (dict:get(key))
end

---@return string[] sorted
function _M.keys()
    local keys = dict:get_keys(0)
    table.sort(keys)
    return keys
end

return _M
