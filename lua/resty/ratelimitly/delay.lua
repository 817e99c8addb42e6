-- Delays a request for a zone's `delay`, and ends it if its client leaves meanwhile, as `limit_req` does.
--
-- `lua_check_client_abort` cannot do that. It stays in force after the delay, and so drops requests that
-- nginx would finish without their client. It also sees nothing behind an unread body or a TLS alert.

local client_socket = require("resty.ratelimitly.client_socket")
local native = require("resty.ratelimitly.native")

local ngx = ngx

local CLIENT_CLOSED_REQUEST = 499
-- Seconds between looks at the client. A delay shorter than the first may be mere jitter on the way
-- to the servers, so it never costs a request its delivery.
local FIRST_PAUSE, LONGEST_PAUSE = 0.1, 0.5
-- nginx's timers count whole milliseconds.
local SHORTEST_PAUSE = 0.001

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
        if client_socket.has_left() then
            ngx.exit(CLIENT_CLOSED_REQUEST)
        end
        seconds, pause = deadline - native.clock(), math.min(2 * pause, LONGEST_PAUSE)
    end
end
