-- Fleet-wide rate limits and load shedding for nginx. docs/lua-api.md describes each call.

local admission = require("resty.ratelimitly.admission")
local driver = require("resty.ratelimitly.driver")
local health = require("resty.ratelimitly.health")
local metrics = require("resty.ratelimitly.metrics")
local native = require("resty.ratelimitly.native")
local report = require("resty.ratelimitly.report")
local Setup = require("resty.ratelimitly.setup")

local ngx = ngx

-- In the content phase, declining would hand the request to nginx's static file handler.
local BEFORE_CONTENT = { server_rewrite = true, rewrite = true, access = true, precontent = true }

local _M = { _VERSION = native.version }

---@type ratelimitly.Setup?
local current

---@return ratelimitly.Setup
local function configured()
    return current or error("ratelimitly: call configure() first, in init_by_lua", 3)
end

---@param name string
---@return ratelimitly.Setup, ratelimitly.Scope
local function scope_named(name)
    local setup = configured()
    local scope = setup.scopes[name]
    if not scope then
        error(('ratelimitly: unknown scope "%s"'):format(ngx.escape_uri(tostring(name))), 3)
    end
    return setup, scope
end

---Validates a configuration and makes it current, or raises. Opens no socket, starts no thread.
---@param source table|string a table, or the path of a directive file
function _M.configure(source)
    if type(source) ~= "table" and type(source) ~= "string" then
        error("ratelimitly: configure() takes a table or a path, not " .. type(source), 2)
    end
    local setup, err = Setup.load(source)
    if not setup then
        error("ratelimitly: " .. err, 0)
    end
    current = setup
    driver.on_chores(function()
        health.publish(setup)
    end)
end

---Starts discovery ahead of the first request.
function _M.init_worker()
    local setup = configured()
    -- The privileged agent has no ID and serves no requests.
    if ngx.worker.id() then
        setup:start()
    end
end

---Decides, and ends the handler: it never returns.
---@param name string a scope
function _M.access(name)
    local setup, scope = scope_named(name)
    local phase = ngx.get_phase()
    if not BEFORE_CONTENT[phase] then
        error(("ratelimitly: access() belongs in the access or precontent phase, not in %s"):format(phase), 2)
    end
    local _, status = admission.admit(setup, scope, true)
    -- Returning, or exiting with OK, would open a `satisfy any` location to anyone.
    ngx.exit(status or ngx.DECLINED)
end

---Decides, and leaves enforcing to the caller or to a later `access`.
---@param name string a scope
---@return boolean allowed
---@return string outcome a value of `$ratelimitly_outcome`
function _M.check(name)
    local setup, scope = scope_named(name)
    driver.require_yieldable()
    local outcome, status = admission.admit(setup, scope, false)
    return not status, outcome.name
end

---Sends the request's latency report, if one is due.
function _M.log()
    if current and current.reports then
        report.send(current)
    end
end

---A content handler: Prometheus text for all workers.
function _M.metrics()
    ngx.header["Content-Type"] = "text/plain; version=0.0.4; charset=utf-8"
    ngx.print(metrics.text(health.gather(configured())))
end

---A content handler: JSON health for all workers, with 503 while none knows a server.
function _M.status()
    local workers = health.gather(configured())
    local ready, json = health.json(workers)
    ngx.status = ready and ngx.HTTP_OK or ngx.HTTP_SERVICE_UNAVAILABLE
    ngx.header["Content-Type"] = "application/json"
    ngx.say(json)
end

return _M
