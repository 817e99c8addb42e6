-- How long a request took, and how much of that was its backend's doing rather than its client's.

local client_socket = require("resty.ratelimitly.client_socket")
local upstream = require("resty.ratelimitly.upstream")

local ngx = ngx
local var = ngx.var

-- The kernel's clock for a socket may tick this seldom, in seconds.
local TICK = 0.01
-- A socket takes so many bytes at once, however slowly its client reads.
local SOCKET_BUFFER = 16384

local _M = {}

---Whether the time can include a wait for the client's bytes. An upstream's does only if nginx has
---passed a body on as it came, and so has kept none.
---@param is_upstream boolean
---@return boolean
local function includes_upload(is_upstream)
    local has_body = (var.content_length or "0") ~= "0" or var.http_transfer_encoding ~= nil
    if is_upstream then
        return has_body and not (var.request_body_file or var.request_body)
    end
    return has_body or (ngx.req.http_version() or 2) < 2
end

---@param seconds number
---@param is_upstream boolean
---@param is_answered boolean whether an upstream sent a header
---@return number seconds
local function without_client(seconds, is_upstream, is_answered)
    if seconds <= TICK then
        return seconds
    elseif ngx.status == ngx.HTTP_REQUEST_TIMEOUT or (ngx.status == ngx.HTTP_BAD_REQUEST and not is_answered) then
        -- The request never came whole.
        return 0
    end
    local silent, sending = client_socket.times()
    if silent and silent + TICK < seconds and includes_upload(is_upstream) then
        seconds = silent
    end
    if not is_upstream and tonumber(var.bytes_sent) > SOCKET_BUFFER then
        return math.max(seconds - (sending or seconds), 0)
    end
    return seconds
end

---For the log phase. The core knows these five as `Times`.
---@param upstreams_before integer? those that the request used before the one to measure; absent to measure none
---@return number request the seconds since the request began
---@return boolean client_left
---@return number? upstream
---@return boolean? is_cut_short
---@return number? backend
function _M.measure(upstreams_before)
    ngx.update_time()
    local request, client_left = ngx.now() - ngx.req.start_time(), var.request_completion ~= "OK"
    if not upstreams_before then
        return request, client_left
    end
    local waited, is_cut_short = upstream.time(upstreams_before, client_left)
    local seconds = waited or not client_left and request
    local backend = seconds and without_client(seconds, waited ~= nil, waited ~= nil and not is_cut_short)
    return request, client_left, waited, is_cut_short, backend or nil
end

return _M
