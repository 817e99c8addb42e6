-- What one instance of a gateway plugin does with a request. The plugins add what is their
-- gateway's own: whose request it is, the headers, and the refusal.

local clients = require("resty.ratelimitly.gateway.clients")
local fields = require("resty.ratelimitly.gateway.fields")
local log = require("resty.ratelimitly.log")
local memory = require("resty.ratelimitly.memory")
local native = require("resty.ratelimitly.native")

local ngx = ngx
local given = fields.given

-- A longer one is hashed. A client chooses its key, and a bucket that is too long would be no limit.
local LONGEST_BUCKET = 512
local MOST_TOKENS = 2 ^ 32 - 1
-- Without it, a guard would make the requests wait that `lease` and `credit` spare.
local GUARD_CACHE = "100ms"

---It must not refer to the plugin's configuration, under which the plugins keep it in a weak table.
---@class ratelimitly.gateway.Limiter
---@field key string? the `auth_key` that it was made with
---@field private settings table
---@field private client ratelimitly.Client?
---@field private prepared table<string, ratelimitly.core.Prepared> by their limits and service
---@field private mode { cache: string?, lease: string?, credit: integer? }
---@field private tolerant boolean whether a request goes on when not even the fail policy can decide
---@field private dry_run boolean
---@field private show boolean?
---@field private guard string?
---@field private cost_header string? as it is spelled in a variable's name
local Limiter = {}
Limiter.__index = Limiter

---@class ratelimitly.gateway.Limit
---@field name string for the counters and the log
---@field rate string

---Whose count each limit is: a kind, `=` and a value.
---@class ratelimitly.gateway.Keys
---@field [integer] string
---@field owner string what the counts belong to, such as a route

---What came of one request. Its decision holds until the caller yields.
---@class ratelimitly.gateway.Result
---@field refusal "limit"|"outage"|nil absent if the request goes on
---@field decision ratelimitly.Decision? absent if the response is to show nothing of it
---@field completion ratelimitly.gateway.Completion? present if `complete` has something to do in the log phase

---@class ratelimitly.gateway.Completion
---@field limiter ratelimitly.gateway.Limiter
---@field limits ratelimitly.gateway.Limit[]
---@field buckets string[]
---@field is_local boolean whether the host's counts admitted the request
---@field service string? present if its time is to be reported

---@type table<string, true>
local complaints = {}

---@param text string
local function complain_once(text)
    if not complaints[text] then
        complaints[text] = true
        ngx.log(ngx.ERR, "ratelimitly: ", text)
    end
end

---@param conf table the plugin's configuration
---@param connection table the fields that hold the connection settings, with the key resolved
---@param tolerant boolean the gateway's own setting for an outage
---@return ratelimitly.gateway.Limiter
function Limiter.new(conf, connection, tolerant)
    local fail = given(conf.fail)
    if fail == "open" or fail == "close" then
        tolerant = fail == "open"
    elseif fail == "local" and not native.has_shared_memory() then
        local text = 'fail: "local" needs host memory: %s; until then, an outage is handled as if `fail` were not set'
        complain_once(text:format(memory.ADVICE))
        fail = nil
    end
    local settings = fields.connection(connection)
    settings.fail = fail or (tolerant and "open" or "close")

    local cost_header = given(conf.cost_header)
    return setmetatable({
        key = settings.auth_key,
        settings = settings,
        client = clients.get(settings),
        -- Weak, because variables can make any number of rates.
        prepared = setmetatable({}, { __mode = "v" }),
        mode = fields.mode(conf),
        tolerant = tolerant,
        dry_run = given(conf.dry_run) or false,
        show = given(conf.show),
        guard = given(conf.guard),
        cost_header = cost_header and cost_header:lower():gsub("%-", "_"),
    }, Limiter)
end

---@param keys ratelimitly.gateway.Keys
---@return string[] buckets which name state on the servers, so their spelling must never change
local function buckets_of(keys)
    local buckets = {}
    for i, key in ipairs(keys) do
        local bucket = #keys.owner .. ":" .. keys.owner .. key
        buckets[i] = #bucket > LONGEST_BUCKET and ngx.sha1_bin(bucket) or bucket
    end
    return buckets
end

---@private
---@param limits ratelimitly.gateway.Limit[]
---@param buckets string[]
---@param tokens integer
---@return table[]
function Limiter:resources(limits, buckets, tokens)
    local resources = {}
    for i, limit in ipairs(limits) do
        local resource = fields.mode(self.mode)
        resource.name = limit.name
        resource.rate = limit.rate
        resource.bucket = buckets[i]
        resource.tokens = tokens
        resource.show = self.show
        resources[i] = resource
    end
    return resources
end

---@private
---@param limits ratelimitly.gateway.Limit[]
---@param buckets string[]
---@param service string?
---@return ratelimitly.core.Prepared?, string?
function Limiter:prepare(limits, buckets, service)
    local shape = service or ""
    for _, limit in ipairs(limits) do
        shape = shape .. "\n" .. limit.name .. "\n" .. limit.rate
    end
    local known = self.prepared[shape]
    if known then
        return known
    end
    local cache = (self.mode.lease or self.mode.credit) and GUARD_CACHE
    local guard = service and { name = "guard", service = service, threshold = self.guard, cache = cache }
    local request = { resources = self:resources(limits, buckets, 1), guards = { guard } }
    local prepared, problem = self.client:prepare(request)
    self.prepared[shape] = prepared
    return prepared, problem
end

---@private
---@param scope string
---@param decision ratelimitly.Decision
function Limiter:record(scope, decision)
    native.count_request(scope, decision.outcome, decision.cause)
    for i = 1, decision.denials and #decision.denials or 0 do
        native.count_denial(decision.denials[i], not self.dry_run)
    end
    if decision.outcome == "limited" or decision.outcome == "shed" then
        local text, dry_run = native.causes[decision.outcome].text, self.dry_run and ", dry run" or ""
        log.problem(decision.outcome, ('%s (route "%s", "%s"%s)'):format(text, scope, decision.zone, dry_run))
    end
end

---For a request that cannot even be asked for.
---@param scope string the route, in UTF-8
---@param cause "invalid"|"not_running"
---@param problem string must hold no unescaped bytes of a request
---@return ratelimitly.gateway.Result
function Limiter:give_up(scope, cause, problem)
    log.problem(cause, ('%s (route "%s")'):format(problem, scope))
    ---@type any
    local decision = { outcome = "invalid" }
    if cause == "not_running" then
        decision = { outcome = "unavailable", cause = cause }
    end
    self:record(scope, decision)
    return { refusal = not (self.tolerant or self.dry_run) and "outage" or nil }
end

---May yield.
---@param scope string the route, in UTF-8
---@param limits ratelimitly.gateway.Limit[]
---@param keys ratelimitly.gateway.Keys
---@param service string? what the guard watches; absent if there is no guard
---@return ratelimitly.gateway.Result
function Limiter:decide(scope, limits, keys, service)
    local err
    if not self.client then
        -- A key file may have been put right since.
        self.client, err = clients.get(self.settings)
    end
    if not self.client then
        -- Kong leaves a reference that it cannot resolve empty, and APISIX leaves it as it is.
        local is_unresolved = self.key and (self.key == "" or self.key:find("^%$"))
        err = is_unresolved and "auth_key: the secret store has no such secret" or fields.explain(tostring(err))
        return self:give_up(scope, "not_running", err)
    end

    local buckets = buckets_of(keys)
    local prepared, problem = self:prepare(limits, buckets, service)
    if not prepared then
        return self:give_up(scope, "invalid", fields.explain(tostring(problem)))
    end
    local decision = self.client:decide(prepared, buckets, keys)
    self:record(scope, decision)

    ---@type ratelimitly.gateway.Result
    local result = {}
    if decision.allowed and (service or self.cost_header) then
        local is_local = decision.outcome == "local_allowed"
        result.completion =
            { limiter = self, limits = limits, buckets = buckets, service = service, is_local = is_local }
    end
    if not self.dry_run then
        result.decision = decision
        if not decision.allowed then
            result.refusal = decision.outcome == "unavailable" and "outage" or "limit"
        end
    end
    return result
end

---Owes what the response's cost exceeds the one token that the request has been charged.
---@private
---@param completion ratelimitly.gateway.Completion
function Limiter:charge(completion)
    -- The backend's header counts even if another plugin keeps it from the client.
    local text = ngx.var["upstream_http_" .. self.cost_header] or ngx.var["sent_http_" .. self.cost_header]
    if not text or text == "" then
        return
    elseif not text:find("^%d+$") then
        log.problem("invalid", ('the cost_header is "%s", not a whole number'):format(ngx.escape_uri(text:sub(1, 80))))
        native.count_unusable_final_cost(completion.limits[1].name)
        return
    end
    local excess = math.min(tonumber(text) - 1, MOST_TOKENS)
    if excess > 0 then
        local resources = self:resources(completion.limits, completion.buckets, excess)
        self.client:charge_admitted({ resources = resources }, completion.is_local)
    end
end

---Charges the final cost and reports the backend's time. Call it in the log phase.
---@param completion ratelimitly.gateway.Completion
function Limiter.complete(completion)
    local self = completion.limiter
    if self.cost_header then
        self:charge(completion)
    end
    if completion.service then
        self.client:report_upstream({ service = completion.service }, self.guard)
    end
end

return Limiter
