-- Finds the requests that held a reservation and ended without `log()`, which would lock their clients out.
--
-- lua-resty-core keeps a request's `ngx.ctx` in a table of its own until the request has ended, even
-- across an internal redirect.

local ffi = require("ffi")
local get_request = require("resty.core.base").get_request
local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")

local ngx = ngx

ffi.cdef('int ratelimitly_ctx_index(void *, int *, int *) asm("ngx_http_lua_ffi_get_ctx_ref");')

-- Seconds between looks, and the more that each watched request adds.
local PAUSE, PAUSE_FOR_EACH = 0.005, 0.00001
-- So few are also looked at before each decision.
local FEW = 32

---@type { ctx: table, index: integer, handle: ratelimitly.core.ConfigHandle, state: string }[]
local watched = {}
local next_look = 0

local _M = {}

local function look()
    local contexts = debug.getregistry().ngx_lua_ctx_tables
    for i = #watched, 1, -1 do
        local request = watched[i]
        if contexts[request.index] ~= request.ctx then
            watched[i] = watched[#watched]
            watched[#watched] = nil
            if request.handle.abandon(request.state) then
                log.problem("missing_log", native.causes.missing_log.text)
            end
        end
    end
end

---Watches the request at hand.
---@param handle ratelimitly.core.ConfigHandle
---@param state string which names its reservations
function _M.watch(handle, state)
    local ctx = ngx.ctx
    local index = ffi.C.ratelimitly_ctx_index(get_request(), nil, nil)
    watched[#watched + 1] = { ctx = ctx, index = index, handle = handle, state = state }
end

---@return boolean
function _M.is_watching()
    return watched[1] ~= nil
end

function _M.before_deciding()
    if watched[1] and not watched[FEW + 1] then
        look()
    end
end

---Looks if it is time to.
---@return number? seconds until it is to be called again; absent while nothing is watched
function _M.review()
    if not watched[1] then
        return nil
    end
    local now, pause = native.clock(), PAUSE + PAUSE_FOR_EACH * #watched
    if now >= next_look then
        next_look = now + pause
        look()
    end
    return pause
end

return _M
