-- The worker's one timer, which connects nginx's event loop with the core.
--
-- It has two light threads. The flusher is woken by the first request of an event-loop turn and
-- runs at the end of that turn, so requests leave in a batch and a lone one is not delayed. The
-- listener waits at the doorbell, which the core's thread rings with outcomes and as a heartbeat.

local log = require("resty.ratelimitly.log")
local monotonic_time = require("resty.core.time").monotonic_time
local native = require("resty.ratelimitly.native")
local semaphore = require("ngx.semaphore")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

-- Seconds that a waiter allows past its horizon before it looks for itself.
local SLACK = 0.05
-- Seconds of silence at the doorbell that mean it is broken. The heartbeat comes four times a second.
local DEAF = 10
local RETRY_PAUSES = { 1, 2, 4, 5 }
local YIELDABLE = {
    server_rewrite = true,
    rewrite = true,
    access = true,
    precontent = true,
    content = true,
    timer = true,
    ssl_client_hello = true,
    ssl_cert = true,
    ssl_session_fetch = true,
}

---Present while the timer runs.
---@type ngx.semaphore?
local flush_signal
local flush_due = false
-- Since the timer last ran well: the attempts to start it, when to make the next, whether the latest failed.
local attempts, next_attempt, failed = 0, 0, false
-- How often nginx has run the timer. It drops one that it has no room for, and tells nobody.
local runs = 0
---@type fun()?
local extra_chores
---@type integer[]
local finished = {}

local _M = {}

---@return boolean chores
local function turn()
    local length, chores = native.turn(finished)
    waiters.wake(finished, length)
    return chores
end

---@return boolean alive whether the core's thread is
local function do_chores()
    local notices, alive = native.chores()
    for _, notice in ipairs(notices) do
        if not notice.cause then
            ngx.log(ngx.INFO, "ratelimitly: debug: ", notice.text)
        elseif notice.text then
            log.problem(notice.cause, notice.text)
        else
            log.recovered(notice.cause)
        end
    end
    log.review()
    if extra_chores then
        extra_chores()
    end
    return alive
end

local function postpone()
    next_attempt = monotonic_time() + RETRY_PAUSES[math.min(math.max(attempts, 1), #RETRY_PAUSES)]
end

---@param why any
local function fail(why)
    failed = true
    postpone()
    log.problem("driver", tostring(why) .. "; requests follow the fail policy until it restarts")
end

---@param signal ngx.semaphore
local function flush_forever(signal)
    while true do
        signal:wait(3600)
        flush_due = false
        turn()
    end
end

---Returns when the worker may exit, or with the reason that it cannot go on.
---@param doorbell udpsock
---@return string?
local function listen(doorbell)
    ---@type string?, string?
    local rung, err = "", nil
    while true do
        if turn() then
            if not do_chores() then
                return "the core's thread has stopped"
            end
            attempts, next_attempt = 0, 0
            log.recovered("driver")
            if ngx.worker.exiting() and waiters.pending() == 0 then
                return nil
            end
        end
        if not rung then
            -- A process that was stopped for long wakes to a timeout. A new doorbell cures that too.
            return err ~= "timeout" and "the doorbell failed: " .. err or nil
        end
        rung, err = doorbell:receive(1)
    end
end

---@return udpsock?, string?
local function open_doorbell()
    local port, password = native.doorbell()
    if not port then
        return nil, password
    end
    local doorbell = ngx.socket.udp()
    doorbell:settimeout(DEAF * 1000)
    -- A cosocket cannot tell its own port, so it speaks first.
    local ok, err = doorbell:setpeername("127.0.0.1", port)
    if ok then
        ok, err = doorbell:send(password)
    end
    return ok and doorbell or nil, err
end

---@param premature boolean
local function drive(premature)
    runs = runs + 1
    if premature then
        -- A post from a premature timer wakes nobody, and requests may still be draining.
        ngx.timer.at(0, drive)
        return
    elseif flush_signal then
        return
    end
    local doorbell, err = open_doorbell()
    if not doorbell then
        fail("cannot open the doorbell: " .. err)
        return
    end

    flush_signal, flush_due, failed = assert(semaphore.new()), false, false
    local flusher, listener = ngx.thread.spawn(flush_forever, flush_signal), ngx.thread.spawn(listen, doorbell)
    local _, why = ngx.thread.wait(listener, flusher)
    flush_signal = nil
    ngx.thread.kill(flusher)
    ngx.thread.kill(listener)
    doorbell:close()
    if why then
        fail(why)
    else
        next_attempt = 0
        if waiters.pending() > 0 then
            _M.ensure()
        end
    end
    turn()
end

---Starts the timer if it is not running.
---@return boolean usable false while it cannot be started
function _M.ensure()
    if flush_signal then
        return true
    elseif monotonic_time() >= next_attempt then
        attempts, failed = attempts + 1, false
        postpone()
        if not native.claim() then
            fail("another Lua VM of this process runs the client: lua_code_cache off is not supported")
        else
            local ok, err = ngx.timer.at(0, drive)
            if not ok then
                fail("cannot start a timer: " .. err)
            end
        end
    end
    return not failed
end

---Sees that what was just queued in the core is sent by the end of this event-loop turn.
function _M.flush()
    if not flush_signal then
        turn()
    elseif not flush_due then
        flush_due = true
        flush_signal:post(1)
    end
end

---Yields until the core has finished the waiter's request.
---@param waiter ratelimitly.Waiter whose ticket the core has just taken
---@param horizon number in seconds
---@return string result
function _M.await(waiter, horizon)
    waiters.enlist(waiter)
    _M.flush()
    local runs_before = not flush_signal and runs
    -- Twice, because a worker that was blocked may only now send, or its thread only now read.
    for _ = 1, 2 do
        local woken = waiter.semaphore:wait(horizon + SLACK)
        if not woken then
            turn()
            woken = waiter.result ~= nil and waiter.semaphore:wait(0)
            if runs == runs_before and not failed then
                fail("the timer did not run; lua_max_running_timers or worker_connections is too low")
            end
        end
        if woken then
            waiters.release(waiter)
            return waiter.result
        end
    end
    return "timeout"
end

---Raises, for the caller's caller, in a phase that cannot wait.
function _M.require_yieldable()
    local phase = ngx.get_phase()
    if not YIELDABLE[phase] then
        error(("ratelimitly: check() must yield, which the %s phase does not allow"):format(phase), 3)
    end
end

---@param chores fun() called on every heartbeat
function _M.on_chores(chores)
    extra_chores = chores
end

return _M
