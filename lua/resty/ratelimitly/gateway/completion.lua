-- What is left to do for a request that a plugin has admitted: its final cost, and its backend's time.

local Usage = require("resty.ratelimitly.gateway.usage")
local log = require("resty.ratelimitly.log")
local native = require("resty.ratelimitly.native")

local ngx = ngx

local MOST_TOKENS = 2 ^ 32 - 1
local CLIENT_CLOSED_REQUEST = 499

---What each gateway knows in its own way, in the log phase. `ctx` is the gateway's.
---@class ratelimitly.gateway.Gateway
---@field upstream_header fun(name: string): string?
---@field variable fun(name: string, ctx: table): any
---@field ai_call fun(ctx: table): integer?, boolean its proxy's total, and whether it broke the response off
---@field ai_request fun(ctx: table): string the JSON that the model was sent
---@field times fun(ctx: table): ... as `timing.measure` returns them

---@class ratelimitly.gateway.Completion
---@field usage ratelimitly.gateway.Usage? present if it is to read the response
---@field conf table the plugin's, with no null
---@field client ratelimitly.Client
---@field scope string the route, in UTF-8
---@field limits ratelimitly.gateway.Limit[]
---@field state string? present if a final cost is to be settled
---@field tracker { service: string, fair: string? }? present if its time is to be reported
local Completion = {}
Completion.__index = Completion

---@param self table its fields, but for `usage`
---@return ratelimitly.gateway.Completion
function Completion.new(self)
    self.usage = self.state and self.conf.cost_from and Usage.new()
    return setmetatable(self, Completion)
end

---@param header string
---@return string key in `ngx.ctx`
local function hidden(header)
    return "ratelimitly " .. header:lower()
end

---Keeps a response header from the client, and remembers it in case no upstream sent it.
---@param name string
function Completion.hide_header(name)
    local key = hidden(name)
    ngx.ctx[key], ngx.header[name] = ngx.ctx[key] or ngx.header[name], nil
end

---@private
---@param problem string must hold no unescaped bytes of a request
function Completion:note_unusable(problem)
    log.problem("invalid", ('%s (route "%s")'):format(problem, self.scope))
    native.count_unusable_final_cost(self.limits[1].name)
end

---@private
---@param field string
---@param value any
---@return number?
function Completion:whole_number(field, value)
    local text = type(value) == "table" and table.concat(value, ", ") or tostring(value or "")
    if text:find("^%d+$") then
        return tonumber(text)
    elseif text ~= "" then
        self:note_unusable(('the %s is "%s", not a whole number'):format(field, ngx.escape_uri(text:sub(1, 80))))
    end
end

---@private
---@param gateway ratelimitly.gateway.Gateway
---@param ctx table
---@return integer?
function Completion:ai_tokens(gateway, ctx)
    local usage, status = assert(self.usage), ngx.status
    local seen, is_broken_off = gateway.ai_call(ctx)
    local is_whole = ngx.var.request_completion == "OK" and not is_broken_off
    local stated = usage:total(is_whole)
    if stated or (seen and is_whole) then
        return math.max(stated or 0, seen or 0)
    elseif status >= 400 and status ~= CLIENT_CLOSED_REQUEST and status ~= ngx.HTTP_GATEWAY_TIMEOUT then
        -- The model has refused it, or never had it.
        return 0
    elseif (ngx.var.sent_http_content_type or ""):find("event%-?stream") then
        self:note_unusable("a stream stated no usage, or ended early, so its tokens are estimated")
        -- The model may have gone on, unseen.
        local least = is_whole and 1 or self.conf.cost or 1
        return math.max(usage:estimate(gateway.ai_request(ctx)), seen or 0, least)
    end
    self:note_unusable("a response stated no usage, so it keeps its cost")
end

---@private
---@param gateway ratelimitly.gateway.Gateway
---@param ctx table
---@return number? tokens absent if the request keeps its cost
function Completion:final_cost(gateway, ctx)
    local header, variable = self.conf.cost_header, self.conf.cost_variable
    if header then
        -- The backend's counts even if another plugin has changed or removed it.
        local value = gateway.upstream_header(header) or ngx.header[header] or ngx.ctx[hidden(header)]
        return self:whole_number("cost_header", value)
    elseif variable then
        local value = gateway.variable(variable:match("[^$]+"), ctx)
        if value == nil and ngx.status < 400 then
            self:note_unusable(("the cost_variable %s is not set, so the request keeps its cost"):format(variable))
        end
        return self:whole_number("cost_variable", value)
    end
    return self:ai_tokens(gateway, ctx)
end

---Call it in the log phase.
---@param gateway ratelimitly.gateway.Gateway
---@param ctx table
function Completion:finish(gateway, ctx)
    if self.state then
        local tokens, costs = self:final_cost(gateway, ctx), {}
        for i = 1, #self.limits do
            costs[i] = tokens and math.min(tokens, MOST_TOKENS)
        end
        self.client:settle_prepared(self.state, costs)
    end
    if self.tracker then
        self.client:report_upstream(self.tracker, self.conf.guard, gateway.times(ctx))
    end
end

return Completion
