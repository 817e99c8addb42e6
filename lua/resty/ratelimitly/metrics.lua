-- The counters and the health of all workers, which the core keeps in host memory.

local native = require("resty.ratelimitly.native")

local worker = ngx.worker

local _M = { CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8" }

---@return integer? id absent in an exiting worker, which shares it with its successor
function _M.worker_id()
    return not worker.exiting() and worker.id() or nil
end

---@return string text for Prometheus
function _M.text()
    return native.metrics(_M.worker_id(), worker.count())
end

---@return boolean ready whether any worker is
---@return string json
function _M.status()
    return native.status(_M.worker_id(), worker.count())
end

return _M
