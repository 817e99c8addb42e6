-- An upstream that the spec itself plays, step by step, for any of nginx's protocols.

local socket = require("socket")
local system = require("support.system")
local world = require("support.world")

local RESPONSE = "Status: 200\r\nContent-Length: 2\r\n\r\nok"

local function fastcgi_record(kind, content)
    return string.char(1, kind, 0, 1, 0, #content, 0, 0) .. content
end

local RESPONSES = {
    proxy = "HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\nContent-Length: 2\r\n\r\nok",
    fastcgi = fastcgi_record(6, RESPONSE) .. fastcgi_record(6, "") .. fastcgi_record(3, ("\0"):rep(8)),
    scgi = RESPONSE,
    uwsgi = RESPONSE,
}

local Backend = {}
Backend.__index = Backend

local Call = {}
Call.__index = Call

local _M = {}

function _M.listen()
    local port = system.free_port()
    local listener = assert(socket.bind("127.0.0.1", port, 128))
    return world.own(setmetatable({ listener = listener, address = "127.0.0.1:" .. port }, Backend))
end

-- The next connection from nginx, or nil if none comes in time.
function Backend:accept(seconds)
    self.listener:settimeout(seconds or 5)
    local tcp = self.listener:accept()
    return tcp and setmetatable({ tcp = tcp, received = "" }, Call)
end

function Backend:stop()
    self.listener:close()
end

-- Takes in what has arrived, and tells whether nginx still waits for a response.
function Call:is_open()
    self.tcp:settimeout(0)
    local all, err, part = self.tcp:receive("*a")
    self.received = self.received .. (all or part)
    return err == "timeout"
end

-- Waits until `text` has arrived.
function Call:await(text)
    system.await(text .. " to reach the backend", function()
        self:is_open()
        return self.received:find(text, 1, true)
    end, 5)
    return self
end

function Call:respond(protocol)
    self.tcp:send(RESPONSES[protocol or "proxy"])
    self.tcp:close()
end

return _M
