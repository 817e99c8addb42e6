-- Moves work between nginx's event loop and the core, from inside the worker's one long timer.
--
-- It has two light threads. The flusher is woken by the first request of an event-loop turn and
-- runs at the end of that turn, so requests leave in batches and a lone one is not delayed. The
-- listener waits at the doorbell, which the core's thread rings with answers and as a heartbeat.

local log = require("resty.ratelimitly.log")
local metrics = require("resty.ratelimitly.metrics")
local native = require("resty.ratelimitly.native")
local semaphore = require("ngx.semaphore")
local unlogged = require("resty.ratelimitly.unlogged")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx
-- Where the core lists the checks that have become ready.
---@type integer[]
local ready = {}

-- Seconds of silence at the doorbell that mean it is broken. The heartbeat comes four times a second.
local DEAF = 10

---Present while the pump runs.
---@type ngx.semaphore?
local flush_signal
local flush_due = false

local _M = {}

---Sends what is queued and wakes the requests that have their answers.
---@return boolean due whether `maintain` is due
function _M.turn()
    local count, due = native.turn(ready)
    for i = 1, count do
        waiters.wake(ready[i])
    end
    return due
end

---@return boolean alive whether the core's thread is
function _M.maintain()
    local notices, problems, alive = native.maintain(metrics.worker_id())
    for _, problem in ipairs(problems) do
        log.problem(problem.cause, problem.text)
    end
    for _, notice in ipairs(notices) do
        log.notice(notice)
    end
    log.review()
    -- The accounts may have found payments due.
    _M.turn()
    return alive
end

---Sees that what was just queued in the core is sent by the end of this event-loop turn.
function _M.flush()
    if not flush_signal then
        _M.turn()
    elseif not flush_due then
        flush_due = true
        flush_signal:post(1)
    end
end

---@param signal ngx.semaphore
local function flush_forever(signal)
    while true do
        local pause = unlogged.review()
        if ngx.worker.exiting() and not unlogged.is_watching() then
            native.ring()
        end
        signal:wait(pause or 3600)
        flush_due = false
        _M.turn()
    end
end

---@param doorbell udpsock
---@param on_heartbeat fun()
---@return string? fault
local function listen(doorbell, on_heartbeat)
    while true do
        if _M.turn() then
            if not _M.maintain() then
                return "the core's thread has stopped"
            end
            on_heartbeat()
        end
        -- If the reply to a payment were left unread, another worker would make that payment again.
        -- And a reservation that nobody watched could hold its token for as long as this worker stays.
        if ngx.worker.exiting() and native.close() and not unlogged.is_watching() then
            return nil
        end
        local rung, err = doorbell:receive(1)
        if err == "timeout" or (err and ngx.worker.exiting()) then
            -- A process that was stopped for long wakes to a timeout. A new doorbell cures that too.
            return nil
        elseif not rung then
            return "the doorbell failed: " .. err
        end
    end
end

---@return udpsock?, string?
function _M.open_doorbell()
    local bell, why = native.doorbell()
    if not bell then
        return nil, why
    end
    local doorbell = ngx.socket.udp()
    doorbell:settimeout(DEAF * 1000)
    -- A cosocket cannot tell its own port, so it speaks first.
    local ok, err = doorbell:setpeername("127.0.0.1", bell.port)
    if ok then
        ok, err = doorbell:send(bell.password)
    end
    if not ok then
        return nil, err
    end
    return doorbell
end

---Pumps until the worker exits, the doorbell goes quiet or something breaks. Call it in a timer.
---@param doorbell udpsock
---@param on_heartbeat fun()
---@return any fault absent unless something broke
function _M.run(doorbell, on_heartbeat)
    flush_signal = assert(semaphore.new())
    flush_due = false
    local flusher = ngx.thread.spawn(flush_forever, flush_signal)
    local listener = ngx.thread.spawn(listen, doorbell, on_heartbeat)
    local _, fault = ngx.thread.wait(listener, flusher)
    flush_signal = nil
    ngx.thread.kill(flusher)
    ngx.thread.kill(listener)
    doorbell:close()
    _M.turn()
    return fault
end

return _M
