-- A small HTTP/1.1 client that can keep many requests in flight.

local socket = require("socket")

local Connection = {}
Connection.__index = Connection

local _M = {}

-- `from` is a source address on loopback.
function _M.connect(port, from)
    local tcp = assert(socket.tcp4())
    tcp:settimeout(30)
    if from then
        assert(tcp:bind(from, 0))
    end
    local connected, err = tcp:connect("127.0.0.1", port)
    if not connected then
        tcp:close()
        return nil, err
    end
    return setmetatable({ tcp = tcp }, Connection)
end

-- Sums up a response as "429 limited".
function _M.result(response)
    return response.status .. " " .. tostring(response.headers["x-outcome"])
end

-- With a body, it is a POST.
function Connection:send(path, headers, body)
    local method = body and "POST " or "GET "
    local lines = { method .. path .. " HTTP/1.1", "Host: " .. (headers and headers.Host or "localhost") }
    lines[3] = body and "Content-Length: " .. #body
    for name, value in pairs(headers or {}) do
        lines[#lines + 1] = name ~= "Host" and name .. ": " .. value or nil
    end
    assert(self.tcp:send(table.concat(lines, "\r\n") .. "\r\n\r\n" .. (body or "")))
    return self
end

-- Returns { status, headers, body }, with header names in lower case.
function Connection:receive()
    local tcp = self.tcp
    local response = { status = tonumber(assert(tcp:receive()):match("^HTTP/1.1 (%d+)")), headers = {}, body = "" }
    while true do
        local name, value = assert(tcp:receive()):match("^(.-): *(.*)")
        if not name then
            break
        end
        local earlier = response.headers[name:lower()]
        response.headers[name:lower()] = earlier and earlier .. ", " .. value or value
    end
    local length = tonumber(response.headers["content-length"]) or 0
    if response.headers["transfer-encoding"] == "chunked" then
        repeat
            local size = tonumber(assert(tcp:receive()), 16)
            response.body = response.body .. assert(tcp:receive(size + 2)):sub(1, size)
        until size == 0
    elseif length > 0 then
        response.body = assert(tcp:receive(length))
    end
    return response
end

function Connection:get(path, headers)
    return self:send(path, headers):receive()
end

function Connection:close()
    self.tcp:close()
end

-- The value of one series in Prometheus text, or nil.
function _M.metric(text, series)
    local _, last = text:find("\n" .. series .. " ", 1, true)
    return last and tonumber(text:match("%S+", last))
end

return _M
