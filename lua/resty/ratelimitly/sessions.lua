-- Starts sessions with the servers that other workers know, which outlast a reload while DNS is down.

local native = require("resty.ratelimitly.native")
local store = require("resty.ratelimitly.store")
local supervisor = require("resty.ratelimitly.supervisor")

local _M = {}

---@param dns_name string
---@return string
local function key_of(dns_name)
    return "servers:" .. dns_name
end

---Starts the pump and the session, if need be.
---@param session ratelimitly.core.Session
---@return boolean usable whether replies can reach this worker's requests
function _M.start(session)
    if not supervisor.ensure() then
        return false
    end
    if not session.started then
        session.started = true
        local known = session.dns_name and store.exists and store.get(key_of(session.dns_name))
        native.start(session.index, tostring(known or ""), session.is_counted or false)
    end
    return true
end

---Leaves a session's servers for the workers that start later.
---@param health ratelimitly.core.Health
function _M.share_servers(health)
    if health.dns_name and health.server_count > 0 and not ngx.worker.exiting() then
        store.set(key_of(health.dns_name), health.servers)
    end
end

return _M
