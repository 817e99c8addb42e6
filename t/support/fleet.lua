-- Two nginx of two workers each, and the store that they count in, on clocks that a spec can set.

local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local FAKETIME = "env FAKETIME_TIMESTAMP_FILE; env FAKETIME_NO_CACHE; env DONT_FAKE_MONOTONIC;"

-- /NAME is under the scope NAME. It takes ?ms= to answer, and resets that scope if it has ?reset=.
local SERVER = [[
    location = /peek { content_by_lua_block {
        local quota = assert(rl.peek(ngx.var.arg_scope))[1]
        ngx.print(("%s of %d"):format(quota.used or quota.limit - quota.remaining, quota.limit))
    } }
    location ~ ^/(?<scope>\w+) {
        access_by_lua_block { rl.access(ngx.var.scope) }
        content_by_lua_block {
            if ngx.var.arg_ms then ngx.sleep(ngx.var.arg_ms / 1000) end
            if ngx.var.arg_reset then assert(rl.reset(ngx.var.scope)) end
            ngx.print("ok")
        }
    }
]]

local Fleet = {}
Fleet.__index = Fleet

local _M = {}

local function on_clock(file)
    return file and system.fake_clock("FAKETIME_NO_CACHE=1 FAKETIME_TIMESTAMP_FILE=" .. file)
end

-- Each zone of `directives` gets a scope of its name. Options:
--   embedded   one nginx, and no server
--   at, skew   a date to start at, and the seconds by which one host is ahead and the other behind
--   relay      the kind of relay to put before the server
--   store      the flags of a store, which two `copies` of the server then share
--   policy, key, state   as for `world.reach` and `world.server`; it has a state file unless told
function _M.start(directives, options)
    options = options or {}
    local self = setmetatable({ hosts = {}, clocks = {}, skew = options.skew or 0 }, Fleet)
    if options.at then
        local dir = world.dir()
        self.clocks = { [0] = dir .. "/server", dir .. "/ahead", dir .. "/behind" }
        self:set_time(options.at)
    end
    self.server = options.embedded and world.embedded
        or world.server({
            state = options.state or true,
            store = options.store,
            key = options.key,
            env = on_clock(self.clocks[0]),
        })
    local both
    if options.store then
        self.copies = { self.server, world.server({ store = options.store, id = 2 }) }
        both = setmetatable(
            { address = self.server.address .. " " .. self.copies[2].address },
            { __index = self.server }
        )
    end
    self.relay = options.relay and world.relay(self.server, 0, options.relay)
    local scopes = ""
    for zone in directives:gmatch("ratelimitly_zone +(%S+)") do
        scopes = scopes .. ("scope %s { ratelimitly zone=%s; }\n"):format(zone, zone)
    end
    for i = 1, options.embedded and 1 or 2 do
        self.hosts[i] = world.nginx({
            workers = 2,
            directives = world.reach(both or self.relay or self.server, options.policy)
                .. "ratelimitly_headers ietf;"
                .. directives
                .. scopes,
            env = on_clock(self.clocks[i]),
            main = FAKETIME,
            server = SERVER,
        })
        self.hosts[i]:allow_log("ratelimitly: limited")
    end
    return self
end

-- Sets the server's clock, and the hosts' beside it.
function Fleet:set_time(date)
    local offset = system.run("date +%s -d " .. system.quote(date)) - system.now()
    for i, skew in pairs({ [0] = 0, self.skew, -self.skew }) do
        system.write(self.clocks[i], ("%+.3f"):format(offset + skew))
    end
end

-- Sends `count` requests to the hosts in turn, up to `parallel` at a time, each on a connection of
-- its own. `path` may be a function of their number. Returns the responses.
function Fleet:send(path, count, parallel)
    local responses = {}
    while #responses < count do
        local connections = {}
        for i = 1, math.min(parallel or 8, count - #responses) do
            local number = #responses + i
            local host = self.hosts[number % #self.hosts + 1]
            connections[i] = host:connect():send(type(path) == "function" and path(number) or path)
        end
        for _, connection in ipairs(connections) do
            table.insert(responses, connection:receive())
            connection:close()
        end
    end
    return responses
end

-- How many of those are served.
function Fleet:admitted(...)
    return #tablex.filter(self:send(...), function(response)
        assert(response.status == 200 or response.status == 429, response.status)
        return response.status == 200
    end)
end

-- The `Retry-After` of a request that each host must refuse. They may differ by a second.
function Fleet:wait(path)
    local waits = {}
    for i, host in ipairs(self.hosts) do
        local response = host:get(path)
        assert(response.status == 429, response.status)
        waits[i] = tonumber(response.headers["retry-after"])
    end
    assert(math.abs(waits[1] - waits[#waits]) <= 1, table.concat(waits, " and "))
    return waits[1]
end

-- Runs "COMMAND ARGUMENTS" on the first host's nginx.conf. Returns its output and its exit code.
function Fleet:try(words)
    local command, arguments = words:match("^(%S+)(.*)$")
    local line = "env %s ratelimitly %s %s/nginx.conf %s"
    return system.try(line:format(on_clock(self.clocks[0]) or "", command, self.hosts[1].dir, arguments))
end

function Fleet:run(words)
    local output, code = self:try(words)
    assert(code == 0, output)
    return output
end

-- What the store has counted, which leaves out what the hosts have yet to tell it.
function Fleet:used(bucket)
    return tonumber(self:run("peek " .. bucket):match("used +(%d+)"))
end

function Fleet:await_used(bucket, tokens)
    local output
    -- Under an impatient policy, a peek may time out.
    local is_reached = pcall(system.await, "the usage", function()
        output = self:try("peek " .. bucket)
        return tonumber(output:match("^used +(%d+)")) == tokens
    end, 15)
    assert(is_reached, ("%s has not used %d:\n%s"):format(bucket, tokens, output))
end

function Fleet:reload()
    for _, host in ipairs(self.hosts) do
        host:reload()
    end
end

function Fleet:restart_server()
    self.server:stop()
    self.server:start()
end

function Fleet:allow_log(...)
    for _, host in ipairs(self.hosts) do
        host:allow_log(...)
    end
    return self
end

return _M
