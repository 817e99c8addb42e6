-- What the socket of the request at hand tells of its client.

local ffi = require("ffi")
local get_request = require("resty.core.base").get_request

local ngx = ngx

-- The functions have names of our own, because LuaJIT keeps the first declaration of a name.
ffi.cdef([[
    int ratelimitly_poll(void *, unsigned long, int) asm("poll");
    int ratelimitly_getsockopt(int, int, int, void *, uint32_t *) asm("getsockopt");
    intptr_t ratelimitly_check_stream(void *, void *) asm("ngx_http_lua_check_broken_connection");
]])

local POLLRDHUP, IPPROTO_TCP, TCP_INFO = 0x2000, 6, 11
local CLIENT_CLOSED_REQUEST = 499

-- The first members of ngx_http_request_t and of its ngx_connection_t, which are only read.
local request_pointer =
    ffi.typeof("struct { uint32_t signature; struct { void *data, *read, *write; int fd; } *connection; } *")
---@type any
local socket = ffi.new("struct { int fd; short events, revents; }", { events = POLLRDHUP })
---@type any
local tcp_info =
    ffi.new("struct { uint8_t before[52]; uint32_t last_data_recv_ms; uint8_t between[112]; uint64_t busy_time_us; }")
---@type any
local size = ffi.new("uint32_t[1]")

local _M = {}

---@return any
local function request()
    return ffi.cast(request_pointer, get_request())
end

---Like nginx, this takes a client that has only stopped sending for one that has left.
---@return boolean
function _M.has_left()
    if ngx.req.http_version() == 2 then
        -- A stream can be reset while its socket lives on.
        return ffi.C.ratelimitly_check_stream(request(), request().connection.read) == CLIENT_CLOSED_REQUEST
    end
    socket.fd = request().connection.fd
    return ffi.C.ratelimitly_poll(socket, 1, 0) > 0
end

---Both are absent unless the socket is TCP.
---@return number? silent the seconds since the client last sent a byte
---@return number? sending the seconds that the connection has ever spent sending to it
function _M.times()
    size[0] = ffi.sizeof(tcp_info)
    if ffi.C.ratelimitly_getsockopt(request().connection.fd, IPPROTO_TCP, TCP_INFO, tcp_info, size) == 0 then
        return tcp_info.last_data_recv_ms / 1e3, tonumber(tcp_info.busy_time_us) / 1e6
    end
end

return _M
