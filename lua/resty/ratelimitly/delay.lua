-- Delays a request for a zone's `delay`, and ends it if its client leaves meanwhile, as `limit_req` does.
--
-- `lua_check_client_abort` cannot do that. It stays in force after the delay, and so drops requests that
-- nginx would finish without their client. It also sees nothing behind an unread body or a TLS alert.

local ffi = require("ffi")
local get_request = require("resty.core.base").get_request
local native = require("resty.ratelimitly.native")

local ngx = ngx

-- The functions have names of our own, because LuaJIT keeps the first declaration of a name.
ffi.cdef([[
    int ratelimitly_poll(void *, unsigned long, int) asm("poll");
    intptr_t ratelimitly_check_stream(void *, void *) asm("ngx_http_lua_check_broken_connection");
]])

local POLLRDHUP = 0x2000
local CLIENT_CLOSED_REQUEST = 499
-- Seconds between looks at the client. A delay shorter than the first may be mere jitter on the way
-- to the servers, so it never costs a request its delivery.
local FIRST_PAUSE, LONGEST_PAUSE = 0.1, 0.5
-- nginx's timers count whole milliseconds.
local SHORTEST_PAUSE = 0.001

-- The first members of ngx_http_request_t and of its ngx_connection_t, which are only read.
local request_pointer =
    ffi.typeof("struct { uint32_t signature; struct { void *data, *read, *write; int fd; } *connection; } *")
---@type any
local socket = ffi.new("struct { int fd; short events, revents; }", { events = POLLRDHUP })

---Like nginx, this takes a client that has only stopped sending for one that has left.
---@return boolean
local function client_has_left()
    ---@type any
    local request = ffi.cast(request_pointer, get_request())
    if ngx.req.http_version() == 2 then
        -- A stream can be reset while its socket lives on.
        return ffi.C.ratelimitly_check_stream(request, request.connection.read) == CLIENT_CLOSED_REQUEST
    end
    socket.fd = request.connection.fd
    return ffi.C.ratelimitly_poll(socket, 1, 0) > 0
end

---Sleeps in the request itself, so nginx ends the wait whenever it ends the request.
---@param scope ratelimitly.Scope
---@param seconds number? as `enforcement.apply` gave them
return function(scope, seconds)
    if not seconds or scope.dry_run then
        return
    elseif seconds < FIRST_PAUSE then
        ngx.sleep(seconds)
        return
    end
    local deadline, pause = native.clock() + seconds, FIRST_PAUSE
    while seconds >= SHORTEST_PAUSE do
        ngx.sleep(math.min(pause, seconds))
        if client_has_left() then
            ngx.exit(CLIENT_CLOSED_REQUEST)
        end
        seconds, pause = deadline - native.clock(), math.min(2 * pause, LONGEST_PAUSE)
    end
end
