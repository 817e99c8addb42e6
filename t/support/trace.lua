-- An nginx with a cast of zones, guards and trackers, which tells in a line what each HTTP request
-- put on the wire:
--   "200 allowed: a b g; c; report t"
-- is a request for the zones a and b and the guard g, another for c, and a report to the tracker t.

local world = require("support.world")

-- The responder knows each by its numbers. It denies `full`, fails `slow`, and spoils any reply
-- about `lost`, which is the quickest way to no decision. `bad` has an unusable rate.
local CAST = [[
    ratelimitly_zone a    bucket=a    rate=1r/s;
    ratelimitly_zone b    bucket=b    rate=2r/s;
    ratelimitly_zone c    bucket=c    rate=3r/s;
    ratelimitly_zone full bucket=full rate=4r/s;
    ratelimitly_zone lost bucket=lost rate=5r/s;
    ratelimitly_zone mark bucket=mark rate=6r/s;
    ratelimitly_zone bad  bucket=bad  rate=$request_method;
    ratelimitly_tracker t service=t max_samples=1;
    ratelimitly_tracker u service=u max_samples=2;
    ratelimitly_guard g    tracker=t threshold=1ms shed=all;
    ratelimitly_guard h    tracker=u threshold=2ms shed=all;
    ratelimitly_guard slow tracker=t threshold=3ms shed=all;
    scope mark { ratelimitly zone=mark; }
]]
local ZONES, GUARDS, TRACKERS = { "a", "b", "c", "full", "lost", "mark" }, { "g", "h", "slow" }, { "t", "u" }

local SCRIPT = [[
    local options = { deficits = {}, latencies = {} }
    for i, resource in ipairs(request.resources) do
        options.deficits[i] = resource.rate == 4 and 1 or 0
        options.resources = resource.rate == 5 and {} or options.resources
    end
    for i, guard in ipairs(request.guards) do
        options.latencies[i] = guard.threshold_ms == 3 and 3 or 0
    end
    reply(options)
]]

local MARK = [[
    location = /mark { access_by_lua_block { rl.access("mark") } content_by_lua_block { ngx.print("ok") } }
]]

local function describe(request)
    local names = {}
    for _, resource in ipairs(request.resources) do
        table.insert(names, ZONES[resource.rate] or "?")
    end
    for _, guard in ipairs(request.guards) do
        table.insert(names, GUARDS[guard.threshold_ms] or "?")
    end
    table.insert(names, request.label and "[" .. request.label .. "]")
    return table.concat(names, " ")
end

local Trace = {}
Trace.__index = Trace

local _M = {}

-- A location that serves /NAME under the scope NAME.
_M.BY_NAME = [[
    location ~ ^/(?<scope>\w+)$ {
        access_by_lua_block { rl.access(ngx.var.scope) }
        content_by_lua_block { ngx.print("ok") }
    }
]]

-- Takes the options of `world.nginx`, whose `directives` may use the cast, and `protocol` and `key`.
function _M.start(options)
    local responder = world.responder({ script = SCRIPT, protocol = options.protocol, key = options.key })
    options.directives = world.reach(responder) .. CAST .. options.directives
    options.server = MARK .. (options.server or _M.BY_NAME)
    local nginx = world.nginx(options):allow_log("ratelimitly: limited", "ratelimitly: shed")
    return setmetatable({ nginx = nginx, responder = responder, seen = {} }, Trace)
end

-- What has gone on the wire since the last call.
function Trace:wire()
    -- The worker sends in order, so once this is answered everything before it has arrived.
    assert(self.nginx:result("/mark") == "200 allowed", "the marker was not granted")
    local lines = {}
    for _, kind in ipairs({ "request", "report" }) do
        for _, message in ipairs(self.responder:received(kind)) do
            local line = message.samples and "report " .. (TRACKERS[message.samples[1].max_samples] or "?")
                or describe(message)
            lines[#lines + 1] = not self.seen[message.id] and line ~= "mark" and line or nil
            self.seen[message.id] = true
        end
    end
    return table.concat(lines, "; ")
end

-- One request: its status, its outcome and what it put on the wire; then the whole response.
function Trace:get(path, headers)
    local response = self.nginx:get(path, headers)
    return ("%d %s: %s"):format(response.status, response.outcome, self:wire()), response
end

return _M
