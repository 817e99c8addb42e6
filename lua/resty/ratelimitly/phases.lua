-- Which calls nginx's phases allow. Each function raises for its caller's caller.

local get_phase = ngx.get_phase

-- In the content phase, declining would hand the request to nginx's static file handler.
local BEFORE_CONTENT = { server_rewrite = true, rewrite = true, access = true, precontent = true }
local YIELDABLE = {
    server_rewrite = true,
    rewrite = true,
    access = true,
    precontent = true,
    content = true,
    timer = true,
    ssl_client_hello = true,
    ssl_cert = true,
    ssl_session_fetch = true,
}

local _M = {}

function _M.require_before_content()
    local phase = get_phase()
    if not BEFORE_CONTENT[phase] then
        error(("ratelimitly: access() belongs in the access or precontent phase, not in %s"):format(phase), 3)
    end
end

function _M.require_yieldable()
    local phase = get_phase()
    if not YIELDABLE[phase] then
        error(("ratelimitly: check() must yield, which the %s phase does not allow"):format(phase), 3)
    end
end

return _M
