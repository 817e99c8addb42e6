-- The error log, throttled: however often something goes wrong, each cause gets a few lines.

local native = require("resty.ratelimitly.native")

local ngx = ngx

-- Seconds between two lines about one cause.
local INTERVAL = 10
-- Seconds without a cause, with real decisions meanwhile, after which it has recovered.
local QUIET = 1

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
---@return integer
local function level_of(cause)
    return native.causes[cause].fault and ngx.ERR or ngx.WARN
end

---@param cause string
---@param trouble ratelimitly.Trouble
---@param now number
local function announce(cause, trouble, now)
    local count = trouble.suppressed > 0 and (" (%d more suppressed)"):format(trouble.suppressed) or ""
    ngx.log(level_of(cause), "ratelimitly: ", cause, ": ", trouble.text, count)
    trouble.next_line, trouble.suppressed, trouble.announced = now + INTERVAL, 0, true
end

---@param cause string
---@param text string must hold no unescaped bytes of a request
function _M.problem(cause, text)
    local now = native.clock()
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
        ngx.log(level_of(cause), line)
        trouble.suppressed, trouble.announced = 0, false
    end
end

---@param notice ratelimitly.core.Notice
function _M.notice(notice)
    if notice.kind == "problem" then
        _M.problem(notice.cause, notice.text)
    elseif notice.kind == "recovered" then
        _M.recovered(notice.cause)
    else
        ngx.log(ngx.INFO, "ratelimitly: debug: ", notice.text)
    end
end

---Notes a real decision, which is the evidence that a trouble has passed.
function _M.decided()
    decisions = decisions + 1
end

---Logs the recovery of every cause that has gone quiet, and each relapse that came too soon for a line.
function _M.review()
    local now = native.clock()
    for cause, trouble in pairs(troubles) do
        if not trouble.announced and trouble.suppressed > 0 and now >= trouble.next_line then
            trouble.suppressed = trouble.suppressed - 1
            announce(cause, trouble, now)
        end
        local quiet = not native.causes[cause].lasting and decisions > trouble.decisions and now - trouble.latest >= QUIET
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
