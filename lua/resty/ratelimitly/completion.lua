-- The end of a request: its final costs and its latency report.

local log = require("resty.ratelimitly.log")
local pump = require("resty.ratelimitly.pump")
local request_state = require("resty.ratelimitly.request_state")
local timing = require("resty.ratelimitly.timing")
local variables = require("resty.ratelimitly.variables")

local ngx = ngx

local _M = {}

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
    local tracker = due.tracker and config:start() and config.trackers[due.tracker]
    local queued, problems
    if tracker then
        variables.read(config, tracker.slots)
        local upstreams_before = tracker.upstream and due.upstreams_before or nil
        queued, problems = config.handle.complete(state, ngx.status, timing.measure(upstreams_before))
    else
        queued, problems = config.handle.complete(state, ngx.status)
    end
    if queued then
        pump.flush()
    end
    for i = 1, problems and #problems or 0 do
        log.problem(problems[i].cause, problems[i].text)
    end
end

return _M
