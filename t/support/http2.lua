-- Just enough HTTP/2 to have several streams open at once, which curl 7.88 cannot do without TLS.

local socket = require("socket")

local HEADERS, SETTINGS = 1, 4
local END_STREAM_AND_HEADERS = 5

local function frame(kind, flags, stream, payload)
    return string.char(0, 0, #payload, kind, flags, 0, 0, 0, stream) .. payload
end

local Connection = {}
Connection.__index = Connection

local _M = {}

-- Returns once a worker has accepted the connection. It serves for one `send`.
function _M.connect(port)
    local tcp = assert(socket.connect("127.0.0.1", port))
    tcp:settimeout(30)
    assert(tcp:send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" .. frame(SETTINGS, 0, 0, "")))
    assert(socket.select({ tcp }, nil, 30)[1], "nginx sent no settings")
    return setmetatable({ tcp = tcp }, Connection)
end

-- Sends a GET for each short path, up to 128, in one write.
function Connection:send(paths)
    local bytes = ""
    for i, path in ipairs(paths) do
        -- HPACK: GET, http, the authority "x" and the path.
        local block = "\130\134\1\1x\4" .. string.char(#path) .. path
        bytes = bytes .. frame(HEADERS, END_STREAM_AND_HEADERS, 2 * i - 1, block)
    end
    assert(self.tcp:send(bytes))
    self.sent = #paths
    return self
end

-- The statuses, in the order of the paths. It then closes.
function Connection:statuses()
    local tcp, statuses, open = self.tcp, {}, self.sent
    while open > 0 do
        local _, high, low, kind, flags, _, _, _, stream = assert(tcp:receive(9)):byte(1, 9)
        local payload = high + low > 0 and assert(tcp:receive(high * 256 + low))
        if kind == HEADERS then
            -- nginx sends 200 by its index, and a status that has none as three digits.
            statuses[(stream + 1) / 2] = payload:byte() == 136 and 200 or tonumber(payload:sub(3, 5))
        end
        open = open - (kind <= HEADERS and flags % 2 or 0)
    end
    tcp:close()
    return statuses
end

return _M
