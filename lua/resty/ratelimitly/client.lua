-- A client for plugin authors, whose limits come from elsewhere than a configuration file.
-- docs/lua-api.md describes each call.

local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")
local phases = require("resty.ratelimitly.phases")
local pump = require("resty.ratelimitly.pump")
local supervisor = require("resty.ratelimitly.supervisor")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

---@class ratelimitly.Decision
---@field allowed boolean
---@field resources { deficit: integer, used: integer?, remaining: integer? }[] in request order
---@field guards { passed: boolean, latency_ms: integer? }[] in request order

---@class ratelimitly.Client
---@field private handle ratelimitly.core.ClientHandle? absent once closed
---@field private connection ratelimitly.core.Connection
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
        -- The event loop has ended, so the pump will never flush again.
        pump.turn()
    else
        pump.flush()
    end
end

---Validates the settings. Works in any phase and starts nothing.
---@param settings table the connection settings of `configure`
---@return ratelimitly.Client?, string?
function _M.new(settings)
    expect(settings, "table", "settings")
    local handle, err = native.connect(settings, ngx.config.prefix())
    if not handle then
        return nil, err
    end
    local connection = handle:describe()
    log.lines(ngx.WARN, connection.warnings)
    return setmetatable({ handle = handle, connection = connection }, Client), nil
end

---@private
---@param call "check"|"peek" the handle's method that begins it
---@param request table
---@param read fun(ticket: integer): table?, string? the core's function that gives the answer
---@return table? answer
---@return ratelimitly.core.Problem? problem
function Client:ask(call, request, read)
    if not self.handle then
        return nil, { text = "closed" }
    elseif not supervisor.ensure() then
        return nil, { text = "not_running" }
    end

    local waiter = waiters.acquire()
    local step, problem = self.handle[call](self.handle, waiter.ticket, request)
    if problem then
        waiters.release(waiter)
        return nil, problem
    elseif step == "wait" then
        supervisor.await(waiter, self.connection)
    elseif step == "flush" then
        pump.flush()
    end
    local answer, err = read(waiter.ticket)
    waiters.release(waiter)
    if answer and step == "wait" then
        log.decided()
    end
    return answer, err and { text = err } or nil
end

---Asks for a decision, and yields until there is one. A denial is a decision, not an error.
---@param request { resources: table[]?, guards: table[]?, label: string? }
---@return ratelimitly.Decision?, string?
function Client:check(request)
    expect(request, "table", "request")
    phases.require("check")
    local decision, problem = self:ask("check", request, native.decision)
    return decision, problem and text_of(problem)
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

---Owes tokens, whether or not the buckets have them, without waiting. Works in any phase of a worker.
---@param request { resources: table[] }
---@return true?, string?
function Client:charge(request)
    expect(request, "table", "request")
    local err = self:prepare_to_send("charge")
    if err then
        return nil, err
    end

    local cause, problem = self.handle:charge(request)
    if cause or problem then
        return nil, cause or problem and text_of(problem)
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

---Pays what the client owes, and frees its socket and key once what it has begun is finished.
function Client:close()
    if self.handle then
        self.handle:close()
        self.handle = nil
        flush()
    end
end

return _M
