-- Gives the core its host memory, when the package is loaded.
--
-- The master maps it. A worker that loads the package only after the fork, as in APISIX, can share
-- nothing but what nginx has mapped, so it takes the memory of a dict in which nothing is ever stored,
-- or else borrows pages from one of the gateway's.

local ffi = require("ffi")

local ngx = ngx

-- nginx does not let `http` and `stream` declare dicts of the same name. Kong adds this prefix by itself.
---@type ngx.shared.DICT?
local dict = ngx.shared.ratelimitly or ngx.shared.stream_ratelimitly_local
-- Kong's command makes up a table for any name.
dict = dict and type(rawget(dict, 1)) == "userdata" and dict or nil

-- A dict's first member points at its ngx_shm_zone_t, whose first members are only read.
local zone_pointer = ffi.typeof("struct { void *data; uintptr_t address; size_t size; } **")

ffi.cdef([[
    void *ratelimitly_slab_calloc(uintptr_t pool, size_t size) asm("ngx_slab_calloc");
    int ratelimitly_usleep(unsigned microseconds) asm("usleep");
]])

-- Of a dict. It is more than half, so only one worker can get it.
local BORROWED = 0.9
-- So many milliseconds a worker waits for the one that has got it.
local PATIENCE = 1000

---@param lender ngx.shared.DICT
---@return integer address of its mapping, which begins with nginx's allocator
local function address_of(lender)
    ---@type any
    local zone = ffi.cast(zone_pointer, rawget(lender, 1))
    return tonumber(zone[0].address) --[[@as integer]]
end

---@param core ratelimitly.core
---@param address integer?
---@param size integer
local function adopt(core, address, size)
    ---@type string?
    local err = "it has no room"
    if address then
        err = core.adopt_memory(address, size)
    end
    if err then
        ngx.log(ngx.ERR, "ratelimitly: memory: the shared dict cannot serve as host memory: ", err)
    end
end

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
        adopt(core, address_of(dict), dict:capacity())
    end
end

---Takes pages from a dict for as long as that lasts, unless the workers have a memory already. The
---dict never hands them out again, so its owner can go on using the rest.
---@param core ratelimitly.core
---@param lender ngx.shared.DICT?
function _M.borrow(core, lender)
    if not lender or core.has_shared_memory() then
        return
    end
    local size = math.floor(lender:capacity() * BORROWED)
    for _ = 1, PATIENCE do
        if lender:get("ratelimitly") then
            break
        end
        local address = tonumber(ffi.cast("uintptr_t", ffi.C.ratelimitly_slab_calloc(address_of(lender), size)))
        if address ~= 0 then
            lender:set("ratelimitly", address)
        else
            ffi.C.ratelimitly_usleep(1000)
        end
    end
    adopt(core, lender:get("ratelimitly") --[[@as integer?]], size)
end

return _M
