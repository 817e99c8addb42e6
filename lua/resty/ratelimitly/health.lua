-- Each worker's state, published in the shared dict so that any worker can speak for all.

local metrics = require("resty.ratelimitly.metrics")
local native = require("resty.ratelimitly.native")
local store = require("resty.ratelimitly.store")

local ngx = ngx

-- Seconds after which a worker that has stopped publishing counts as not ready.
local LIFETIME = 2

---@class ratelimitly.WorkerHealth
---@field id integer
---@field pid integer? absent if the worker's client is not running
---@field ready boolean
---@field servers integer
---@field breaker_open boolean

local _M = {}

---@param config ratelimitly.Config
function _M.publish(config)
    local health = config.handle.health()
    if not health then
        return
    end
    metrics.add(health)
    -- An exiting worker shares its ID with its successor.
    if ngx.worker.exiting() then
        return
    end
    local state = ("%d %d %s %s"):format(ngx.worker.pid(), health.server_count, health.ready, health.breaker_open)
    store.set("worker:" .. tostring(ngx.worker.id()), state, LIFETIME)
    if config.servers_key and health.server_count > 0 then
        store.set(config.servers_key, health.servers)
    end
end

---Also starts this worker's client: a balancer that waits for readiness sends no request that would.
---@param config ratelimitly.Config
---@return ratelimitly.WorkerHealth[]
function _M.gather(config)
    if config:start() then
        _M.publish(config)
    end
    local workers = {}
    for id = 0, ngx.worker.count() - 1 do
        local state = tostring(store.get("worker:" .. id))
        local pid, servers, ready, breaker_open = state:match("^(%d+) (%d+) (%a+) (%a+)")
        workers[id + 1] = {
            id = id,
            pid = tonumber(pid),
            ready = ready == "true",
            servers = tonumber(servers) or 0,
            breaker_open = breaker_open == "true",
        }
    end
    return workers
end

---@param workers ratelimitly.WorkerHealth[]
---@return boolean ready whether any worker is
---@return string json
function _M.json(workers)
    local ready, entries = false, {}
    for i, worker in ipairs(workers) do
        ready = ready or worker.ready
        entries[i] = ('{"id":%d,"pid":%s,"ready":%s,"servers":%d,"breaker_open":%s}'):format(
            worker.id,
            worker.pid or "null",
            worker.ready,
            worker.servers,
            worker.breaker_open
        )
    end
    return ready,
        ('{"ready":%s,"version":"%s","workers":[%s]}'):format(ready, native.version, table.concat(entries, ","))
end

return _M
