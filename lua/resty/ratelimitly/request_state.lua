-- Where a request keeps its state between scopes: in a variable, which an internal redirect leaves as
-- it is, unlike `ngx.ctx`. All but its first three bytes are for the core alone.

local var = ngx.var

local EMPTY = "-"
-- Not empty, because `$ratelimitly_outcome` is derived from whether there is a state.
local CLOSED = "\0\0\0"

local _M = {}

---@return string? state absent while it is empty
function _M.read()
    local state = var.ratelimitly
    return state ~= EMPTY and state or nil
end

---@param state string
function _M.write(state)
    var.ratelimitly = state
end

---Leaves nothing for a second `log()` to do.
function _M.close()
    var.ratelimitly = CLOSED
end

---@param state string
---@return integer index in the configuration's `completions`, or 0 if the request's end needs no work
function _M.completion(state)
    local low, middle, high = state:byte(1, 3)
    return low + 256 * (middle + 256 * high)
end

return _M
