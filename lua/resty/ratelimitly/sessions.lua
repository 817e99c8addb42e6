-- Starts sessions.

local native = require("resty.ratelimitly.native")
local supervisor = require("resty.ratelimitly.supervisor")

local _M = {}

---Starts the pump and the session, if need be.
---@param session ratelimitly.core.Session
---@return boolean usable whether replies can reach this worker's requests, or it needs none
function _M.start(session)
    if not supervisor.ensure() and not session.is_embedded then
        return false
    end
    if not session.started then
        session.started = true
        native.start(session.index, session.is_counted or false)
    end
    return true
end

return _M
