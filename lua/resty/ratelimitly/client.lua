-- A client for plugin authors, whose limits come from elsewhere than a configuration file.
-- docs/lua-api.md describes each call.

local driver = require("resty.ratelimitly.driver")
local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")
local waiters = require("resty.ratelimitly.waiters")

local ngx = ngx

---@class ratelimitly.Decision
---@field allowed boolean
---@field resources { deficit: integer, used: integer, remaining: integer }[] in request order
---@field guards { passed: boolean, latency_ms: integer }[] in request order

---@class ratelimitly.Client
---@field private core ratelimitly.core.Client? absent once closed
---@field private horizon number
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

---@param allowed boolean
---@param figures ratelimitly.Figures
---@return ratelimitly.Decision
local function decision_of(allowed, figures)
    local decision = { allowed = allowed, resources = {}, guards = {} }
    for at = 1, 5 * figures.rows, 5 do
        local limit, window_ms, used, deficit = unpack(figures, at + 1, at + 4)
        if window_ms > 0 then
            table.insert(decision.resources, { deficit = deficit, used = used, remaining = math.max(0, limit - used) })
        else
            table.insert(decision.guards, { passed = deficit == 0, latency_ms = used })
        end
    end
    return decision
end

---Validates the settings. Works in any phase and starts nothing.
---@param settings table the connection settings of `configure`
---@return ratelimitly.Client?, string?
function _M.new(settings)
    expect(settings, "table", "settings")
    local core, err = native.connect(settings, ngx.config.prefix())
    if not core then
        return nil, err
    end
    local connection = core:describe()
    log.lines(ngx.WARN, connection.warnings)
    return setmetatable({ core = core, horizon = connection.horizon }, Client), nil
end

---Asks for a decision, and yields until there is one. A denial is a decision, not an error.
---@param request { resources: table[]?, guards: table[]?, label: string? }
---@return ratelimitly.Decision?, string?
function Client:check(request)
    expect(request, "table", "request")
    driver.require_yieldable()
    if not self.core then
        return nil, "closed"
    elseif not driver.ensure() then
        return nil, "not_running"
    end

    local waiter = waiters.acquire()
    local result, misuse = self.core:submit(request, waiter.ticket)
    if misuse then
        error("ratelimitly: " .. result, 2)
    elseif result then
        waiter.rows = 0
        waiters.release(waiter)
    else
        result = driver.await(waiter, self.horizon)
    end
    if result == "allowed" or result == "limited" or result == "shed" then
        return decision_of(result == "allowed", waiter)
    end
    return nil, result
end

---Sends one latency sample, without waiting. Works in any phase of a worker.
---@param tracker { service: string } with any tracker settings
---@param milliseconds number
---@return true?, string?
function Client:report(tracker, milliseconds)
    expect(tracker, "table", "tracker")
    expect(milliseconds, "number", "milliseconds")
    local phase = ngx.get_phase()
    if phase == "init" then
        error("ratelimitly: report() works only in a worker, not in init_by_lua", 2)
    elseif milliseconds ~= milliseconds or milliseconds < 0 then
        return nil, "milliseconds: must not be negative or NaN"
    elseif not self.core then
        return nil, "closed"
    elseif phase ~= "exit_worker" and not driver.ensure() then
        return nil, "not_running"
    end

    local err, misuse = self.core:report(tracker, milliseconds)
    if misuse then
        error("ratelimitly: " .. err, 2)
    elseif err then
        return nil, err
    end
    if phase == "exit_worker" then
        -- The event loop has ended, so the driver will never flush again.
        native.turn({})
    else
        driver.flush()
    end
    return true
end

---Frees the client's socket and key once what it has begun is finished.
function Client:close()
    if self.core then
        self.core:close()
        self.core = nil
    end
end

return _M
