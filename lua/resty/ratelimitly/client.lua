-- A client for plugin authors, whose limits come from elsewhere than a configuration file.
-- docs/library.md describes each call.

local fallback = require("resty.ratelimitly.fallback")
local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")
local phases = require("resty.ratelimitly.phases")
local pump = require("resty.ratelimitly.pump")
local supervisor = require("resty.ratelimitly.supervisor")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

---What a client may be told of one resource.
---@class ratelimitly.ResourceQuota
---@field name string
---@field limit integer
---@field window integer in seconds
---@field remaining integer? absent, like `reset` and `refill`, if the bucket's figures are not known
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
---@field headers fun(self: ratelimitly.Decision, style: "ietf"|"legacy"): table<string, string>

---@class ratelimitly.Client
---@field private handle ratelimitly.core.ClientHandle? absent once closed
---@field private connection ratelimitly.core.Connection
---@field private has_fail_policy boolean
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
        native.wind_down()
        pump.turn()
    else
        pump.flush()
    end
end

---@param step string
---@param cause string? why the fail policy decided
local function log_answer(step, cause)
    if cause then
        log.problem(cause, native.causes[cause].text)
    elseif step == "wait" then
        log.decided()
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
    local lacking = settings.fail == "local" and fallback.lacking()
    if lacking then
        return nil, "fail: " .. lacking
    end
    local handle, err = native.connect(settings, ngx.config.prefix())
    if not handle then
        return nil, err
    end
    local connection = handle:describe()
    log.lines(ngx.WARN, connection.warnings)
    local client = { handle = handle, connection = connection, has_fail_policy = settings.fail ~= nil }
    return setmetatable(client, Client), nil
end

---The response headers that tell a client its quota and, if it was refused, how long to wait.
---@param decision ratelimitly.Decision
---@param style "ietf"|"legacy"
---@return table<string, string>
local function headers_of(decision, style)
    local headers = (style == "ietf" or style == "legacy") and native.headers(decision.quotas, style)
    if not headers then
        error('ratelimitly: style must be "ietf" or "legacy"', 2)
    end
    headers["Retry-After"] = decision.retry_after and tostring(decision.retry_after)
    return headers
end

---Does what the core has asked for, after which the waiter's answer can be read.
---@private
---@param step "conclude"|"flush"|"wait"
---@param waiter ratelimitly.Waiter
function Client:follow(step, waiter)
    if step == "wait" then
        supervisor.await(waiter, self.connection)
    elseif step == "flush" then
        pump.flush()
    end
end

---@private
---@param call "check"|"peek" the handle's method that begins it
---@param request table
---@param read fun(ticket: integer): table?, string? gives the answer
---@return table? answer
---@return ratelimitly.core.Problem? problem
function Client:ask(call, request, read)
    if not self.handle then
        return nil, { text = "closed" }
    end

    local usable = supervisor.ensure()
    local waiter = waiters.acquire()
    local step, problem = self.handle[call](self.handle, waiter.ticket, request, usable)
    if not step then
        waiters.release(waiter)
        return nil, problem
    end
    self:follow(step, waiter)
    local answer, err = read(waiter.ticket)
    waiters.release(waiter)
    if answer and (self.has_fail_policy or not answer.cause) then
        log_answer(step, answer.cause)
    end
    return answer, err and { text = err } or nil
end

---Only `allowed`, `resources` and `guards` are the table's own fields, because programs compare and
---serialize it whole. The others come through its metatable.
---@param ticket integer
---@return ratelimitly.Decision
local function decision_of(ticket)
    local decision, inherited = native.decision(ticket, fallback.charge)
    inherited.headers = headers_of
    inherited.__index = inherited
    return setmetatable(decision, inherited)
end

---Asks for a decision, and yields until there is one. A denial is a decision, not an error.
---@param request { resources: table[]?, guards: table[]?, label: string? }
---@return ratelimitly.Decision?, string?
function Client:check(request)
    expect(request, "table", "request")
    phases.require("check")
    local decision, problem = self:ask("check", request, decision_of)
    if not decision then
        return nil, problem and text_of(problem)
    elseif decision.cause and not self.has_fail_policy then
        return nil, decision.cause
    end
    return decision
end

---For this package's plugins, whose requests differ only in their buckets.
---@param request table as for `check`
---@return ratelimitly.core.Prepared?, string?
function Client:prepare(request)
    local prepared, problem = self.handle:prepare(request)
    return prepared, problem and text_of(problem)
end

---Like `check` under a fail policy, and makes no garbage.
---@param prepared ratelimitly.core.Prepared
---@param buckets string[] one for each resource
---@return ratelimitly.Decision decision without `resources` and `guards`; it holds until the caller yields
function Client:check_prepared(prepared, buckets)
    local usable = supervisor.ensure()
    local waiter = waiters.acquire()
    local step = prepared.begin(waiter.ticket, buckets, usable)
    self:follow(step, waiter)
    local decision = prepared.decision
    decision.allowed = native.conclude(waiter.ticket, fallback.charge, decision)
    waiters.release(waiter)
    log_answer(step, decision.cause)
    return decision
end

---Reads buckets without charging them. Yields.
---@param request { resources: table[] }
---@return { resources: { used: integer, remaining: integer }[] }?, string?
function Client:peek(request)
    expect(request, "table", "request")
    phases.require("peek")
    local figures, problem = self:ask("peek", request, native.figures)
    return figures, problem and text_of(problem)
end

---@private
---@param call string
---@return string? err why nothing can be sent
function Client:prepare_to_send(call)
    local phase = ngx.get_phase()
    if phase == "init" then
        error(("ratelimitly: %s() works only in a worker, not in init_by_lua"):format(call), 3)
    elseif not self.handle then
        return "closed"
    elseif phase ~= "exit_worker" and not supervisor.ensure() then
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
    self.handle:start()
    return true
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

    local local_charges, problem = self.handle:charge(request)
    if problem then
        return nil, text_of(problem)
    end
    for _, charge in ipairs(local_charges) do
        fallback.settle(charge)
    end
    flush()
    return true
end

---Sends one latency sample, without waiting. Works in any phase of a worker.
---@param tracker { service: string } with any tracker settings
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

    local _, problem = self.handle:report(tracker, milliseconds)
    if problem then
        return nil, text_of(problem)
    end
    flush()
    return true
end

---For this package's own counters, which it resets.
---@return ratelimitly.core.Health
function Client:take_health()
    return self.handle:health()
end

---Lets go of the connection, which ends once no client has it and nothing is owed.
function Client:close()
    if self.handle then
        self.handle:close()
        self.handle = nil
        flush()
    end
end

return _M
