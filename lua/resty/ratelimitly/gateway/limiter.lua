-- What one instance of a gateway plugin does with a request. The plugins add what is their
-- gateway's own: whose request it is, the headers, and the refusal.

local Completion = require("resty.ratelimitly.gateway.completion")
local clients = require("resty.ratelimitly.gateway.clients")
local fields = require("resty.ratelimitly.gateway.fields")
local log = require("resty.ratelimitly.log")
local lrucache = require("resty.lrucache")
local memory = require("resty.ratelimitly.memory")
local native = require("resty.ratelimitly.native")

local ngx = ngx

-- A longer one is hashed. A client chooses its key, and a bucket that is too long would be no limit.
local LONGEST_BUCKET = 512
-- Variables can make any number of rates, and a global instance guards every service.
local MOST_PREPARED = 128

---It must not refer to the plugin's configuration, under which the plugins keep it in a weak table.
---@class ratelimitly.gateway.Limiter
---@field key string? the `auth_key` that it was made with
---@field private conf table a copy, with no null
---@field private settings table
---@field private client ratelimitly.Client?
---@field private prepared resty.lrucache by their limits and service
---@field private tolerant boolean whether a request goes on when not even the fail policy can decide
---@field private has_final_cost boolean
local Limiter = {}
Limiter.__index = Limiter

---Whose count each limit is: a kind, `=` and a value.
---@class ratelimitly.gateway.Keys
---@field [integer] string
---@field owner string what the counts belong to, such as a route

---What came of one request. Its decision holds until the caller yields.
---@class ratelimitly.gateway.Result
---@field refusal "limit"|"outage"|nil absent if the request goes on
---@field decision ratelimitly.Decision? absent if the response is to show nothing of it
---@field completion ratelimitly.gateway.Completion? present if there is something to do in the log phase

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
    conf = fields.all_given(conf)
    -- APISIX's leads back to the configuration.
    conf._meta = nil
    local fail = conf.fail
    if fail == "open" or fail == "close" then
        tolerant = fail == "open"
    elseif fail == "local" and not native.has_shared_memory() then
        local text = 'fail: "local" needs host memory: %s; until then, an outage is handled as if `fail` were not set'
        complain_once(text:format(memory.ADVICE))
        fail = nil
    end
    local settings = fields.connection(connection)
    settings.fail = fail or (tolerant and "open" or "close")

    return setmetatable({
        key = settings.auth_key,
        conf = conf,
        settings = settings,
        client = clients.get(settings),
        prepared = lrucache.new(MOST_PREPARED),
        tolerant = tolerant,
        has_final_cost = (conf.cost_from or conf.cost_header or conf.cost_variable) ~= nil,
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
---@param service string?
---@return ratelimitly.core.Prepared?, string?
function Limiter:prepare(limits, service)
    local shape = service or ""
    for _, limit in ipairs(limits) do
        shape = ("%s\n%s\n%d %d %d"):format(shape, limit.name, limit.count, limit.seconds, limit.burst or -1)
    end
    local prepared, problem = self.prepared:get(shape), nil
    if not prepared then
        prepared, problem = self.client:prepare(fields.request(self.conf, limits, service), self.has_final_cost)
        self.prepared:set(shape, prepared)
    end
    return prepared, problem
end

---@private
---@param scope string
---@param decision ratelimitly.Decision
function Limiter:record(scope, decision)
    native.count_request(scope, decision.outcome, decision.cause)
    for i = 1, decision.denials and #decision.denials or 0 do
        native.count_denial(decision.denials[i], not self.conf.dry_run)
    end
    if decision.outcome == "limited" or decision.outcome == "shed" then
        local text, dry_run = native.causes[decision.outcome].text, self.conf.dry_run and ", dry run" or ""
        log.problem(decision.outcome, ('%s (route "%s", "%s"%s)'):format(text, scope, decision.zone, dry_run))
    end
end

---For a request that cannot even be asked for.
---@param scope string the route, in UTF-8
---@param cause "invalid"|"not_running"
---@param problem string must hold no unescaped bytes of a request
---@param owner string? of the instance that is not running, and alone can show that it has recovered
---@return ratelimitly.gateway.Result
function Limiter:give_up(scope, cause, problem, owner)
    ---@type any
    local decision = { outcome = "invalid" }
    if cause == "not_running" then
        decision = { outcome = "unavailable", cause = cause }
        log.problem(cause, problem, ('route "%s"'):format(scope), owner)
    else
        log.problem(cause, ('%s (route "%s")'):format(problem, scope))
    end
    self:record(scope, decision)
    return { refusal = not (self.tolerant or self.conf.dry_run) and "outage" or nil }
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
        return self:give_up(scope, "not_running", err, keys.owner)
    end

    local prepared, problem = self:prepare(limits, service)
    if not prepared then
        return self:give_up(scope, "invalid", fields.explain(tostring(problem)))
    end
    local decision, state = self.client:decide(prepared, buckets_of(keys), keys)
    self:record(scope, decision)
    if not decision.cause then
        log.decided(keys.owner)
    end

    ---@type ratelimitly.gateway.Result
    local result = {}
    if decision.allowed and (service or state) then
        result.completion = Completion.new({
            conf = self.conf,
            client = self.client,
            scope = scope,
            limits = limits,
            state = state,
            tracker = service and { service = service, fair = self.conf.fair and keys[1] or nil },
        })
    end
    if not self.conf.dry_run then
        result.decision = decision
        if not decision.allowed then
            result.refusal = decision.outcome == "unavailable" and "outage" or "limit"
        end
    end
    return result
end

return Limiter
