-- Which of nginx's phases each call may be made in.

local get_phase = ngx.get_phase

---@param names string separated by spaces
---@return table<string, true>
local function set_of(names)
    local set = {}
    for name in names:gmatch("%S+") do
        set[name] = true
    end
    return set
end

local IN_A_REQUEST = set_of("server_rewrite rewrite access precontent content")
local YIELDING =
    set_of("server_rewrite rewrite access precontent preread content timer ssl_client_hello ssl_cert ssl_session_fetch")

local RULES = {
    -- In the content phase, declining would hand the request to nginx's static file handler.
    access = {
        phases = set_of("server_rewrite rewrite access precontent"),
        complaint = "access() belongs in the access or precontent phase, not in %s",
    },
    enforce = {
        phases = IN_A_REQUEST,
        complaint = "enforce() belongs in the access, precontent or content phase, not in %s",
    },
    reset = {
        phases = set_of("set server_rewrite rewrite access precontent content header_filter body_filter log"),
        complaint = "reset() reads a request's variables, which the %s phase lacks; use resty.ratelimitly.client",
    },
    -- In the access phase, returning would open a `satisfy any` location.
    limit_req = {
        phases = set_of("server_rewrite rewrite"),
        complaint = "limit_req() belongs in the rewrite phase, not in %s",
    },
}

local _M = {}

---Raises, for the caller's caller, in a phase that does not allow the call.
---@param call "access"|"enforce"|"limit_req"|"reset"
function _M.require(call)
    local phase = get_phase()
    if not RULES[call].phases[phase] then
        error("ratelimitly: " .. RULES[call].complaint:format(phase), 3)
    end
end

---The same, for a call that needs only to yield, and perhaps to read a request's variables.
---@param call "check"|"peek"
---@param reads_variables boolean?
function _M.require_yield(call, reads_variables)
    local phase = get_phase()
    if not YIELDING[phase] then
        error(("ratelimitly: %s() must yield, which the %s phase does not allow"):format(call, phase), 3)
    elseif reads_variables and not IN_A_REQUEST[phase] then
        local text = "ratelimitly: %s() reads a request's variables, which the %s phase does not have; "
        error(text:format(call, phase) .. "use resty.ratelimitly.client there", 3)
    end
end

return _M
