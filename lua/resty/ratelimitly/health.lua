-- Each worker's state, published in the shared dict so that any worker can speak for all.

local metrics = require("resty.ratelimitly.metrics")
local native = require("resty.ratelimitly.native")
local pump = require("resty.ratelimitly.pump")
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

---@alias ratelimitly.HealthSource { take_health: fun(self: any): ratelimitly.core.Health? }

---The configuration, and the gateway plugins' clients. Each is forgotten with its last user.
---@type table<any, ratelimitly.HealthSource>
local sources = setmetatable({}, { __mode = "v" })

local _M = {}

---Adds the counters of this worker's links to the shared ones, and says how the best of them is.
local function publish()
    local started, servers, ready, breaker_open = false, 0, false, false
    for _, source in pairs(sources) do
        local health = source:take_health()
        if health then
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

---Has a source published on every heartbeat, in place of any earlier one of that name.
---@param name any
---@param source ratelimitly.HealthSource
function _M.watch(name, source)
    sources[name] = source
    pump.on_chores(publish)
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
