-- One main request's way through any number of scopes: each zone and guard is evaluated at most
-- once, none is skipped, and a request is refused at most once.

local evaluate = require("resty.ratelimitly.evaluate")
local headers = require("resty.ratelimitly.headers")
local ledgers = require("resty.ratelimitly.ledger")
local metrics = require("resty.ratelimitly.metrics")
local outcomes = require("resty.ratelimitly.outcomes")
local report = require("resty.ratelimitly.report")

local ngx = ngx
local var = ngx.var

local NONE = outcomes.none

local _M = {}

---@param outcome ratelimitly.Outcome
---@param mark string?
---@return ratelimitly.Outcome
local function worse(outcome, mark)
    local other = outcomes[mark] or NONE
    return other.rank > outcome.rank and other or outcome
end

---Marks the items that an evaluation has settled. A denial charges nothing, so it settles only
---those that caused it; a later scope may still need the others charged.
---@param ledger ratelimitly.Ledger
---@param scope ratelimitly.Scope
---@param outcome ratelimitly.Outcome
---@param figures ratelimitly.Figures
local function settle(ledger, scope, outcome, figures)
    for at = 1, 5 * figures.rows, 5 do
        local item, window_ms, deficit = figures[at], figures[at + 2], figures[at + 4]
        if not outcome.refusal then
            ledger[scope.keys[item]] = outcome.mark
        elseif deficit > 0 and item > #scope.zones then
            ledger[scope.keys[item]] = outcomes.shed.mark
        elseif deficit > 0 then
            ledger[scope.keys[item]] = outcome.mark
            ledger.retry = tostring(math.max(tonumber(ledger.retry) or 1, math.ceil(window_ms / 1000)))
        end
    end
    -- What was invalid or skipped never left this worker, and may render better in a later scope.
    if figures.rows == 0 and outcome ~= NONE and outcome.name ~= "invalid" then
        for _, key in ipairs(scope.keys) do
            ledger[key] = ledger[key] or outcome.mark
        end
    end
end

---What earlier scopes found for this scope's items.
---@param ledger ratelimitly.Ledger
---@param scope ratelimitly.Scope
---@return ratelimitly.Outcome worst
---@return table<integer, true>? settled absent if there is nothing left to ask
local function recall(ledger, scope)
    local worst, settled, open = NONE, {}, false
    for item, key in ipairs(scope.keys) do
        worst, settled[item], open = worse(worst, ledger[key]), ledger[key] and true, open or not ledger[key]
    end
    return worst, open and not worst.refusal and settled or nil
end

---Writes a scope's outcome into the ledger and the variables.
---@param ledger ratelimitly.Ledger
---@param scope ratelimitly.Scope
---@param outcome ratelimitly.Outcome
---@param enforce boolean
---@return integer? status to refuse with
local function conclude(ledger, scope, outcome, enforce)
    local shown = worse(outcome, ledger.outcome)
    local refusal = not scope.dry_run and (enforce and worse(outcome, ledger.held) or outcome).refusal
    if refusal then
        local held = worse(outcome, ledger.held)
        ledger.held = held.mark
        if enforce then
            ledger.sent, shown = "1", held
            if scope.headers and (held == outcomes.limited or held == outcomes.local_limited) then
                ngx.header["Retry-After"] = ledger.retry
            end
        end
    end
    ledger[scope.key], ledger.outcome = outcome.mark, shown.mark
    var.ratelimitly_ledger, var.ratelimitly_outcome = ledgers.format(ledger), shown.name
    return refusal and scope.status[refusal] or nil
end

---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope
---@param enforce boolean
---@return ratelimitly.Outcome, integer?
local function first_scope(setup, scope, enforce)
    local outcome, figures = NONE, nil
    if scope.clean ~= NONE then
        outcome, figures = evaluate(setup, scope, nil)
        metrics.count(scope, outcome)
        headers.describe(setup, scope, outcome, figures, false)
    end

    -- Nearly every request ends here, having made no table and no string.
    local whole = not figures or figures.rows == 0 or figures.rows == #scope.keys
    -- Another light thread of this request may have written the ledger while this one waited.
    local text = var.ratelimitly_ledger
    if outcome == scope.clean and whole and text == ledgers.EMPTY and report.upstreams_before(setup, scope) == 0 then
        var.ratelimitly_ledger, var.ratelimitly_outcome = scope.clean_ledger, outcome.name
        return outcome
    end

    local ledger = ledgers.parse(text)
    report.claim(ledger, setup, scope)
    if figures then
        settle(ledger, scope, outcome, figures)
    end
    return outcome, conclude(ledger, scope, outcome, enforce)
end

---@param ledger ratelimitly.Ledger
---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope
---@param enforce boolean
---@return ratelimitly.Outcome, integer?
local function later_scope(ledger, setup, scope, enforce)
    if ledger.sent then
        -- The request is on its way to its error page.
        return outcomes[ledger.outcome]
    end
    local outcome, settled = recall(ledger, scope)
    if enforce and ledger.held and not scope.dry_run then
        -- It will be refused for an earlier `check`, so it must not be charged.
        settled = nil
    end
    if settled then
        local fresh, figures = evaluate(setup, scope, settled)
        ledger = ledgers.parse(var.ratelimitly_ledger)
        headers.describe(setup, scope, fresh, figures, true)
        settle(ledger, scope, fresh, figures)
        outcome = worse(outcome, fresh.mark)
    end
    report.claim(ledger, setup, scope)
    if (settled or outcome.refusal) and ledger[scope.key] ~= outcome.mark then
        metrics.count(scope, outcome)
    end
    return outcome, conclude(ledger, scope, outcome, enforce)
end

---Whether `error_page` has brought the request here after a refusal by someone else: `deny`,
---`auth_basic`, or a handler acting on `check`. Charging for that page would let strangers drain
---a protected location's buckets, and refusing again would lose the page.
---@return boolean
local function refused_elsewhere()
    local status = ngx.status
    return (status == 401 or status == 403 or status == 429) and ngx.req.is_internal()
end

---May yield.
---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope
---@param enforce boolean whether the caller will send the refusal
---@return ratelimitly.Outcome outcome
---@return integer? status present if the request is not to go on
function _M.admit(setup, scope, enforce)
    if ngx.is_subrequest or (enforce and refused_elsewhere()) then
        return NONE
    end
    local text = var.ratelimitly_ledger
    if text == ledgers.EMPTY then
        return first_scope(setup, scope, enforce)
    elseif text == scope.clean_ledger then
        return scope.clean
    elseif not text then
        error("ratelimitly: its variables are missing: add `include ratelimitly-http.conf;` to the http block")
    end
    return later_scope(ledgers.parse(text), setup, scope, enforce)
end

return _M
