-- A client for plugin authors, whose limits come from elsewhere than a configuration file.
-- docs/library.md describes each call.

local log = require("resty.ratelimitly.log")
local memory = require("resty.ratelimitly.memory")
local native = require("resty.ratelimitly.native")
local phases = require("resty.ratelimitly.phases")
local pump = require("resty.ratelimitly.pump")
local sessions = require("resty.ratelimitly.sessions")
local supervisor = require("resty.ratelimitly.supervisor")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

-- With this many buckets remembered for `charge`, a request or timer starts afresh.
local MAX_REMEMBERED = 64

-- What `settle` needs to know of each decision that it has not been given yet.
---@type table<ratelimitly.Decision, string>
local unsettled = setmetatable({}, { __mode = "k" })

---What a client may be told of one resource.
---@class ratelimitly.ResourceQuota
---@field name string
---@field limit integer
---@field window integer in seconds
---@field remaining integer? absent, like `reset` and `refill`, if the bucket's usage is not known
---@field reset integer? the seconds until the bucket is full
---@field refill integer? the seconds until it has one more token
---@field denied boolean
---@field dry_run boolean

---The lists are in request order.
---@class ratelimitly.Decision
---@field allowed boolean
---@field resources { deficit: integer, used: integer?, remaining: integer? }[]
---@field guards { passed: boolean, latency_ms: integer? }[]
---@field outcome string
---@field zone string? the resource or guard that refused, or else the one that would have in a dry run
---@field denials string[]? every one that denied; present with `zone`
---@field retry_after integer? in seconds
---@field cause string? why the fail policy decided, if it did
---@field quotas ratelimitly.ResourceQuota[]
local Decision = {}
Decision.__index = Decision

---@class ratelimitly.Client
---@field private session ratelimitly.core.Session? absent once closed
---@field private fail string?
local Client = {}
Client.__index = Client

local _M = { _VERSION = native.version }

---@param value any
---@param expected string
---@param argument string
local function expect(value, expected, argument)
    if type(value) ~= expected then
        error(("ratelimitly: %s must be a %s, not %s"):format(argument, expected, type(value)), 3)
    end
end

---Raises misuse, for the caller's caller, and returns any other problem.
---@param problem ratelimitly.core.Problem
---@return string
local function text_of(problem)
    if problem.misuse then
        error("ratelimitly: " .. problem.text, 3)
    end
    return problem.text
end

local function flush()
    if ngx.get_phase() == "exit_worker" then
        -- The event loop has ended, so what is not sent now never will be.
        native.close()
        pump.turn()
    else
        pump.flush()
    end
end

---A copy without the fields that are `ngx.null`, which is how JSON and Kong say "unset".
---@param fields any
---@return any
local function without_nulls(fields)
    if type(fields) ~= "table" then
        return fields
    end
    local copy = {}
    for name, value in pairs(fields) do
        if value ~= ngx.null then
            copy[name] = value
        end
    end
    return copy
end

---Validates the settings. Works in any phase and starts nothing.
---@param settings table the connection settings of `configure`, and `fail`
---@return ratelimitly.Client?, string?
function _M.new(settings)
    expect(settings, "table", "settings")
    settings = without_nulls(settings)
    settings.policy = without_nulls(settings.policy)
    local sharer = settings.server == "embedded" and "server" or settings.fail == "local" and "fail"
    if sharer and not native.has_shared_memory() then
        return nil, ('%s: "%s" needs host memory: %s'):format(sharer, settings[sharer], memory.ADVICE)
    end
    local session, err = native.connect(settings, ngx.config.prefix())
    if not session then
        return nil, err
    end
    log.lines(ngx.WARN, session.warnings)
    return setmetatable({ session = session, fail = settings.fail }, Client), nil
end

---The response headers that tell a client its quota and, if it was refused, how long to wait.
---@param style "ietf"|"legacy"
---@return table<string, string>
function Decision:headers(style)
    if style ~= "ietf" and style ~= "legacy" then
        error('ratelimitly: style must be "ietf" or "legacy"', 2)
    end
    local headers = native.headers(self.quotas, style == "legacy")
    headers["Retry-After"] = self.retry_after and tostring(self.retry_after)
    return headers
end

---For this package's plugins, whose requests differ only in their buckets.
---@param request table as for `check`
---@param takes_final_costs boolean
---@return ratelimitly.core.Prepared?, string?
function Client:prepare(request, takes_final_costs)
    local prepared, problem = native.prepare(self.session.client, request, false, true, takes_final_costs)
    return prepared, problem and text_of(problem)
end

---Decides a prepared request, and makes no garbage. May yield.
---@param prepared ratelimitly.core.Prepared
---@param buckets string[]? one for each resource, in place of those that it was prepared with
---@param keys ratelimitly.gateway.Keys? what those were made of
---@return ratelimitly.Decision decision the prepared request's own, overwritten
---@return string? state for `settle_prepared`
function Client:decide(prepared, buckets, keys)
    local session, decision = self.session, prepared.decision
    ---@cast session -nil
    local check, waits, queued = native.begin(prepared.request, sessions.start(session), buckets, keys)
    if waits then
        supervisor.await(waiters.enlist(check), session)
    elseif queued then
        pump.flush()
    end
    local state = native.finish(prepared.request, check, decision)
    if decision.cause and self.fail and not prepared.is_peek then
        log.problem(decision.cause, native.causes[decision.cause].text, nil, session.index)
    elseif waits and not decision.cause then
        log.decided(session.index)
    end
    return decision, state
end

---@private
---@param request table
---@param is_peek boolean
---@return ratelimitly.Decision?, ratelimitly.core.Problem?
function Client:ask(request, is_peek)
    if not self.session then
        return nil, { text = "closed" }
    end
    local prepared, problem = native.prepare(self.session.client, request, is_peek, false, not is_peek)
    if not prepared then
        return nil, problem
    end
    prepared.is_peek, prepared.decision.resources, prepared.decision.guards = is_peek, {}, {}
    local decision, state = self:decide(prepared)
    if decision.cause and (is_peek or not self.fail) then
        return nil, { text = decision.cause }
    end
    unsettled[decision] = decision.allowed and state or nil
    return decision
end

---@param request table not yet validated
---@return any[]
local function buckets_of(request)
    local buckets = {}
    for i, resource in ipairs(type(request.resources) == "table" and request.resources or {}) do
        buckets[i] = type(resource) == "table" and resource.bucket or false
    end
    return buckets
end

---Notes for this request or timer who admitted these buckets last, and so gets their final costs.
---@param buckets string[]
---@param is_local boolean
local function remember_admission(buckets, is_local)
    local known = ngx.ctx.ratelimitly_admissions
    if not known or known.count >= MAX_REMEMBERED then
        known = { count = 0, is_local = {} }
        ngx.ctx.ratelimitly_admissions = known
    end
    for _, bucket in ipairs(buckets) do
        known.count = known.count + (known.is_local[bucket] == nil and 1 or 0)
        known.is_local[bucket] = is_local
    end
end

---Asks for a decision, and yields until there is one. A denial is a decision, not an error.
---@param request { resources: table[]?, guards: table[]?, label: string? }
---@return ratelimitly.Decision?, string?
function Client:check(request)
    expect(request, "table", "request")
    phases.require_yield("check")
    -- The caller may reuse its tables while this yields.
    local buckets = self.fail == "local" and buckets_of(request)
    local decision, problem = self:ask(request, false)
    if not decision then
        return nil, problem and text_of(problem)
    elseif buckets and decision.allowed then
        remember_admission(buckets, decision.outcome == "local_allowed")
    end
    return (setmetatable(decision, Decision))
end

---Reads buckets without charging them. Yields.
---@param request { resources: table[] }
---@return { resources: { used: integer, remaining: integer }[] }?, string?
function Client:peek(request)
    expect(request, "table", "request")
    phases.require_yield("peek")
    local decision, problem = self:ask(request, true)
    if not decision then
        return nil, problem and text_of(problem)
    end
    for _, resource in ipairs(decision.resources) do
        resource.deficit = nil
    end
    return { resources = decision.resources }
end

---@private
---@param call string
---@return string? err why nothing can be sent
function Client:prepare_to_send(call)
    local phase = ngx.get_phase()
    if phase == "init" then
        error(("ratelimitly: %s() works only in a worker, not in init_by_lua"):format(call), 3)
    elseif not self.session then
        return "closed"
    elseif phase ~= "exit_worker" and not sessions.start(self.session) then
        return "not_running"
    end
end

---Starts the socket and discovery ahead of the first request. Works in any phase of a worker.
---@return true?, string?
function Client:start()
    local err = self:prepare_to_send("start")
    if err then
        return nil, err
    end
    return true
end

---For this package's plugins: has the client's work show in the metrics. Call it before any other method.
function Client:count_in_metrics()
    self.session.is_counted = true
end

---Owes tokens, whether or not the buckets have them, without waiting. Works in any phase of a worker.
---@param request { resources: table[] }
---@return true?, string?
function Client:charge(request)
    expect(request, "table", "request")
    local err = self:prepare_to_send("charge")
    if err then
        return nil, err
    end
    local known = ngx.get_phase() ~= "exit_worker" and ngx.ctx.ratelimitly_admissions
    local admitted_locally = {}
    for i, bucket in ipairs(buckets_of(request)) do
        if self.fail ~= "local" then
            admitted_locally[i] = false
        elseif known then
            admitted_locally[i] = known.is_local[bucket]
        end
    end

    local _, problem = native.charge(self.session.client, request, admitted_locally)
    if problem then
        return nil, text_of(problem)
    end
    flush()
    return true
end

---Gives the whole cost of each resource that a decision allowed, once, without waiting. Works in any phase of a worker.
---@param decision ratelimitly.Decision from this client's `check`
---@param costs table<integer, integer> by resource; one that is left out keeps its `tokens`
---@return true?, string?
function Client:settle(decision, costs)
    expect(decision, "table", "decision")
    expect(costs, "table", "costs")
    local state, err = unsettled[decision], self:prepare_to_send("settle")
    if err then
        return nil, err
    end
    for index, cost in pairs(costs) do
        if not decision.quotas[index] or type(cost) ~= "number" or cost % 1 ~= 0 or cost < 0 or cost >= 2 ^ 32 then
            return nil, "costs: each must belong to a resource, and be a whole number from 0 to 4294967295"
        end
    end
    unsettled[decision] = nil
    if state and native.settle(self.session.client, state, costs) then
        flush()
    end
    return true
end

---For this package's plugins: `settle`, for what `decide` allowed.
---@param state string
---@param costs table<integer, integer>
function Client:settle_prepared(state, costs)
    if not self:prepare_to_send("settle") and native.settle(self.session.client, state, costs) then
        flush()
    end
end

---Forgets the usage of buckets and lifts their bans, without waiting. Works in any phase of a worker.
---@param request { resources: table[] }
---@return true?, string?
function Client:reset(request)
    expect(request, "table", "request")
    local err = self:prepare_to_send("reset")
    if err then
        return nil, err
    end
    local _, problem = native.reset(self.session.client, request)
    if problem then
        return nil, text_of(problem)
    end
    flush()
    return true
end

---Sends one latency sample, without waiting. Works in any phase of a worker.
---@param tracker { service: string } with any tracker settings, and any `fair` that the request was checked with
---@param milliseconds number
---@return true?, string?
function Client:report(tracker, milliseconds)
    expect(tracker, "table", "tracker")
    expect(milliseconds, "number", "milliseconds")
    local err = self:prepare_to_send("report")
    if milliseconds ~= milliseconds or milliseconds < 0 then
        return nil, "milliseconds: must not be negative or NaN"
    elseif err then
        return nil, err
    end

    local _, problem = native.report(self.session.client, tracker, milliseconds)
    if problem then
        return nil, text_of(problem)
    end
    flush()
    return true
end

---For this package's plugins, in the log phase: reports the time of the request's upstream.
---@param tracker { service: string, fair: string? }
---@param threshold string of the tracker's guard
---@param ... any what `timing.measure` returns
function Client:report_upstream(tracker, threshold, ...)
    if not self:prepare_to_send("report") then
        native.report_upstream(self.session.client, tracker, threshold, ...)
        flush()
    end
end

---Lets go of the session, which ends once it has no user and nothing is owed.
function Client:close()
    if self.session then
        native.disconnect(self.session.client)
        self.session = nil
        if ngx.get_phase() == "exit_worker" then
            flush()
        end
    end
end

return _M
