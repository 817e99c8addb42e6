-- Gets one scope's decision for the request at hand. It has no effect on the response.

local pump = require("resty.ratelimitly.pump")
local request_state = require("resty.ratelimitly.request_state")
local supervisor = require("resty.ratelimitly.supervisor")
local unlogged = require("resty.ratelimitly.unlogged")
local upstream = require("resty.ratelimitly.upstream")
local variables = require("resty.ratelimitly.variables")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

-- Whether several light threads of one request may be deciding at once.
local has_threads = false

local _M = {}

---Waits while another light thread of this request is asking for one of the scope's zones or guards.
---@param config ratelimitly.Config
---@param scope ratelimitly.Scope
---@param state string?
---@return string? state as it then stands
local function await_other_threads(config, scope, state)
    local other = config.handle.waiter_asking(state, scope.index)
    if not other then
        return state
    end
    local check = waiters.check_of(other)
    if check then
        supervisor.await(waiters.enlist(check), config.session)
    else
        -- That thread is about to record its answer. If it has not after a turn, it was killed.
        ngx.sleep(0.001)
        if not waiters.check_of(other) then
            request_state.write(config.handle.forget(request_state.read(), other))
        end
    end
    return await_other_threads(config, scope, request_state.read())
end

---Waits for the servers, and returns what `finish` does.
---@param config ratelimitly.Config
---@param check integer
---@param state string? as it stood before the wait
---@return integer, string, number?
local function await_answers(config, check, state)
    local waiter = waiters.enlist(check)
    if has_threads then
        if not state then
            ngx.var.ratelimitly_outcome = "-"
        end
        request_state.write(config.handle.note_asked(state, check, waiter.id))
    end
    supervisor.await(waiter, config.session)
    if has_threads then
        return config.handle.finish(request_state.read(), check, waiter.id)
    end
    return config.handle.finish(state, check)
end

---From now on, expects that light threads of one request may decide at the same time. `access`
---alone never leads to that, since it ends the handler, and is spared the cost.
function _M.expect_light_threads()
    has_threads = true
end

---May yield. The caller must write the state before it yields.
---@param config ratelimitly.Config with a session
---@param scope ratelimitly.Scope
---@param enforce boolean whether the caller will send the refusal
---@return ratelimitly.core.Decision
---@return string state
---@return number? delay the seconds that a zone's `delay` asks for
---@return boolean is_first whether this is sure to be the request's first decision
function _M.decide(config, scope, enforce)
    local before = request_state.read()
    if before and has_threads then
        before = await_other_threads(config, scope, before)
    end
    local usable = scope.asks and config:start()
    local upstreams = scope.report and config.trackers[scope.report].upstream and upstream.count() or 0
    variables.read(config, scope.slots)

    unlogged.before_deciding()
    local index, state, delay, queued = config.handle.begin(before, scope.index, enforce, upstreams, usable)
    if not index then
        index, state, delay = await_answers(config, state --[[@as integer]], before)
    elseif queued then
        pump.flush()
    end
    ---@cast state string
    local decision = config.decisions[index]
    if decision.reserves then
        unlogged.watch(config.handle, state)
        pump.flush()
    end
    return decision, state, delay, not before and not has_threads
end

return _M
