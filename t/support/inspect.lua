-- Ways to look inside a worker of an nginx that support/faults.lua started.

local json = require("dkjson")
local system = require("support.system")

local _M = {}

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

-- The pump and the watch for an exit make two.
function _M.timers(nginx)
    return _M.run(nginx, "return ngx.timer.running_count() + ngx.timer.pending_count()")
end

-- The pid of a worker that serves.
function _M.worker(nginx)
    return tonumber(nginx:get("/status").headers["x-worker"])
end

-- Stops a process, and waits until all its threads have stopped.
function _M.freeze(pid)
    assert(system.signal(pid, "STOP"))
    system.await(pid .. " to stop", function()
        return not system.run("cat /proc/" .. pid .. "/task/*/stat"):find("%) [^T] ")
    end)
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

return _M
