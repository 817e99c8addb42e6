-- Gets one scope's decision for the request at hand. It has no effect on the response.

local ledgers = require("resty.ratelimitly.ledger")
local pump = require("resty.ratelimitly.pump")
local report = require("resty.ratelimitly.report")
local supervisor = require("resty.ratelimitly.supervisor")
local variables = require("resty.ratelimitly.variables")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

-- Whether several light threads may share a request's ledger.
local shared = false

local _M = {}

---Waits while another light thread of this request is asking for one of the scope's items.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@param ledger string?
---@return string? ledger as it then stands
local function await_leaders(config, scope, ledger)
    while ledger do
        local leader = config.handle.leader(ledger, scope.index)
        if not leader then
            break
        end
        local answered = not waiters.is_pending(leader)
        ngx.sleep(0.001)
        if answered then
            -- It has had a turn to record its answer. If it has not, it was killed.
            ledgers.write(config.handle.forget(ledgers.read(), leader))
        end
        ledger = ledgers.read()
    end
    return ledger
end

---Waits for the servers, and returns what `finish` does.
---@param config ratelimitly.Config
---@param waiter ratelimitly.Waiter
---@param ledger string? as it stood before the wait
---@return integer, string, number?
local function await_answers(config, waiter, ledger)
    if shared then
        ledgers.write(config.handle.lead(waiter.ticket, ledger))
    end
    supervisor.await(waiter, config.connection)
    if shared then
        ledger = ledgers.read()
    end
    return config.handle.finish(waiter.ticket, ledger)
end

---From now on, expects that light threads of one request may decide at the same time. `access`
---alone never leads to that, since it ends the handler, and is spared the cost.
function _M.expect_light_threads()
    shared = true
end

---May yield.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@param enforce boolean whether the caller will send the refusal
---@return ratelimitly.core.Decision
---@return number? hold the seconds that a zone's `delay` asks for
function _M.decide(config, scope, enforce)
    local before = ledgers.read()
    if before and shared then
        before = await_leaders(config, scope, before)
    end
    local usable = scope.asks and config:start()
    local upstreams = report.upstreams_before(config, scope)
    variables.read(config, scope.slots)

    local waiter = waiters.acquire()
    local index, ledger, queued = config.handle.begin(waiter.ticket, before, scope.index, enforce, upstreams, usable)
    local hold
    if not index then
        index, ledger, hold = await_answers(config, waiter, before)
    elseif queued then
        pump.flush()
    end
    waiters.release(waiter)
    ledgers.write(ledger)
    return config.decisions[index], hold
end

return _M
