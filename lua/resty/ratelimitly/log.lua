-- The error log, throttled: however often something goes wrong, each cause gets a few lines. All
-- are at the level `error`, because nginx shows nothing below that unless it is told to.

local native = require("resty.ratelimitly.native")

local ngx = ngx

-- Seconds between two lines about one problem.
local INTERVAL = 10
-- Seconds without a cause, with real decisions meanwhile, after which it has recovered.
local QUIET = 1

---What has a problem, and so alone can show that it has passed: a session's index, or a plugin's owner.
---@alias ratelimitly.Source integer|string

-- The source of a problem that any decision shows to have passed.
local ANY = ""

---A cause, of one client or of the whole worker.
---@class ratelimitly.Problem
---@field cause string
---@field client string?
---@field source ratelimitly.Source
---@field connections table<integer, true> those that have it. Clients with the same key and servers share a problem.
---@field next_line number when it may be logged again
---@field latest number when it last happened
---@field decisions integer the count of its source's decisions at that time
---@field suppressed integer
---@field text string what happened last
---@field ending string? how it ended; absent while it goes on
---@field announced boolean? a line says that this fault is going on, so another must say that it has ended

---@type table<string, ratelimitly.Problem>
local problems = {}
---Of each source that has had a problem.
---@type table<ratelimitly.Source, integer>
local decisions = { [ANY] = 0 }

local _M = {}

---@param cause string
---@param client string?
---@param source ratelimitly.Source?
---@return string
local function key_of(cause, client, source)
    local key = client and cause .. " " .. client or cause
    return source and key .. " " .. source or key
end

---@param problem ratelimitly.Problem
---@param text string
local function write(problem, text)
    local client = problem.client and ", for " .. problem.client or ""
    ngx.log(ngx.ERR, "ratelimitly: ", problem.cause, ": ", text, client)
    problem.suppressed = 0
end

---@param problem ratelimitly.Problem
---@param now number
local function announce(problem, now)
    local count = problem.suppressed > 0 and (" (%d more suppressed)"):format(problem.suppressed) or ""
    write(problem, problem.text .. count)
    problem.next_line = now + INTERVAL
    problem.announced = native.causes[problem.cause].fault
end

---@param problem ratelimitly.Problem
---@param ending string
local function conclude(problem, ending)
    problem.ending = ending
    if problem.announced then
        write(problem, ("%s (%d more suppressed)"):format(ending, problem.suppressed))
        problem.announced = false
    end
end

---@param cause string
---@param text string must hold no unescaped bytes of a request
---@param client string? which client has it, unless it is the whole worker's
---@param source ratelimitly.Source?
function _M.problem(cause, text, client, source)
    source = native.causes[cause].fault and source or nil
    local now = native.clock()
    local key = key_of(cause, client, source)
    local problem = problems[key]
    if not problem then
        ---@diagnostic disable-next-line: missing-fields
        problem = { cause = cause, client = client, connections = {}, next_line = now, suppressed = 0 }
        problem.source = source or ANY
        problems[key], decisions[problem.source] = problem, decisions[problem.source] or 0
    end
    problem.latest = now
    problem.decisions = decisions[problem.source]
    problem.text = text
    problem.ending = nil
    if now < problem.next_line then
        problem.suppressed = problem.suppressed + 1
    else
        announce(problem, now)
    end
end

---@param cause string
function _M.recovered(cause)
    if problems[cause] then
        conclude(problems[cause], "recovered")
    end
end

---@param problem ratelimitly.Problem?
---@param connection integer
---@param ending string
local function end_for_connection(problem, connection, ending)
    if problem and problem.connections[connection] then
        problem.connections[connection] = nil
        if not next(problem.connections) then
            conclude(problem, ending)
        end
    end
end

---@param notice ratelimitly.core.Notice
function _M.notice(notice)
    if notice.kind == "problem" then
        _M.problem(notice.cause, notice.text, notice.client)
        problems[key_of(notice.cause, notice.client)].connections[notice.connection] = true
    elseif notice.kind == "recovered" then
        end_for_connection(problems[key_of(notice.cause, notice.client)], notice.connection, "recovered")
    elseif notice.kind == "debug" then
        ngx.log(ngx.INFO, "ratelimitly: debug: ", notice.text)
    else
        for _, problem in pairs(problems) do
            end_for_connection(problem, notice.connection, "ended, because its client was closed")
        end
    end
end

---Notes a real decision, which is the evidence that a problem has passed.
---@param source ratelimitly.Source
function _M.decided(source)
    decisions[ANY] = decisions[ANY] + 1
    if decisions[source] then
        decisions[source] = decisions[source] + 1
    end
end

---@param problem ratelimitly.Problem
---@param now number
---@return boolean
local function has_gone_quiet(problem, now)
    local has_decided = decisions[problem.source] > problem.decisions
    return not native.causes[problem.cause].lasting and has_decided and now - problem.latest >= QUIET
end

---Logs the recovery of every cause that has gone quiet, and whatever came too soon for a line.
function _M.review()
    local now = native.clock()
    for key, problem in pairs(problems) do
        if not problem.announced and now >= problem.next_line then
            if problem.suppressed > 0 then
                problem.suppressed = problem.suppressed - 1
                announce(problem, now)
            else
                problems[key] = nil
            end
        end
        if problem.ending or has_gone_quiet(problem, now) then
            conclude(problem, problem.ending or "recovered")
        end
    end
end

---@param level integer
---@param lines string[]
function _M.lines(level, lines)
    for _, line in ipairs(lines) do
        ngx.log(level, "ratelimitly: ", line)
    end
end

return _M
