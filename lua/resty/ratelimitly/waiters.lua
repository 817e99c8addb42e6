-- The requests that are waiting for a check, each on a semaphore of its own.
--
-- nginx may kill a waiting coroutine, so nothing here depends on one resuming: the core names every
-- check when it is ready, and a waiter is reused only if its own request gives it back. One that was
-- abandoned is garbage, and can never wake a stranger.

local semaphore = require("ngx.semaphore")

local MAX_IDLE = 1024

---@class ratelimitly.Waiter
---@field id integer names it in a request's state, where a check's ID would make a new string each time
---@field semaphore ngx.semaphore a post means only that `check` may have changed
---@field check integer? what it waits for; absent once that is ready
---@field follower ratelimitly.Waiter? another light thread of the request, which waits for the same check

---By check, the waiter that began it.
---@type table<integer, ratelimitly.Waiter>
local pending = {}
---@type ratelimitly.Waiter[]
local idle = {}
local pending_count, idle_count, made = 0, 0, 0

local _M = {}

---@param check integer
---@return ratelimitly.Waiter
function _M.enlist(check)
    local waiter, first = idle[idle_count], pending[check]
    if waiter then
        idle[idle_count] = nil
        idle_count = idle_count - 1
    else
        made = made + 1
        waiter = { id = made, semaphore = assert(semaphore.new()) }
    end
    if first then
        first.follower, waiter.follower = waiter, first.follower
    else
        pending[check] = waiter
    end
    waiter.check, pending_count = check, pending_count + 1
    return waiter
end

---@param waiter ratelimitly.Waiter that has been woken
function _M.release(waiter)
    if idle_count < MAX_IDLE then
        idle_count = idle_count + 1
        idle[idle_count] = waiter
    end
end

---Wakes a check's waiters, of which the one that began it must be the first to run.
---@param check integer
function _M.wake(check)
    local waiter = pending[check]
    if not waiter then
        return
    end
    local follower = waiter.follower
    pending[check], pending_count, waiter.follower, waiter.check = follower, pending_count - 1, nil, nil
    waiter.semaphore:post(1)
    -- LuaJIT gives up compiling a loop that mostly runs once, and its callers too.
    if follower then
        _M.wake(check)
    end
end

---Makes the waiters look up, although none has its answer.
function _M.nudge()
    for _, waiter in pairs(pending) do
        waiter.semaphore:post(1)
    end
end

---@param id integer of a waiter that has begun a check
---@return integer? check absent unless it is still waiting
function _M.check_of(id)
    for check, waiter in pairs(pending) do
        if waiter.id == id then
            return check
        end
    end
end

---@return integer
function _M.pending()
    return pending_count
end

return _M
