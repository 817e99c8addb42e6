-- Keeps the pump running, and lets requests wait whether it runs or not.
--
--   stopped   no request has needed it yet, or it has ended without a fault
--   starting  its timer is set
--   running   it wakes the requests
--   failed    requests follow the fail policy until the next attempt
--   draining  the worker is exiting and must not be held by a timer, so requests poll

local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")
local pump = require("resty.ratelimitly.pump")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

-- Seconds between attempts to start, as they go on failing.
local RETRY_PAUSES = { 1, 2, 4, 5 }
-- Seconds between a waiter's own looks at the core while the pump runs, in case that is stuck.
local BACKSTOP = 1
-- Seconds after which a timer that has not run never will.
local TIMER_LOST = 0.5
local DAY = 86400

---@type "stopped"|"starting"|"running"|"failed"|"draining"
local state = "stopped"
-- The attempts to start since the pump last ran well, and when the next may be made.
local attempts = 0
local next_attempt = 0
local attempted_at = 0
local watching_for_exit = false

local _M = {}

---Kong replaces `ngx.timer.at` with a scheduler that starts late, and keeps nginx's own.
---@param delay number
---@param callback fun(premature: boolean)
---@return any ok
---@return string? err
local function timer_at(delay, callback)
    return (rawget(_G, "native_timer_at") or ngx.timer.at)(delay, callback)
end

---nginx runs pending timers as soon as a worker starts to exit, and tells running ones nothing.
---This one passes the news on, so that the pump closes its socket before nginx can complain of it.
local function watch_for_exit()
    if watching_for_exit then
        return
    end
    watching_for_exit = timer_at(DAY, function(premature)
        watching_for_exit = false
        if premature then
            native.ring()
        end
    end) ~= nil
end

local function postpone()
    next_attempt = native.clock() + (RETRY_PAUSES[math.max(attempts, 1)] or RETRY_PAUSES[#RETRY_PAUSES])
end

---@param why any
local function fail(why)
    state = "failed"
    postpone()
    log.problem("driver", tostring(why) .. "; requests follow the fail policy until it restarts")
end

local function note_heartbeat()
    attempts = 0
    watch_for_exit()
    log.recovered("driver")
end

local function drain()
    state = "draining"
    native.close()
    pump.turn()
end

---@param premature boolean
local function run(premature)
    if state == "running" then
        return
    elseif premature or ngx.worker.exiting() then
        drain()
        return
    end
    local doorbell, err = pump.open_doorbell()
    if not doorbell then
        fail("cannot open the doorbell: " .. err)
        return
    end

    state = "running"
    watch_for_exit()
    local fault = pump.run(doorbell, note_heartbeat)
    if fault then
        fail(fault)
    else
        state = "stopped"
        pump.maintain()
        _M.ensure()
    end
    waiters.nudge()
end

local function start()
    attempts = attempts + 1
    if not native.is_only_vm(ngx.config.subsystem == "stream") then
        fail("another Lua VM of this process runs the client: lua_code_cache off is not supported")
    elseif ngx.worker.exiting() then
        drain()
    else
        state = "starting"
        attempted_at = native.clock()
        postpone()
        local ok, err = timer_at(0, run)
        if not ok then
            fail("cannot start a timer: " .. err)
        end
    end
end

---Starts the pump if it is not running.
---@return boolean usable false while it cannot be started
function _M.ensure()
    if state == "running" or state == "draining" then
        return true
    elseif state == "stopped" or native.clock() >= next_attempt then
        start()
    end
    return state ~= "failed"
end

---@return number seconds
local function pause()
    if state == "running" then
        return BACKSTOP
    end
    -- One waiter's look serves them all.
    return math.min(0.1, 0.001 * (1 + waiters.pending() / 16))
end

---Does the pump's work once, from a request that has slept and was not woken.
---@param now number
local function stand_in(now)
    if pump.turn() and state == "draining" then
        pump.maintain()
    end
    -- nginx drops a timer that it has no room for, and tells nobody.
    if state == "starting" and now - attempted_at > TIMER_LOST then
        fail("the timer did not run; lua_max_running_timers or worker_connections is too low")
    end
end

---Yields until a waiter's check is ready, or long overdue, and then releases the waiter.
---@param waiter ratelimitly.Waiter
---@param session ratelimitly.core.Session
function _M.await(waiter, session)
    pump.flush()
    local give_up
    while waiter.check do
        if not waiter.semaphore:wait(pause()) then
            local now = native.clock()
            stand_in(now)
            give_up = give_up or now + session.patience
            if now > give_up and waiter.check then
                waiters.wake(waiter.check)
            end
        end
    end
    waiters.release(waiter)
end

return _M
