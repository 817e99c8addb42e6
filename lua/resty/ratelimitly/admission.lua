-- Gets one scope's decision for the request at hand. It has no effect on the response.

local ledgers = require("resty.ratelimitly.ledger")
local pump = require("resty.ratelimitly.pump")
local report = require("resty.ratelimitly.report")
local supervisor = require("resty.ratelimitly.supervisor")
local variables = require("resty.ratelimitly.variables")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

local _M = {}

---Waits while another light thread of this request is asking for one of the scope's items.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@return string? ledger as it then stands
local function await_leaders(config, scope)
    local ledger = ledgers.read()
    while ledger do
        local leader = config.handle:leader(ledger, scope.index)
        if not leader then
            break
        end
        local answered = not waiters.is_pending(leader)
        ngx.sleep(0.001)
        if answered then
            -- It has had a turn to record its answer. If it has not, it was killed.
            ledgers.write(config.handle:forget(ledgers.read(), leader))
        end
        ledger = ledgers.read()
    end
    return ledger
end

---May yield.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@param enforce boolean whether the caller will send the refusal
---@return ratelimitly.core.Decision
function _M.decide(config, scope, enforce)
    local before = await_leaders(config, scope)
    local usable = scope.asks and config:start()
    local upstreams = report.upstreams_before(config, scope)
    variables.read(config, scope.slots)

    local waiter = waiters.acquire()
    local index, ledger, queued = config.handle:begin(waiter.inquiry, before, scope.index, enforce, upstreams, usable)
    if index and queued then
        pump.flush()
    elseif not index then
        ledgers.write(ledger)
        supervisor.await(waiter, config.connection)
        -- Another light thread may have written the ledger meanwhile.
        local current = ledgers.read()
        if current == ledger then
            current = before
        end
        index, ledger = config.handle:finish(waiter.inquiry, current)
    end
    waiters.release(waiter)
    ledgers.write(ledger)
    return config.decisions[index]
end

return _M
