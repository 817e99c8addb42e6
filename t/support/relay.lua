-- Puts a server on loopback at a distance. It is a program:
--   luajit relay.lua udp|lossy|taped|slow|tcp PORT SERVER_PORT ROUND_TRIP_MS
-- Each direction is delayed by half the round trip. The kind `slow` is `udp` to a server that takes
-- 3,000 datagrams a second, and loses none. `lossy` is `udp` that loses 5% each way, and `taped` prints
-- what it sends to the server, in Base64.

local socket = require("socket")

local kind, port, server_port, delay = arg[1], tonumber(arg[2]), tonumber(arg[3]), arg[4] / 2000

-- What to do when each socket is readable.
local sockets, handlers = {}, {}
-- What is on its way, in the order in which it is due.
local queue, first, last = {}, 1, 0

local function watch(watched, handler)
    watched:settimeout(0)
    table.insert(sockets, watched)
    handlers[watched] = handler
end

local function later(action, ...)
    last = last + 1
    queue[last] = { due = socket.gettime() + delay, action = action, ... }
end

local function udp_socket()
    local udp = assert(socket.udp4())
    assert(udp:setsockname("127.0.0.1", #sockets == 0 and port or 0))
    return udp
end

-- Iterates over what waits at a socket.
local function datagrams(udp)
    return function()
        return udp:receivefrom()
    end
end

local function is_lost()
    return kind == "lossy" and math.random() < 0.05
end

local function relay_udp()
    local front, backs = udp_socket(), {}
    local function back_for(client_port)
        local back = udp_socket()
        watch(back, function()
            for reply in datagrams(back) do
                if not is_lost() then
                    later(front.sendto, front, reply, "127.0.0.1", client_port)
                end
            end
        end)
        return back
    end
    watch(front, function()
        for datagram, _, client_port in datagrams(front) do
            backs[client_port] = backs[client_port] or back_for(client_port)
            if kind == "taped" then
                print("taped " .. require("mime").b64(datagram))
                io.stdout:flush()
            end
            if not is_lost() then
                later(front.sendto, backs[client_port], datagram, "127.0.0.1", server_port)
            end
        end
    end)
end

local function relay_slowly()
    local front, clients = udp_socket(), {}
    local back = assert(socket.udp4())
    -- A reply has the ID of its request, at the same place.
    local function id_of(datagram)
        return datagram:sub(13, 28)
    end
    watch(front, function()
        for datagram, _, from in datagrams(front) do
            clients[id_of(datagram)] = from
            later(back.sendto, back, datagram, "127.0.0.1", server_port)
            queue[last].due = math.max(queue[last].due, last > first and queue[last - 1].due + 1 / 3000 or 0)
        end
    end)
    watch(back, function()
        for reply in datagrams(back) do
            front:sendto(reply, "127.0.0.1", clients[id_of(reply)])
        end
    end)
end

local function pipe(from, to)
    from:setoption("tcp-nodelay", true)
    watch(from, function()
        local whole, err, part = from:receive(65536)
        later(to.send, to, whole or part)
        if err == "closed" then
            table.remove(sockets, require("pl.tablex").find(sockets, from))
            later(to.shutdown, to, "send")
        end
    end)
end

local function relay_tcp()
    local listener = assert(socket.bind("127.0.0.1", port, 1024))
    watch(listener, function()
        local client, server = assert(listener:accept()), assert(socket.connect("127.0.0.1", server_port))
        pipe(client, server)
        pipe(server, client)
    end)
end

local KINDS = { udp = relay_udp, lossy = relay_udp, taped = relay_udp, slow = relay_slowly, tcp = relay_tcp }
local start = assert(KINDS[kind], "no such kind")
math.randomseed(1)
start()
print("listening")
io.stdout:flush()

while true do
    local wait = queue[first] and math.max(0, queue[first].due - socket.gettime())
    for _, readable in ipairs((socket.select(sockets, nil, wait))) do
        handlers[readable]()
    end
    while queue[first] and queue[first].due <= socket.gettime() do
        queue[first].action(unpack(queue[first]))
        queue[first] = nil
        first = first + 1
    end
end
