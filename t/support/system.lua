-- Files, commands and processes.

local ffi = require("ffi")
local socket = require("socket")

ffi.cdef("int kill(int pid, int signal); int fcntl(int fd, int command, ...);")

local SIGNALS = { HUP = 1, INT = 2, QUIT = 3, KILL = 9, TERM = 15, CONT = 18, STOP = 19 }

local _M = { now = socket.gettime, sleep = socket.sleep }

-- Where the project is installed; `make specs` sets it.
_M.prefix = assert(os.getenv("RATELIMITLY_PREFIX"), "run the specs through make")

function _M.quote(word)
    return "'" .. tostring(word):gsub("'", [['\'']]) .. "'"
end

-- Returns nil for a file that cannot be read.
function _M.read(path)
    local file = io.open(path, "rb")
    if not file then
        return nil
    end
    local text = file:read("*a")
    file:close()
    return text
end

-- Replaces the file in one step, so that no reader sees half of it.
function _M.write(path, text)
    local file = assert(io.open(path .. ".new", "wb"))
    assert(file:write(text))
    file:close()
    assert(os.rename(path .. ".new", path))
    return path
end

-- A child must not inherit our descriptors: it would hold our connections open, and wrk silently
-- ignores a socket whose number is high.
local function popen(command)
    local F_SETFD, FD_CLOEXEC = 2, ffi.new("int", 1)
    for fd = 3, 1023 do
        ffi.C.fcntl(fd, F_SETFD, FD_CLOEXEC)
    end
    return io.popen(command)
end

-- Runs a shell command. Returns its output, errors included, and its exit code.
function _M.try(command)
    local pipe = assert(popen("(" .. command .. ") 2>&1; printf '\\n%d' $?"))
    local output, code = pipe:read("*a"):match("^(.*)\n(%d+)$")
    pipe:close()
    return output, tonumber(code)
end

-- Like `try`, for a command that must succeed.
function _M.run(command)
    local output, code = _M.try(command)
    assert(code == 0, ("%s exited with %d:\n%s"):format(command, code, output))
    return output
end

-- Polls until `condition` returns a true value, and returns that.
function _M.await(what, condition, seconds)
    local give_up = _M.now() + (seconds or 20)
    while true do
        local result = condition()
        if result then
            return result
        elseif _M.now() > give_up then
            error("gave up waiting for " .. what, 2)
        end
        _M.sleep(0.01)
    end
end

local handed_out = {}
math.randomseed(socket.gettime() * 1e6)

-- A loopback port that is free for TCP and UDP. It lies below the kernel's ephemeral range, so no
-- client socket can take it before it is used.
function _M.free_port()
    for _ = 1, 1000 do
        local port = math.random(10000, 29999)
        local tcp, udp = socket.tcp4(), socket.udp4()
        local free = not handed_out[port] and tcp:bind("127.0.0.1", port) and udp:setsockname("127.0.0.1", port)
        tcp:close()
        udp:close()
        if free then
            handed_out[port] = true
            return port
        end
    end
    error("no free port")
end

function _M.signal(pid, name)
    return ffi.C.kill(pid, SIGNALS[name]) == 0
end

function _M.await_exit(pids)
    for _, pid in ipairs(pids) do
        _M.await("process " .. pid .. " to exit", function()
            return not _M.alive(pid)
        end)
    end
end

function _M.alive(pid)
    local state = (_M.read("/proc/" .. pid .. "/stat") or ""):match(".*%) (%a)")
    return state ~= nil and state ~= "Z"
end

-- The processor time of all a process's threads.
function _M.cpu_us(pid)
    local total = 0
    for line in _M.run("cat /proc/" .. pid .. "/task/*/schedstat"):gmatch("[^\n]+") do
        total = total + line:match("%d+") / 1000
    end
    return total
end

-- The variables under which a command's wall clock obeys libfaketime's `settings`.
function _M.fake_clock(settings)
    -- Running the wrapper would fail wherever a killed process of the same pid has left its semaphore.
    local library = _M.read(_M.run("command -v faketime"):match("%S+")):match("/[%w$/_-]+/libfaketimeMT%.so%.1")
    return ("%s DONT_FAKE_MONOTONIC=1 LD_PRELOAD=%s"):format(settings, _M.quote(library))
end

-- Removes what libfaketime leaves of a process that has ended.
function _M.forget_fake_clock(pid)
    os.remove("/dev/shm/faketime_shm_" .. pid)
    os.remove("/dev/shm/sem.faketime_sem_" .. pid)
end

function _M.children(parent)
    local pids = {}
    for pid in _M.try("pgrep -P " .. parent):gmatch("%d+") do
        table.insert(pids, tonumber(pid))
    end
    return pids
end

-- Some builds of nginx default these to folders that only root may write.
local TEMP_PATHS = ("client_body proxy fastcgi uwsgi scgi"):gsub("%S+", "%0_temp_path temp;")

-- Fills each {{name}} of a template. {{temp_paths}} needs no value.
function _M.fill(template, values)
    return (
        template:gsub("{{([%w_]+)}}", function(name)
            return tostring(
                (assert(name == "temp_paths" and TEMP_PATHS or values[name], "no value for {{" .. name .. "}}"))
            )
        end)
    )
end

local Process = {}
Process.__index = Process

-- Starts a command in the background, with its output appended to the file `log`.
function _M.spawn(command, log)
    local pipe = assert(popen(("echo $$; exec %s >>%s 2>&1 </dev/null"):format(command, _M.quote(log))))
    return setmetatable({ pid = tonumber(pipe:read("*l")), pipe = pipe, log_path = log }, Process)
end

function Process:output()
    return _M.read(self.log_path) or ""
end

function Process:alive()
    return self.pipe ~= nil and _M.alive(self.pid)
end

function Process:signal(name)
    assert(self.pipe and _M.signal(self.pid, name), "the process is gone")
end

function Process:wait(seconds)
    _M.await("process " .. self.pid .. " to exit", function()
        return not self:alive()
    end, seconds)
end

function Process:stop()
    if self.pipe then
        self:signal("TERM")
        self:signal("CONT")
        local stopped, err = pcall(self.wait, self)
        self:signal("KILL")
        self.pipe:close()
        self.pipe = nil
        _M.forget_fake_clock(self.pid)
        assert(stopped, err)
    end
end

return _M
