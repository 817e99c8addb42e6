-- Each worker's state, published in the shared dict so that any worker can speak for all.

local metrics = require("resty.ratelimitly.metrics")
local native = require("resty.ratelimitly.native")
local pump = require("resty.ratelimitly.pump")
local sessions = require("resty.ratelimitly.sessions")
local store = require("resty.ratelimitly.store")

local ngx = ngx

-- Seconds after which a worker that has stopped publishing counts as not ready.
local LIFETIME = 2

---@class ratelimitly.WorkerHealth
---@field id integer
---@field pid integer|lightuserdata `ngx.null` if the worker's client is not running
---@field ready boolean
---@field servers integer
---@field breaker_open boolean

local _M = {}

---Adds the counters of this worker's sessions to the shared ones, and says how the best of them is.
local function publish()
    local started, servers, ready, breaker_open = false, 0, false, false
    for _, health in ipairs(native.health()) do
        sessions.share_servers(health)
        if health.is_counted then
            metrics.add(health)
            started = true
            servers = math.max(servers, health.server_count)
            ready = ready or health.ready
            breaker_open = breaker_open or health.breaker_open
        end
    end
    -- An exiting worker shares its ID with its successor.
    if started and not ngx.worker.exiting() then
        local state = ("%d %d %s %s"):format(ngx.worker.pid(), servers, ready, breaker_open)
        store.set("worker:" .. tostring(ngx.worker.id()), state, LIFETIME)
    end
end

if store.exists then
    pump.on_maintenance(publish)
end

---@return ratelimitly.WorkerHealth[]
function _M.gather()
    publish()
    local workers = {}
    for id = 0, ngx.worker.count() - 1 do
        local state = tostring(store.get("worker:" .. id))
        local pid, servers, ready, breaker_open = state:match("^(%d+) (%d+) (%a+) (%a+)")
        workers[id + 1] = {
            id = id,
            pid = tonumber(pid) or ngx.null,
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
    local ready = false
    for _, worker in ipairs(workers) do
        ready = ready or worker.ready
    end
    return ready, native.json({ ready = ready, version = native.version, workers = workers })
end

return _M
