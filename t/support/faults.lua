-- An nginx to inflict faults on, and ways to look inside its worker.

local json = require("dkjson")
local socket = require("socket")
local system = require("support.system")
local world = require("support.world")

local SCOPES = [[
    ratelimitly_zone many bucket=many rate=4000000000r/s;
    ratelimitly_zone one bucket=one rate=1r/h;
    ratelimitly_zone user "bucket=user=$arg_user" rate=${arg_rate}r/h;
    scope many { ratelimitly zone=many; }
    scope one { ratelimitly zone=one; }
    scope user { ratelimitly zone=user; }
]]

local SERVER = [[
    location ~ ^/run/(\d+)$ {
        content_by_lua_block { ngx.print(assert(loadfile("{{dir}}/" .. ngx.var[1] .. ".lua"))()) }
    }
    location ~ ^/(?<scope>\w+) {
        access_by_lua_block { rl.access(ngx.var.scope) }
        content_by_lua_block { ngx.print("ok") }
    }
]]

local _M = {}

-- Three scopes: /many never runs out, /one allows one request, and /user?user=U&rate=N allows N to
-- each U. Without a decision they answer 503, unless `fail` names another policy.
function _M.directives(reach, fail)
    return ("%s ratelimitly_fail %s; ratelimitly_status unavailable=503; %s"):format(reach, fail or "close", SCOPES)
end

-- Takes the options of `world.nginx`, and `fail`. Denials may be logged.
function _M.nginx(reach, options)
    options = options or {}
    options.directives, options.server = _M.directives(reach, options.fail), SERVER .. (options.server or "")
    return world.nginx(options):allow_log("ratelimitly: limited")
end

local scripts = 0

-- A path that runs Lua in a worker, and answers with what that returns.
function _M.script(nginx, source)
    scripts = scripts + 1
    system.write(("%s/%d.lua"):format(nginx.dir, scripts), source)
    return "/run/" .. scripts
end

-- Runs Lua in a worker. What it returns is read as JSON.
function _M.run(nginx, source, connection)
    local response = (connection or nginx):get(_M.script(nginx, source))
    assert(response.status == 200, nginx:log())
    return (json.decode(response.body))
end

function _M.await_pending(nginx, count)
    system.await(count .. " requests to be pending", function()
        return _M.run(nginx, 'return require("resty.ratelimitly.waiters").pending()') == count
    end)
end

function _M.timers(nginx)
    return _M.run(nginx, "return ngx.timer.running_count() + ngx.timer.pending_count()")
end

-- The pid of a worker that serves.
function _M.worker(nginx)
    return tonumber(nginx:get("/status").headers["x-worker"])
end

-- Sums up a response as `Nginx:result` does.
function _M.result(response)
    return response.status .. " " .. tostring(response.headers["x-outcome"])
end

-- Stops a process, and waits until all its threads have stopped.
function _M.freeze(pid)
    assert(system.signal(pid, "STOP"))
    system.await(pid .. " to stop", function()
        return not system.run("cat /proc/" .. pid .. "/task/*/stat"):find("%) [^T] ")
    end)
end

-- For the specs whose fault is that time goes by.
function _M.let_pass(seconds)
    system.sleep(seconds)
end

function _M.resident_kb(pid)
    return tonumber(system.read("/proc/" .. pid .. "/status"):match("VmRSS:%s*(%d+)"))
end

-- A worker has dropped its privileges, so only it may list its descriptors.
local DESCRIPTORS = [[
    local ffi = require("ffi")
    pcall(ffi.cdef, "long readlink(const char *, char *, size_t);")
    local name, names = ffi.new("char[256]"), {}
    for fd = 0, 4095 do
        local length = tonumber(ffi.C.readlink("/proc/self/fd/" .. fd, name, 256))
        names[#names + 1] = length > 0 and ('{"fd":%d,"name":"%s"}'):format(fd, ffi.string(name, length)) or nil
    end
    return "[" .. table.concat(names, ",") .. "]"
]]

-- The worker's descriptors, each with `fd` and `name`.
function _M.descriptors(nginx)
    return _M.run(nginx, DESCRIPTORS)
end

-- The worker's IPv4 UDP sockets, each with `port` and `inode`. Those of the doorbell have `bell`.
function _M.udp_sockets(nginx)
    local own, sockets = {}, {}
    for _, descriptor in ipairs(_M.descriptors(nginx)) do
        own[descriptor.name] = true
    end
    local row = "%d+: (%x+):(%x+) " .. ("%S+ +"):rep(7) .. "(%d+)"
    for ip, port, inode in system.read("/proc/net/udp"):gmatch(row) do
        if own["socket:[" .. inode .. "]"] then
            own["socket:[" .. inode .. "]"] = nil
            table.insert(sockets, { port = tonumber(port, 16), inode = inode, bell = ip ~= "00000000" })
        end
    end
    return sockets
end

-- Sends `count` datagrams to a loopback port, going round the list.
function _M.flood(port, datagrams, count)
    local udp = assert(socket.udp4())
    for i = 1, count do
        assert(udp:sendto(datagrams[i % #datagrams + 1], "127.0.0.1", port))
    end
    udp:close()
end

-- A command that sends `count` requests, `streams` at a time, over HTTP/2.
function _M.h2load(nginx, path, count, streams)
    local url = system.quote("http://127.0.0.1:" .. nginx.h2_port .. path)
    return ("h2load -n %d -c %d -m %d %s"):format(count, math.ceil(streams / 100), math.min(streams, 100), url)
end

-- Reloads 20 times under load. Returns the distinct results, and the longest that old
-- workers stayed after their last request.
function _M.reload_under_load(reach, fail)
    local nginx = _M.nginx(reach, {
        workers = 2,
        fail = fail,
        http = "lua_shared_dict results 1m; lua_shared_dict latest 1m;",
        server = [[
            log_by_lua_block {
                ngx.shared.latest:set(ngx.worker.pid(), ngx.now())
                if ngx.var.uri == "/many" then
                    ngx.shared.results:incr(ngx.status .. " " .. ngx.var.ratelimitly_outcome, 1, 0)
                end
            }
        ]],
    })
    nginx:allow_log("ratelimitly: timeout")
    local load = world.spawn("wrk -t1 -c8 -d600s " .. nginx:url("/many"))
    local longest = 0
    for _ = 1, 20 do
        local old = system.await("two workers under load", function()
            local pids = nginx:workers()
            local source = "return ngx.shared.latest:get(%d) or ngx.shared.latest:get(%d) or 'null'"
            return #pids == 2 and _M.run(nginx, source:format(unpack(pids))) and pids
        end)
        nginx:reload()
        local gone = system.now()
        local source = "return math.max(ngx.shared.latest:get(%d) or 0, ngx.shared.latest:get(%d) or 0)"
        longest = math.max(longest, gone - _M.run(nginx, source:format(unpack(old))))
    end
    load:stop()
    local results = [[
        local quoted = {}
        for i, result in ipairs(ngx.shared.results:get_keys()) do quoted[i] = '"' .. result .. '"' end
        return "[" .. table.concat(quoted, ",") .. "]"
    ]]
    return _M.run(nginx, results), longest
end

return _M
