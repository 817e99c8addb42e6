-- The error log, throttled: however often something goes wrong, each cause gets a few lines.

local monotonic_time = require("resty.core.time").monotonic_time

local ngx = ngx

-- Seconds between two lines about one cause.
local INTERVAL = 10
-- Seconds without a cause, with real decisions meanwhile, after which it has recovered.
local QUIET = 1

-- Refusals are the product at work; anything else is a fault.
local LEVELS = { limited = ngx.WARN, shed = ngx.WARN, invalid = ngx.WARN, report = ngx.WARN }
-- Requests may succeed while these last, so only `recovered` ends them.
local LASTING = { dns = true, bind = true, driver = true, protocol = true }

---@class ratelimitly.Trouble
---@field next_line number when the cause may be logged again
---@field latest number when it last happened
---@field decisions integer the count of decisions at that time
---@field suppressed integer
---@field text string what happened last
---@field ongoing boolean
---@field announced boolean a line says that it is going on

---@type table<string, ratelimitly.Trouble>
local troubles = {}
local decisions = 0

local _M = {}

---@param cause string
---@param trouble ratelimitly.Trouble
---@param now number
local function announce(cause, trouble, now)
    local count = trouble.suppressed > 0 and (" (%d more suppressed)"):format(trouble.suppressed) or ""
    ngx.log(LEVELS[cause] or ngx.ERR, "ratelimitly: ", cause, ": ", trouble.text, count)
    trouble.next_line, trouble.suppressed, trouble.announced = now + INTERVAL, 0, true
end

---@param cause string
---@param text string must hold no unescaped bytes of a request
function _M.problem(cause, text)
    local now = monotonic_time()
    local trouble = troubles[cause]
    if not trouble then
        trouble = {
            next_line = now,
            latest = now,
            decisions = 0,
            suppressed = 0,
            text = text,
            ongoing = true,
            announced = false,
        }
        troubles[cause] = trouble
    end
    trouble.latest, trouble.decisions, trouble.text, trouble.ongoing = now, decisions, text, true
    if now < trouble.next_line then
        trouble.suppressed = trouble.suppressed + 1
    else
        announce(cause, trouble, now)
    end
end

---@param cause string
function _M.recovered(cause)
    local trouble = troubles[cause]
    if not trouble then
        return
    end
    trouble.ongoing = false
    if trouble.announced then
        local line = ("ratelimitly: %s: recovered (%d more suppressed)"):format(cause, trouble.suppressed)
        ngx.log(LEVELS[cause] or ngx.ERR, line)
        trouble.suppressed, trouble.announced = 0, false
    end
end

---Notes a real decision, which is the evidence that a trouble has passed.
function _M.decided()
    decisions = decisions + 1
end

---Logs the recovery of every cause that has gone quiet, and each relapse that came too soon for a line.
function _M.review()
    local now = monotonic_time()
    for cause, trouble in pairs(troubles) do
        if not trouble.announced and trouble.suppressed > 0 and now >= trouble.next_line then
            trouble.suppressed = trouble.suppressed - 1
            announce(cause, trouble, now)
        end
        local quiet = not LASTING[cause] and decisions > trouble.decisions and now - trouble.latest >= QUIET
        if quiet or not trouble.ongoing then
            _M.recovered(cause)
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
