-- The shared dict `ratelimitly`, written so that nothing in it is ever evicted: a counter that
-- vanished would look like a quiet day.

local log = require("resty.ratelimitly.log")

local dict = ngx.shared.ratelimitly

local _M = {}

---@param err string?
local function complain(err)
    if err == "no memory" then
        log.problem(
            "metrics",
            "new counters and health have no room; enlarge `lua_shared_dict ratelimitly` in ratelimitly-http.conf"
        )
    elseif err then
        log.problem("metrics", "the shared dict refuses an entry: " .. err)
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
        dict:incr(key, amount)
    else
        complain(err)
    end
end

---@param key string
---@param text string
---@param lifetime number? in seconds
function _M.set(key, text, lifetime)
    local _, err = dict:safe_set(key, text, lifetime)
    complain(err)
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
