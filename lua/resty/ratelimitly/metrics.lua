-- Counters in the shared dict, where they add up across workers and outlive a reload, and their
-- Prometheus text.

local native = require("resty.ratelimitly.native")
local store = require("resty.ratelimitly.store")

local REQUESTS = "ratelimitly_requests_total"
local DENIALS = "ratelimitly_denials_total"
local UNUSABLE = "ratelimitly_unusable_final_costs_total"
local DECISIONS = 'ratelimitly_decisions_total{by="%s"}'
local DURATION = "ratelimitly_decision_duration_seconds"
local BOUNDS = native.duration_bounds_us

---@type table<string, string>
local FAILURES = {}
---@type string[]
local FAILURE_SERIES = {}
for i, cause in ipairs(native.failures) do
    FAILURES[cause] = ('ratelimitly_failures_total{cause="%s"}'):format(cause)
    FAILURE_SERIES[i] = FAILURES[cause]
end

-- The series of each counter that the core keeps.
local CORE = {
    replays = "ratelimitly_replays_total",
    dropped_invalid = 'ratelimitly_dropped_datagrams_total{reason="invalid"}',
    dropped_unexpected = 'ratelimitly_dropped_datagrams_total{reason="unexpected"}',
    reports_sent = 'ratelimitly_reports_total{result="sent"}',
    reports_dropped = 'ratelimitly_reports_total{result="dropped"}',
    duration_sum_us = "duration:sum",
}

local _M = { CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8" }

---@param key string
---@return number
local function get(key)
    return tonumber(store.get(key)) or 0
end

---@param name string in UTF-8
---@return string label as it stands between quotes
local function escape(name)
    return (name:gsub('[\\"\n]', { ["\\"] = "\\\\", ['"'] = '\\"', ["\n"] = "\\n" }))
end

---Keys are short, because the dict takes a CRC of the key on every request.
---@param scope string in UTF-8
---@param outcome string
---@return string
local function outcome_key(scope, outcome)
    return outcome .. "=" .. scope
end

---@param zone string in UTF-8
---@param enforced boolean
---@return string
local function denial_key(zone, enforced)
    return (enforced and "denied:true:" or "denied:false:") .. zone
end

---@param scope ratelimitly.Scope
---@param decision ratelimitly.core.Decision
function _M.count(scope, decision)
    if decision.counted then
        decision.counter = decision.counter or outcome_key(scope.utf8_name, decision.outcome)
        store.add(decision.counter, 1)
    end
    for i = 1, #decision.denials do
        store.add(denial_key(decision.denials[i].zone, decision.denials[i].enforced), 1)
    end
    for i = 1, #decision.failures do
        store.add(FAILURES[decision.failures[i]], 1)
    end
end

---Like `count`, for a decision of the client library.
---@param scope string in UTF-8
---@param decision ratelimitly.Decision
---@param enforced boolean
function _M.count_check(scope, decision, enforced)
    store.add(outcome_key(scope, decision.outcome), 1)
    if decision.cause then
        store.add(FAILURES[decision.cause], 1)
    end
    if decision.denials then
        for _, zone in ipairs(decision.denials) do
            store.add(denial_key(zone, enforced), 1)
        end
    end
end

---@param zone string in UTF-8
function _M.count_unusable_final_cost(zone)
    store.add("unusable:" .. zone, 1)
end

---@param health ratelimitly.core.Health with what the core has counted since it was last asked
function _M.add(health)
    for field, key in pairs(CORE) do
        store.add(key, health[field])
    end
    for by, count in pairs(health.decisions) do
        store.add(DECISIONS:format(by), count)
    end
    for i, count in ipairs(health.durations) do
        store.add("duration:" .. (BOUNDS[i] or "more"), count)
    end
end

---@param workers ratelimitly.WorkerHealth[]
---@return string
function _M.text(workers)
    local lines = {}

    ---@param name string
    ---@param kind string
    ---@param help string
    local function family(name, kind, help)
        table.insert(lines, ("# HELP %s %s\n# TYPE %s %s\n"):format(name, help, name, kind))
    end

    ---@param series string
    ---@param value number
    local function sample(series, value)
        table.insert(lines, ("%s %.16g\n"):format(series, value))
    end

    ---@param name string
    ---@param help string
    ---@param keys string[] each of which is its series
    local function counter(name, help, keys)
        family(name, "counter", help)
        for _, key in ipairs(keys) do
            sample(key, get(key))
        end
    end

    local stored = store.keys()
    family(REQUESTS, "counter", "Requests evaluated, by scope and outcome.")
    for _, key in ipairs(stored) do
        local outcome, scope = key:match("^([%l_]+)=(.*)")
        if outcome then
            sample(('%s{scope="%s",outcome="%s"}'):format(REQUESTS, escape(scope), outcome), get(key))
        end
    end
    family(DENIALS, "counter", "Denials, by the zone or guard that made them.")
    for _, key in ipairs(stored) do
        local enforced, zone = key:match("^denied:(%l+):(.*)")
        if enforced then
            sample(('%s{zone="%s",enforced="%s"}'):format(DENIALS, escape(zone), enforced), get(key))
        end
    end
    family(UNUSABLE, "counter", "Final costs that rendered unusable and were not charged, by zone.")
    for _, key in ipairs(stored) do
        local zone = key:match("^unusable:(.*)")
        if zone then
            sample(('%s{zone="%s"}'):format(UNUSABLE, escape(zone)), get(key))
        end
    end
    family("ratelimitly_decisions_total", "counter", "Decisions, by who made them.")
    for _, by in ipairs(native.deciders) do
        sample(DECISIONS:format(by), get(DECISIONS:format(by)))
    end
    counter("ratelimitly_failures_total", "Requests that got no decision, by cause.", FAILURE_SERIES)
    counter(CORE.replays, "Requests sent again because a round passed without a reply.", { CORE.replays })
    counter(
        "ratelimitly_dropped_datagrams_total",
        "Datagrams received and not used.",
        { CORE.dropped_invalid, CORE.dropped_unexpected }
    )
    counter("ratelimitly_reports_total", "Latency reports.", { CORE.reports_sent, CORE.reports_dropped })

    family(DURATION, "histogram", "Time from sending a request to its decision or timeout.")
    local total = 0
    for i = 1, #BOUNDS + 1 do
        total = total + get("duration:" .. (BOUNDS[i] or "more"))
        sample(('%s_bucket{le="%s"}'):format(DURATION, BOUNDS[i] and BOUNDS[i] / 1e6 or "+Inf"), total)
    end
    sample(DURATION .. "_sum", get(CORE.duration_sum_us) / 1e6)
    sample(DURATION .. "_count", total)

    local servers, open = 0, 0
    for _, worker in ipairs(workers) do
        servers, open = math.max(servers, worker.servers), open + (worker.breaker_open and 1 or 0)
    end
    family("ratelimitly_known_servers", "gauge", "The most servers that any worker knows.")
    sample("ratelimitly_known_servers", servers)
    family("ratelimitly_breaker_open", "gauge", "Workers whose breaker is open.")
    sample("ratelimitly_breaker_open", open)
    return table.concat(lines)
end

return _M
