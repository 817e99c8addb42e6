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

---@type "stopped"|"starting"|"running"|"failed"|"draining"
local state = "stopped"
-- The attempts to start since the pump last ran well, and when the next may be made.
local attempts = 0
local next_attempt = 0

local _M = {}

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
    log.recovered("driver")
end

---@param premature boolean
local function run(premature)
    if premature or state == "running" or state == "draining" then
        return
    end
    local doorbell, err = pump.open_doorbell()
    if not doorbell then
        fail("cannot open the doorbell: " .. err)
        return
    end

    state = "running"
    local fault = pump.run(doorbell, note_heartbeat)
    if fault then
        fail(fault)
    else
        state = "stopped"
        pump.chores()
        _M.ensure()
    end
    waiters.nudge()
end

local function start()
    attempts = attempts + 1
    if not native.claim() then
        fail("another Lua VM of this process runs the client: lua_code_cache off is not supported")
    elseif ngx.worker.exiting() then
        state = "draining"
    else
        state = "starting"
        postpone()
        local ok, err = ngx.timer.at(0, run)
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
local function stand_in()
    if pump.turn() and state == "draining" then
        pump.chores()
    end
end

---Yields until the core has answered the waiter's inquiry, or is long overdue.
---@param waiter ratelimitly.Waiter whose inquiry the core has just taken
---@param connection ratelimitly.core.Connection
function _M.await(waiter, connection)
    waiters.enlist(waiter)
    pump.flush()
    local give_up
    while waiter.pending do
        local attempt = state == "starting" and attempts
        if not waiter.semaphore:wait(pause()) then
            stand_in()
            -- nginx drops a timer that it has no room for, and tells nobody.
            if state == "starting" and attempt == attempts and not ngx.worker.exiting() then
                fail("the timer did not run; lua_max_running_timers or worker_connections is too low")
            end
            local now = native.clock()
            give_up = give_up or now + connection.patience
            if now > give_up then
                return
            end
        end
    end
end

return _M
