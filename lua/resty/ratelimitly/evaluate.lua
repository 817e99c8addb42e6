-- Asks the servers about a scope, and applies the fail policy when they give no decision.

local driver = require("resty.ratelimitly.driver")
local fallback = require("resty.ratelimitly.fallback")
local log = require("resty.ratelimitly.log")
local metrics = require("resty.ratelimitly.metrics")
local outcomes = require("resty.ratelimitly.outcomes")
local variables = require("resty.ratelimitly.variables")
local waiters = require("resty.ratelimitly.waiters")

---@type ratelimitly.Figures
local NO_FIGURES = { rows = 0 }

local REASONS = {
    limited = "a request was over its rate",
    shed = "a request failed a latency guard",
    timeout = "no server answered in time; `ratelimitly doctor` can tell why",
    no_server = "no server is known",
    send = "no server's address could be sent to",
    mismatch = "a reply did not answer the request's resources and guards",
    over_quota = "a window or buffer_size is over the key's quota",
    too_large = "a request is too large for a datagram",
    overload = "too many requests are waiting for a decision",
    breaker = "the breaker is open, so requests do not wait",
    not_running = "the client is not running",
}

---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope
---@param settled table<integer, true>?
---@param cause string
---@return ratelimitly.Outcome, ratelimitly.Figures
local function without_decision(setup, scope, settled, cause)
    metrics.count_failure(cause)
    log.problem(cause, REASONS[cause])
    if setup.fail ~= "local" then
        return setup.fail == "open" and outcomes.unavailable or outcomes.unavailable_refused, NO_FIGURES
    end
    -- Read again, because other requests have used the table while this one waited.
    local values = variables.read(setup.variables, scope.slots)
    local exhausted = fallback.charge(setup.gate:local_charges(scope.index, values, settled))
    return exhausted and outcomes.local_limited or outcomes.local_allowed, exhausted or NO_FIGURES
end

---May yield. The figures are valid until the caller yields, and may be empty for a grant.
---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope with at least one item
---@param settled table<integer, true>? the items to leave out
---@return ratelimitly.Outcome, ratelimitly.Figures
return function(setup, scope, settled)
    local values = variables.read(setup.variables, scope.slots)
    local waiter = waiters.acquire()
    local result, detail = setup.gate:submit(scope.index, values, settled, setup:start() and waiter.ticket or nil)
    if result then
        waiters.release(waiter)
    else
        result = driver.await(waiter, setup.connection.horizon)
    end

    if result == "allowed" then
        log.decided()
        return outcomes.allowed, waiter
    elseif result == "limited" or result == "shed" then
        log.decided()
        log.problem(result, REASONS[result])
        return outcomes[result], waiter
    elseif result == "skipped" then
        return outcomes.none, NO_FIGURES
    elseif detail then
        log.problem("invalid", detail)
        local refused = result == "denied" or setup.fail ~= "open"
        return refused and outcomes.invalid_refused or outcomes.invalid, NO_FIGURES
    end
    return without_decision(setup, scope, settled, result)
end
