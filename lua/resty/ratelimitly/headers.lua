-- The response headers that tell a client its quota.

local outcomes = require("resty.ratelimitly.outcomes")

local ngx = ngx
local header = ngx.header

---A zone's members of the two IETF fields, as far as they stay the same between requests.
---@class ratelimitly.Member
---@field quoted string the name
---@field limit integer
---@field window_ms integer
---@field policy string
---@field state string up to the number remaining

---By zone name.
---@type table<string, ratelimitly.Member>
local members = {}

local _M = {}

---A structured-field string holds printable ASCII alone, so other bytes are percent-encoded.
---@param name string
---@return string
local function quote(name)
    local printable = name:gsub("[^ -~]", function(byte)
        return ("%%%02X"):format(byte:byte())
    end)
    return '"' .. printable:gsub('["\\]', "\\%0") .. '"'
end

---@param name string
---@param limit integer
---@param window_ms integer
---@return ratelimitly.Member
local function member_of(name, limit, window_ms)
    local member = members[name]
    if not member or member.limit ~= limit or member.window_ms ~= window_ms then
        local quoted = quote(name)
        local policy = ("%s;q=%d;w=%d"):format(quoted, limit, window_ms / 1000)
        member = { quoted = quoted, limit = limit, window_ms = window_ms, policy = policy, state = quoted .. ";r=" }
        members[name] = member
    end
    return member
end

---Adds a member to a list, in place of any that has its name.
---@param list string?
---@param quoted string the name
---@param member string
---@return string
local function put(list, quoted, member)
    if not list then
        return member
    end
    local at = (", " .. list):find(", " .. quoted .. ";", 1, true)
    if not at then
        return list .. ", " .. member
    end
    return list:sub(1, at - 1) .. member .. list:match("^[^,]*(.*)", at + #quoted)
end

---@param figures ratelimitly.Figures
---@param at integer where a zone's row starts
---@return integer
local function remaining(figures, at)
    return math.max(0, figures[at + 1] - figures[at + 3])
end

---Whether another row names the same zone with less left, or as much and later.
---@param scope ratelimitly.Scope
---@param figures ratelimitly.Figures
---@param at integer
---@return boolean
local function superseded(scope, figures, at)
    for other = 1, 5 * figures.rows, 5 do
        if other ~= at and scope.zones[figures[other]] == scope.zones[figures[at]] then
            local margin = remaining(figures, at) - remaining(figures, other)
            if margin > 0 or (margin == 0 and other > at) then
                return true
            end
        end
    end
    return false
end

---@param name string
---@return string?
local function already_set(name)
    local value = header[name]
    return type(value) == "table" and table.concat(value, ", ") or value --[[@as string?]]
end

---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope
---@param figures ratelimitly.Figures
---@param later boolean
local function ietf(setup, scope, figures, later)
    local policies, states
    if later then
        policies, states = already_set("RateLimit-Policy"), already_set("RateLimit")
    end
    for at = 1, 5 * figures.rows, 5 do
        local zone = scope.zones[figures[at]]
        if zone and (figures.rows == 1 or not superseded(scope, figures, at)) then
            local member = member_of(setup.zone_names[zone], figures[at + 1], figures[at + 2])
            -- A zone that an earlier denial left uncharged has a member already.
            policies = put(policies, member.quoted, member.policy)
            states = put(states, member.quoted, member.state .. remaining(figures, at))
        end
    end
    if policies then
        header["RateLimit-Policy"], header["RateLimit"] = policies, states
    end
end

---The tightest zone is one that refused, then the one with least left, then the longest window.
---@param figures ratelimitly.Figures
---@param at integer
---@param other integer
---@return boolean
local function tighter(figures, at, other)
    local refused, margin = figures[at + 4] > 0, remaining(figures, other) - remaining(figures, at)
    if refused ~= (figures[other + 4] > 0) then
        return refused
    end
    return margin > 0 or (margin == 0 and figures[at + 2] > figures[other + 2])
end

---@param scope ratelimitly.Scope
---@param figures ratelimitly.Figures
---@param later boolean
local function legacy(scope, figures, later)
    local tightest
    for at = 1, 5 * figures.rows, 5 do
        if scope.zones[figures[at]] and (not tightest or tighter(figures, at, tightest)) then
            tightest = at
        end
    end
    if not tightest then
        return
    end
    local earlier = later and figures[tightest + 4] == 0 and tonumber(already_set("X-RateLimit-Remaining"))
    if not earlier or remaining(figures, tightest) < earlier then
        header["X-RateLimit-Limit"] = tostring(figures[tightest + 1])
        header["X-RateLimit-Remaining"] = tostring(remaining(figures, tightest))
        -- No reply says when a bucket refills; a whole window is always enough.
        header["X-RateLimit-Reset"] = tostring(figures[tightest + 2] / 1000)
    end
end

---Sets the quota headers, if the scope has any and the servers gave the figures.
---@param setup ratelimitly.Setup
---@param scope ratelimitly.Scope
---@param outcome ratelimitly.Outcome
---@param figures ratelimitly.Figures
---@param later boolean an earlier scope may have set them already
function _M.describe(setup, scope, outcome, figures, later)
    if not scope.headers or outcome == outcomes.local_limited or ngx.headers_sent then
        return
    elseif scope.headers == "ietf" then
        ietf(setup, scope, figures, later)
    else
        legacy(scope, figures, later)
    end
end

return _M
