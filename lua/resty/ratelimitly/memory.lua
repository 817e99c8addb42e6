-- Gives the core its host memory, when the package is loaded.
--
-- The master maps it. A worker that loads the package only after the fork, as in APISIX, can share
-- nothing but what nginx has mapped, so it takes the memory of a dict in which nothing is ever stored.

local ffi = require("ffi")

local ngx = ngx

-- nginx does not let `http` and `stream` declare dicts of the same name. Kong adds this prefix by itself.
local dict = ngx.shared.ratelimitly or ngx.shared.stream_ratelimitly_local

-- A dict's first member points at its ngx_shm_zone_t, whose first members are only read.
local zone_pointer = ffi.typeof("struct { void *data; uintptr_t address; size_t size; } **")

local _M = {}

---How to give the workers a memory to share.
_M.ADVICE = "require this package in init_by_lua, or add "
    .. (
        ngx.config.subsystem == "stream" and "`lua_shared_dict stream_ratelimitly_local 32m;` to the stream block"
        or "`include ratelimitly-http.conf;` to the http block"
    )

---@param core ratelimitly.core
function _M.attach(core)
    if ngx.get_phase() == "init" then
        local err = core.map_memory(dict and dict:capacity())
        if err then
            error("ratelimitly: cannot map host memory: " .. err, 0)
        end
    elseif dict and not core.has_shared_memory() then
        ---@type any
        local zone = ffi.cast(zone_pointer, rawget(dict, 1))
        local err = core.adopt_memory(tonumber(zone[0].address) --[[@as integer]], dict:capacity())
        if err then
            ngx.log(ngx.ERR, "ratelimitly: memory: the shared dict cannot serve as host memory: ", err)
        end
    end
end

return _M
