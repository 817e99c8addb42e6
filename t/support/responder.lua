-- A scriptable decision server, for replies that the real one would never give. It is a program:
--   luajit responder.lua FOLDER ADDRESS PORT PROTOCOL SERVER_ID
-- It speaks cookie authentication and shares no code with the product. Each datagram is appended
-- to FOLDER/received as a line of JSON. For each request it runs FOLDER/script, which sees
-- `request`, `count` (of requests so far) and `reply`.

local ffi = require("ffi")
local json = require("dkjson")
local socket = require("socket")

local folder, address, port, protocol, server_id = unpack(arg)
local SETTINGS = protocol == "1" and { "ttl_ms", "max_samples", "buffer_size", "min_sample_threshold" }
    or { "ttl_ms", "max_samples", "min_sample_threshold" }

local function pack(size, number)
    return ffi.string(ffi.new("uint64_t[1]", number), size)
end

local function hex(bytes)
    return (bytes:gsub(".", function(byte)
        return ("%02x"):format(byte:byte())
    end))
end

local function unhex(text)
    return (text:gsub("..", function(pair)
        return string.char(tonumber(pair, 16))
    end))
end

local function decode(datagram)
    local at = 1
    local function take(size)
        at = at + size
        assert(at - 1 <= #datagram, "cut short")
        return datagram:sub(at - size, at - 1)
    end
    local function number(size)
        local value = ffi.new("uint64_t[1]")
        ffi.copy(value, take(size), size)
        return tonumber(value[0])
    end
    local function blocks(count, fields, more_fields)
        local list = {}
        for i = 1, count do
            list[i] = { id = hex(take(16)) }
            for _, names in ipairs({ fields, more_fields }) do
                for _, name in ipairs(names) do
                    list[i][name] = number(4)
                end
            end
        end
        return list
    end

    take(4)
    local message = { key_id = number(8), id = hex(take(16)), unix_ms = number(8), steering = number(4) }
    assert(number(4) == 36 * 65536 + 0x4143, "not a cookie")
    local secret = take(32)
    message.kind = ({ [0x5452] = "request", [0x524C] = "report" })[number(4) % 65536]
    message.dedup_ttl_ms = number(4)
    local first, second = number(2), number(2)
    if message.kind == "report" then
        message.samples = blocks(first, SETTINGS, { "observed_ms" })
    else
        message.guards = blocks(first, SETTINGS, { "threshold_ms", "latency_ms" })
        message.resources = blocks(second, { "window_ms", "rate", "tokens" })
        if at <= #datagram then
            assert(number(4) % 65536 == 0x4C4D, "not a label")
            message.label = take(number(2))
        end
    end
    return message, secret
end

-- With no options it grants. Options: `deficits`, `used` and `latencies`, by block; `resources` and
-- `guards`, to answer with other blocks; `id`, `server_id`, `secret`, `keep_port = false`.
local function encode(request, secret, options)
    local guards, resources = options.guards or request.guards, options.resources or request.resources
    local body = pack(2, #guards) .. pack(2, #resources)
    for i, guard in ipairs(guards) do
        body = body .. unhex(guard.id)
        for _, name in ipairs(SETTINGS) do
            body = body .. pack(4, guard[name] or 0)
        end
        body = body .. pack(4, guard.threshold_ms) .. pack(4, (options.latencies or {})[i] or 0)
    end
    for i, resource in ipairs(resources) do
        local used, deficit = (options.used or {})[i] or 1, (options.deficits or {})[i] or 0
        body = body .. unhex(resource.id) .. pack(4, resource.window_ms) .. pack(4, used) .. pack(4, deficit)
    end
    return table.concat({
        pack(2, 0x4C52) .. pack(2, 40) .. pack(8, options.server_id or tonumber(server_id)),
        unhex(options.id or request.id) .. pack(8, request.unix_ms) .. pack(4, options.keep_port == false and 0 or 1),
        pack(2, 0x4143) .. pack(2, 36) .. (options.secret or secret),
        pack(2, 0x5252) .. pack(2, 8 + #body) .. pack(4, 0) .. body,
    })
end

local udp = address:find(":") and socket.udp6() or socket.udp4()
assert(udp:setsockname(address, tonumber(port)))
local received = assert(io.open(folder .. "/received", "a"))
received:setvbuf("line")
print("listening")
io.stdout:flush()

local delayed, count = {}, 0

local function serve(datagram, ip, source_port)
    local understood, request, secret = pcall(decode, datagram)
    request = understood and request or { kind = "junk" }
    request.source_ip, request.source_port, request.hex = ip, source_port, hex(datagram)
    received:write(json.encode(request), "\n")
    if request.kind ~= "request" then
        return
    end
    count = count + 1
    -- Two more options: `delay` in seconds, and `mangle`, a function of the datagram's bytes.
    local function reply(options)
        options = options or {}
        local bytes = (options.mangle or tostring)(encode(request, secret, options))
        table.insert(delayed, { due = socket.gettime() + (options.delay or 0), bytes, ip, source_port })
    end
    local globals = { request = request, count = count, reply = reply, datagram = datagram }
    setfenv(assert(loadfile(folder .. "/script")), setmetatable(globals, { __index = _G }))()
end

while true do
    local now, later, wait = socket.gettime(), {}, nil
    for _, reply in ipairs(delayed) do
        if reply.due <= now then
            udp:sendto(unpack(reply))
        else
            later[#later + 1], wait = reply, math.min(wait or math.huge, reply.due - now)
        end
    end
    delayed = later
    udp:settimeout(wait)
    local datagram, ip, source_port = udp:receivefrom()
    if datagram then
        serve(datagram, ip, source_port)
    end
end
