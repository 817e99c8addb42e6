-- The error log, throttled: however often something goes wrong, each cause gets a few lines. All
-- are at the level `error`, because nginx shows nothing below that unless it is told to.

local native = require("resty.ratelimitly.native")

local ngx = ngx

-- Seconds between two lines about one trouble.
local INTERVAL = 10
-- Seconds without a cause, with real decisions meanwhile, after which it has recovered.
local QUIET = 1

---A cause, of one client or of the whole worker.
---@class ratelimitly.Trouble
---@field cause string
---@field client string?
---@field links table<integer, true> those that have it. Clients with the same key and servers share a trouble.
---@field next_line number when it may be logged again
---@field latest number when it last happened
---@field decisions integer the count of decisions at that time
---@field suppressed integer
---@field text string what happened last
---@field ending string? how it ended; absent while it goes on
---@field announced boolean a line says that this fault is going on, so another must say that it has ended

---@type table<string, ratelimitly.Trouble>
local troubles = {}
local decisions = 0

local _M = {}

---@param cause string
---@param client string?
---@return string
local function key_of(cause, client)
    return client and cause .. " " .. client or cause
end

---@param trouble ratelimitly.Trouble
---@param text string
local function write(trouble, text)
    local client = trouble.client and ", for " .. trouble.client or ""
    ngx.log(ngx.ERR, "ratelimitly: ", trouble.cause, ": ", text, client)
    trouble.suppressed = 0
end

---@param trouble ratelimitly.Trouble
---@param now number
local function announce(trouble, now)
    local count = trouble.suppressed > 0 and (" (%d more suppressed)"):format(trouble.suppressed) or ""
    write(trouble, trouble.text .. count)
    trouble.next_line = now + INTERVAL
    trouble.announced = native.causes[trouble.cause].fault
end

---@param trouble ratelimitly.Trouble
---@param ending string
local function conclude(trouble, ending)
    trouble.ending = ending
    if trouble.announced then
        write(trouble, ("%s (%d more suppressed)"):format(ending, trouble.suppressed))
        trouble.announced = false
    end
end

---@param cause string
---@param text string must hold no unescaped bytes of a request
---@param client string? which client has it, unless it is the whole worker's
function _M.problem(cause, text, client)
    local now = native.clock()
    local key = key_of(cause, client)
    local trouble = troubles[key]
    if not trouble then
        ---@diagnostic disable-next-line: missing-fields
        trouble = { cause = cause, client = client, links = {}, next_line = now, suppressed = 0, announced = false }
        troubles[key] = trouble
    end
    trouble.latest = now
    trouble.decisions = decisions
    trouble.text = text
    trouble.ending = nil
    if now < trouble.next_line then
        trouble.suppressed = trouble.suppressed + 1
    else
        announce(trouble, now)
    end
end

---@param cause string
function _M.recovered(cause)
    if troubles[cause] then
        conclude(troubles[cause], "recovered")
    end
end

---@param trouble ratelimitly.Trouble?
---@param link integer
---@param ending string
local function end_for_link(trouble, link, ending)
    if trouble and trouble.links[link] then
        trouble.links[link] = nil
        if not next(trouble.links) then
            conclude(trouble, ending)
        end
    end
end

---@param notice ratelimitly.core.Notice
function _M.notice(notice)
    if notice.kind == "problem" then
        _M.problem(notice.cause, notice.text, notice.client)
        troubles[key_of(notice.cause, notice.client)].links[notice.link] = true
    elseif notice.kind == "recovered" then
        end_for_link(troubles[key_of(notice.cause, notice.client)], notice.link, "recovered")
    elseif notice.kind == "debug" then
        ngx.log(ngx.INFO, "ratelimitly: debug: ", notice.text)
    else
        for _, trouble in pairs(troubles) do
            end_for_link(trouble, notice.link, "ended, because its client was closed")
        end
    end
end

---Notes a real decision, which is the evidence that a trouble has passed.
function _M.decided()
    decisions = decisions + 1
end

---@param trouble ratelimitly.Trouble
---@param now number
---@return boolean
local function has_gone_quiet(trouble, now)
    return not native.causes[trouble.cause].lasting and decisions > trouble.decisions and now - trouble.latest >= QUIET
end

---Logs the recovery of every cause that has gone quiet, and whatever came too soon for a line.
function _M.review()
    local now = native.clock()
    for key, trouble in pairs(troubles) do
        if not trouble.announced and now >= trouble.next_line then
            if trouble.suppressed > 0 then
                trouble.suppressed = trouble.suppressed - 1
                announce(trouble, now)
            else
                troubles[key] = nil
            end
        end
        if trouble.ending or has_gone_quiet(trouble, now) then
            conclude(trouble, trouble.ending or "recovered")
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
