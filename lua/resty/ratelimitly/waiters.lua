-- The requests that are waiting for the core, each on a semaphore of its own.
--
-- nginx may kill a waiting coroutine, so nothing here depends on one resuming: the core returns
-- every ticket, and a waiter is reused only if its own request gives it back. One that was
-- abandoned is garbage, along with any late post, and can never wake a stranger.

local native = require("resty.ratelimitly.native")
local semaphore = require("ngx.semaphore")

local RESULTS = native.results
local MAX_IDLE = 1024

---What the servers said about each zone and guard: `rows` times five numbers. They are the item;
---then for a zone its limit, window in ms, tokens used and deficit, and for a guard its threshold,
---0, the latency and 1 if it failed.
---@class ratelimitly.Figures
---@field rows integer
---@field [integer] integer

---@class ratelimitly.Waiter: ratelimitly.Figures
---@field ticket integer
---@field semaphore ngx.semaphore
---@field result string? set when the core has finished

---@type table<integer, ratelimitly.Waiter>
local waiting = {}
local pending = 0
---@type ratelimitly.Waiter[]
local idle = {}
local idle_count = 0
local tickets = 0

local _M = {}

---@return ratelimitly.Waiter
function _M.acquire()
    if idle_count == 0 then
        tickets = tickets + 1
        return { ticket = tickets, semaphore = assert(semaphore.new()), rows = 0 }
    end
    local waiter = idle[idle_count]
    idle[idle_count], idle_count = nil, idle_count - 1
    return waiter
end

---Gives back a waiter that holds no post. Its figures stay readable until the caller yields.
---@param waiter ratelimitly.Waiter
function _M.release(waiter)
    if idle_count < MAX_IDLE then
        idle_count = idle_count + 1
        idle[idle_count] = waiter
    end
end

---Registers a waiter whose ticket the core has taken.
---@param waiter ratelimitly.Waiter
function _M.enlist(waiter)
    waiter.result = nil
    waiting[waiter.ticket], pending = waiter, pending + 1
end

---Hands out what `native.turn` wrote, and wakes the requests.
---@param finished integer[]
---@param length integer
function _M.wake(finished, length)
    local at = 1
    while at <= length do
        local ticket, rows = finished[at], finished[at + 2]
        local waiter = waiting[ticket]
        waiting[ticket], pending = nil, pending - 1
        waiter.result, waiter.rows = RESULTS[finished[at + 1]], rows
        for i = 1, 5 * rows do
            waiter[i] = finished[at + 2 + i]
        end
        waiter.semaphore:post(1)
        at = at + 3 + 5 * rows
    end
end

---@return integer
function _M.pending()
    return pending
end

return _M
