-- The end of a request: its final costs and its latency report.

local log = require("resty.ratelimitly.log")
local pump = require("resty.ratelimitly.pump")
local request_state = require("resty.ratelimitly.request_state")
local upstream = require("resty.ratelimitly.upstream")
local variables = require("resty.ratelimitly.variables")

local ngx = ngx
local var = ngx.var

local _M = {}

---@param config ratelimitly.Config
---@param due ratelimitly.core.Completion with a tracker
---@return number? seconds absent if there is nothing to report
local function latency(config, due)
    local client_left = var.request_completion ~= "OK"
    if config.trackers[due.tracker].upstream then
        return upstream.time(due.upstreams_before, client_left, config.handle.threshold_ms, due.tracker)
    elseif not client_left then
        ngx.update_time()
        return ngx.now() - ngx.req.start_time()
    end
end

---@param config ratelimitly.Config
function _M.run(config)
    -- Skip reading the variable until some request of this worker has had a final cost or a report.
    local state = config.session and config.completions[1] and request_state.read()
    local due = state and config.completions[request_state.completion(state)]
    -- A subrequest shares the main request's variables.
    if not due or ngx.is_subrequest then
        return
    end
    request_state.close()

    variables.read(config, due.slots)
    local seconds = due.tracker and config:start() and latency(config, due)
    if seconds then
        variables.read(config, config.trackers[due.tracker].slots)
    end
    local milliseconds = seconds and seconds * 1000 or nil
    local charges = due.has_charges and state or nil
    local queued, problems = config.handle.complete(charges, ngx.status, due.tracker, milliseconds)
    if queued then
        pump.flush()
    end
    for i = 1, problems and #problems or 0 do
        log.problem(problems[i].cause, problems[i].text)
    end
end

return _M
