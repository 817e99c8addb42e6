-- Rate limits and load shedding for nginx. docs/lua-api.md describes each call.

local Config = require("resty.ratelimitly.config")
local admission = require("resty.ratelimitly.admission")
local completion = require("resty.ratelimitly.completion")
local delay = require("resty.ratelimitly.delay")
local enforcement = require("resty.ratelimitly.enforcement")
local limit_req = require("resty.ratelimitly.limit_req")
local metrics = require("resty.ratelimitly.metrics")
local native = require("resty.ratelimitly.native")
local peek = require("resty.ratelimitly.peek")
local phases = require("resty.ratelimitly.phases")
local reset = require("resty.ratelimitly.reset")

local ngx = ngx

local _M = { _VERSION = native.version }

---@type ratelimitly.Config?
local current

---@return ratelimitly.Config
local function configured()
    return current or error("ratelimitly: call configure() first, in init_by_lua", 3)
end

---@param name string
---@return ratelimitly.Config, ratelimitly.Scope
local function scope_named(name)
    local config = configured()
    local scope = config.scopes[name]
    if not scope then
        error(('ratelimitly: unknown scope "%s"'):format(ngx.escape_uri(tostring(name))), 3)
    end
    return config, scope
end

---Validates a configuration and makes it current, or raises. Opens no socket, starts no thread.
---@param source table|string a table, or the path of a directive file
function _M.configure(source)
    if type(source) ~= "table" and type(source) ~= "string" then
        error("ratelimitly: configure() takes a table or a path, not " .. type(source), 2)
    end
    local config, err = Config.load(source)
    if not config then
        error("ratelimitly: " .. err, 0)
    end
    current = config
end

---Starts discovery ahead of the first request.
function _M.init_worker()
    local config = configured()
    -- The privileged agent has no ID and serves no requests.
    if ngx.worker.id() then
        config:start()
    end
end

---Decides, and ends the handler: it never returns.
---@param name string a scope
---@param handler fun(outcome: string)? runs if the request goes on
function _M.access(name, handler)
    local config, scope = scope_named(name)
    phases.require("access")
    if handler ~= nil and type(handler) ~= "function" then
        error("ratelimitly: the handler of access() must be a function, not " .. type(handler), 2)
    end
    local outcome, status, seconds = enforcement.apply(config, scope, true)
    delay(scope, seconds)
    if handler and not status then
        handler(outcome)
    end
    -- Returning, or exiting with OK, would open a `satisfy any` location to anyone.
    ngx.exit(status or ngx.DECLINED)
end

---Decides, and returns only if the request goes on. Unless the handler then ends with
---`ngx.exit(ngx.DECLINED)`, it opens a `satisfy any` location.
---@param name string a scope
---@return string outcome a value of `$ratelimitly_outcome`
function _M.enforce(name)
    local config, scope = scope_named(name)
    phases.require("enforce")
    admission.expect_light_threads()
    local outcome, status, seconds = enforcement.apply(config, scope, true)
    delay(scope, seconds)
    if status then
        ngx.exit(status)
    end
    return outcome
end

---Like `enforce`, but only the first scope that applies to a request counts, as under nginx's `limit_req`.
---@param name string a scope
---@param handler function? runs after the limit. If it redirects the request, the next scope counts too.
function _M.limit_req(name, handler)
    local config, scope = scope_named(name)
    phases.require("limit_req")
    limit_req(config, scope, handler)
end

---Decides, and leaves enforcing to the caller or to a later `access`.
---@param name string a scope
---@return boolean allowed
---@return string outcome a value of `$ratelimitly_outcome`
function _M.check(name)
    local config, scope = scope_named(name)
    phases.require_yield("check", true)
    admission.expect_light_threads()
    local outcome, status, seconds = enforcement.apply(config, scope, false)
    delay(scope, seconds)
    return not status, outcome
end

---Tells what the request's buckets in a scope have left, and charges nothing.
---@param name string a scope
---@return ratelimitly.Quota[]?, string?
function _M.peek(name)
    local config, scope = scope_named(name)
    phases.require_yield("peek", true)
    return peek(config, scope)
end

---Forgets the usage of the request's buckets in a scope, and lifts their bans. It does not yield.
---@param name string a scope
---@return true?, string?
function _M.reset(name)
    local config, scope = scope_named(name)
    phases.require("reset")
    return reset(config, scope)
end

---Charges the request's final costs, and sends its latency report if one is due.
function _M.log()
    if current then
        completion.run(current)
    end
end

---A content handler: Prometheus text for all workers.
function _M.metrics()
    local config = configured()
    config:start()
    ngx.header["Content-Type"] = metrics.CONTENT_TYPE
    ngx.print(metrics.text(), config.session and config.handle.metrics() or "")
end

---A content handler: JSON with each zone's busiest buckets, for all workers.
function _M.top()
    ngx.header["Content-Type"] = "application/json"
    ngx.say(native.top())
end

---A content handler: JSON health for all workers, with 503 while none knows a server.
function _M.status()
    -- A balancer that waits for readiness sends no request that would start the worker's connection.
    configured():start()
    local ready, json = metrics.status()
    ngx.status = ready and ngx.HTTP_OK or ngx.HTTP_SERVICE_UNAVAILABLE
    ngx.header["Content-Type"] = "application/json"
    ngx.say(json)
end

return _M
