-- A name server that answers SERVFAIL to everything, which dnsmasq cannot be told to do:
--   luajit failing_dns.lua PORT

local socket = require("socket")

local udp = socket.udp4()
assert(udp:setsockname("127.0.0.1", tonumber(arg[1])))
io.stdout:setvbuf("line")
while true do
    local query, ip, port = udp:receivefrom()
    udp:sendto(query:sub(1, 2) .. "\x81\x82" .. query:sub(5), ip, port)
    print("query at " .. socket.gettime())
end
