-- The requests that are waiting for the core, each on a semaphore of its own.
--
-- nginx may kill a waiting coroutine, so nothing here depends on one resuming: the core returns
-- every ticket, and a waiter is reused only if its own request gives it back. One that was
-- abandoned is garbage, and its answer can never reach a stranger.

local native = require("resty.ratelimitly.native")
local semaphore = require("ngx.semaphore")

local MAX_IDLE = 1024

---@class ratelimitly.Waiter
---@field ticket integer
---@field inquiry ratelimitly.core.InquiryOwner keeps the core's inquiry for the ticket alive
---@field semaphore ngx.semaphore a post means only that `pending` is worth another look
---@field pending boolean the core has not returned its ticket yet

---@type table<integer, ratelimitly.Waiter>
local pending = {}
local pending_count = 0
---@type ratelimitly.Waiter[]
local idle = {}
local idle_count = 0
local tickets = 0

local _M = {}

---@return ratelimitly.Waiter
function _M.acquire()
    if idle_count == 0 then
        tickets = tickets + 1
        return {
            ticket = tickets,
            inquiry = native.inquiry(tickets),
            semaphore = assert(semaphore.new()),
            pending = false,
        }
    end
    local waiter = idle[idle_count]
    idle[idle_count] = nil
    idle_count = idle_count - 1
    return waiter
end

---@param waiter ratelimitly.Waiter
function _M.release(waiter)
    if idle_count < MAX_IDLE and not waiter.pending then
        idle_count = idle_count + 1
        idle[idle_count] = waiter
    else
        waiter.inquiry:free()
    end
end

---Registers a waiter whose inquiry the core has taken.
---@param waiter ratelimitly.Waiter
function _M.enlist(waiter)
    waiter.pending = true
    pending[waiter.ticket] = waiter
    pending_count = pending_count + 1
end

---@param ticket integer one that the core has returned
function _M.wake(ticket)
    local waiter = pending[ticket]
    pending[ticket] = nil
    pending_count = pending_count - 1
    waiter.pending = false
    waiter.semaphore:post(1)
end

---Makes every waiter look up, although none has its answer.
function _M.nudge()
    for _, waiter in pairs(pending) do
        waiter.semaphore:post(1)
    end
end

---@param ticket integer
---@return boolean
function _M.is_pending(ticket)
    return pending[ticket] ~= nil
end

---@return integer
function _M.pending()
    return pending_count
end

return _M
