-- What nginx talks to: the local server, the scriptable responder, a relay and dnsmasq.

local http = require("support.http")
local json = require("dkjson")
local system = require("support.system")

local _M = {}

local function endpoint(options)
    local ip, port = options.ip or "127.0.0.1", options.port or system.free_port()
    return {
        ip = ip,
        port = port,
        id = options.id or 1,
        address = (ip:find(":") and "[%s]:%d" or "%s:%d"):format(ip, port),
    }
end

local function start(command, dir, ready)
    os.remove(dir .. "/output")
    local process = system.spawn(command, dir .. "/output")
    system.await(command .. " to start", function()
        local running = process:alive()
        assert(running, process:output())
        return process:output():find(ready)
    end)
    return process
end

local Server = {}
Server.__index = Server

-- `ratelimitly serve`, in the folder `dir`, which is also its home. Options: key, ip, port, id, and
--   protocol        2 unless told; `both_protocols` leaves the flag out
--   env             to put before the command
--   next_key        for a second key file
--   state           a file, or true for one at `self.state`, or "default" to leave the flag out; else none
--   store           the flags of a store, in place of `state`
--   metrics_ip      127.0.0.1 unless told
function _M.server(dir, options)
    local self = setmetatable(endpoint(options), Server)
    self.dir, self.key, self.protocol = dir, options.key, options.protocol or 2
    self.env, self.next_key, self.both_protocols = options.env or "", options.next_key, options.both_protocols
    self.state = options.state == true and dir .. "/state" or options.state or "none"
    self.metrics_ip, self.store = options.metrics_ip or "127.0.0.1", options.store
    self:start()
    return self
end

function Server:command()
    local words = {
        ("env -C %s -u STATE_DIRECTORY -u XDG_STATE_HOME HOME=%s %s"):format(self.dir, self.dir, self.env),
        ("ratelimitly serve --listen %s --server-id %d"):format(system.quote(self.address), self.id),
        "--metrics " .. system.quote(endpoint({ ip = self.metrics_ip, port = 0 }).address),
    }
    if not self.both_protocols then
        table.insert(words, "--protocol " .. self.protocol)
    end
    table.insert(words, "--key-file " .. system.write(self.dir .. "/api.key", self.key))
    if self.next_key then
        table.insert(words, "--key-file " .. system.write(self.dir .. "/next.key", self.next_key))
    end
    if self.store then
        table.insert(words, self.store)
    elseif self.state ~= "default" then
        table.insert(words, "--state " .. system.quote(self.state))
    end
    return table.concat(words, " ")
end

function Server:start()
    self.process = start(self:command(), self.dir, "listening.*\n")
    self.metrics_port = tonumber(self.process:output():match("metrics on %S+:(%d+)"))
end

function Server:get(path)
    local connection = assert(http.connect(self.metrics_port))
    local response = connection:get(path)
    connection:close()
    return response
end

function Server:scrape()
    return self:get("/metrics").body
end

-- The value of a series, named without its `ratelimitly_server_`.
function Server:metric(series)
    return http.metric(self:scrape(), "ratelimitly_server_" .. series)
end

function Server:await_log(pattern)
    return system.await("the server to log " .. pattern, function()
        return self.process:output():match(pattern)
    end)
end

function Server:stop()
    self.process:stop()
end

-- The tokens that a bucket has spent. `rate` may be followed by further arguments of `peek`.
function Server:used(bucket, rate)
    local settings = "ratelimitly_auth_key_file api.key; ratelimitly_server %s; ratelimitly_policy standard unit=600ms;"
    local file = system.write(self.dir .. "/peek.conf", settings:format(self.address))
    local command = "env %s ratelimitly peek %s --bucket %s --rate %s"
    command = command:format(self.env, file, system.quote(bucket), rate)
    return tonumber(system.run(command):match("used +(%d+)"))
end

local Responder = { stop = Server.stop }
Responder.__index = Responder

-- Options: those of `server`, and `script` (see responder.lua), which grants unless told.
function _M.responder(dir, options)
    local self = setmetatable(endpoint(options), Responder)
    self.dir, self.key, self.protocol = dir, options.key, options.protocol or 2
    self:script(options.script or "reply()")
    local command = "scripts/luajit t/support/responder.lua %s %s %d %d %d"
    self.process = start(command:format(dir, self.ip, self.port, self.protocol, self.id), dir, "listening")
    return self
end

function Responder:script(source)
    system.write(self.dir .. "/script", source)
end

-- Every "request" or "report" so far, in order. With `count`, waits for at least that many.
function Responder:received(kind, count)
    return system.await(("%d of kind %s"):format(count or 0, kind), function()
        local messages = {}
        for line in system.read(self.dir .. "/received"):gmatch("([^\n]+)\n") do
            local message = json.decode(line)
            messages[#messages + 1] = message.kind == kind and message or nil
        end
        return #messages >= (count or 0) and messages
    end)
end

-- Stands for `peer`, behind a round trip of that many milliseconds. `kind` is "udp" unless told.
function _M.relay(dir, peer, round_trip_ms, kind)
    local self = endpoint({ id = peer.id })
    local command = "scripts/luajit t/support/relay.lua %s %d %d %d"
    self.process = start(command:format(kind or "udp", self.port, peer.port, round_trip_ms), dir, "listening")
    self.stop = Server.stop
    return setmetatable(self, { __index = peer })
end

local Redis = { stop = Server.stop, await_log = Server.await_log }
Redis.__index = Redis

-- `redis-server`, or the program that STORE_SERVER names. Its `flag` is for `serve`. Options: port,
-- `conf` with more lines of its file, `login` with more arguments for `call`, and `sentinel`.
function _M.redis(dir, options)
    local self = setmetatable(endpoint(options), Redis)
    self.dir, self.options, self.flag = dir, options, "--store redis://" .. self.address
    local conf = "bind 127.0.0.1\nport %d\ndir %s\n%s\n%s\n"
    local own = options.sentinel and "" or 'save ""\nrepl-diskless-sync-delay 0'
    system.write(dir .. "/redis.conf", conf:format(self.port, dir, own, options.conf or ""))
    self:start()
    return self
end

function Redis:start()
    local program, is_sentinel = os.getenv("STORE_SERVER") or "redis-server", self.options.sentinel
    local command = ("%s %s/redis.conf %s"):format(program, self.dir, is_sentinel and "--sentinel" or "")
    self.process = start(command, self.dir, is_sentinel and "%+monitor" or "Ready to accept")
end

function Redis:call(words)
    return system.run(("redis-cli -e -p %d %s %s"):format(self.port, self.options.login or "", words))
end

function Redis:await(words, pattern)
    system.await(words .. " to show " .. pattern, function()
        return self:call(words):find(pattern)
    end)
end

local Dns = { stop = Server.stop }
Dns.__index = Dns

-- dnsmasq on loopback, with no upstream, serving the zone `test`. Options: port, ttl, `servers`
-- (each with id, ip and port) to publish under the name rl.test, and `extra` lines of dnsmasq.conf.
function _M.dns(dir, options)
    local self = setmetatable(endpoint(options), Dns)
    self.dir, self.name = dir, "rl.test"
    self:publish(options)
    return self
end

-- Starts over with other records.
function Dns:publish(options)
    local lines = { "local=/test/", "local-ttl=" .. (options.ttl or 60), options.extra }
    for i, server in ipairs(options.servers or {}) do
        local target = ("s-%d.n%d.rl.test"):format(server.id, i)
        table.insert(lines, ("srv-host=_ratelimitly._udp.rl.test,%s,%d"):format(target, server.port))
        table.insert(lines, ("host-record=%s,%s"):format(target, server.ip))
    end
    if self.process then
        self.process:stop()
    end
    local command = "env PATH=$PATH:/usr/sbin dnsmasq --no-daemon --no-resolv --no-hosts --bind-interfaces "
        .. "--log-queries --listen-address=%s --port=%d --conf-file=%s"
    local conf = system.write(self.dir .. "/dnsmasq.conf", table.concat(lines, "\n") .. "\n")
    self.process = start(command:format(self.ip, self.port, conf), self.dir, "started")
end

-- How many queries of a type, SRV unless told, have come since it last started.
function Dns:queries(kind)
    return select(2, self.process:output():gsub("query%[" .. (kind or "SRV") .. "%]", ""))
end

return _M
