-- Kong and APISIX for the plugins' specs: the real ones under `make gateways`, and otherwise plain
-- nginx with a stand-in for the little that each plugin asks of its gateway.
--
-- `start(routes, options)` returns a node, which has the methods of support/nginx.lua. `routes` maps
-- a name, which is also the path, to `{ PLUGIN = config }`. A route may also have `service`, a name
-- to share, and `auth`, which admits the `apikey` of a consumer. Options:
--   snippet    include ratelimitly-http.conf
--   env        is put before the command
--   workers    1 unless told
--   global     plugins for every route
--   metadata   the APISIX plugin's
--   stream     text for the stream block

local tablex = require("pl.tablex")
local world = require("support.world")

local _M = {
    -- The gateway's own limiter, its refusal, and the field that lets requests pass in an outage.
    kong = { name = "Kong", own = "rate-limiting", refusal = 429, tolerance = "fault_tolerant" },
    apisix = { name = "APISIX", own = "limit-count", refusal = 503, tolerance = "allow_degradation" },
}
_M.both = { _M.kong, _M.apisix }

_M.kong.remaining, _M.apisix.remaining = "ratelimit-remaining", "x-ratelimit-remaining"
_M.kong.reference, _M.apisix.reference = "{vault://env/ratelimitly-key}", "$env://RATELIMITLY_KEY"

-- The fields for so many requests a day.
function _M.kong.daily(count)
    return { day = count }
end

function _M.apisix.daily(count)
    return { count = count, time_window = 86400 }
end

-- The fields that put the gateway's own limiter on Redis. With `seconds`, it syncs only that often.
function _M.kong.on_redis(port, seconds)
    return { policy = "redis", redis = { host = "127.0.0.1", port = port }, sync_rate = seconds }
end

function _M.apisix.on_redis(port, seconds)
    return { policy = "redis", redis_host = "127.0.0.1", redis_port = port, sync_interval = seconds }
end

-- Joins tables of fields; a later one wins.
function _M.join(...)
    local joined = {}
    for _, fields in ipairs({ ... }) do
        tablex.update(joined, fields)
    end
    return joined
end

-- The fields that reach a peer, patiently unless told.
function _M.reach(peer, unit)
    return {
        auth_key = peer.key,
        protocol = peer.protocol,
        server = peer.address,
        delivery = { unit = unit or "600ms" },
    }
end

-- The statuses of some requests in a row, as "200 200 429".
function _M.statuses(node, count, path, headers, from)
    local list = {}
    for i = 1, count do
        list[i] = node:get(path, headers, from).status
    end
    return table.concat(list, " ")
end

local BACKEND = [[
    location / {
        content_by_lua_block {
            if ngx.var.arg_sleep then ngx.sleep(tonumber(ngx.var.arg_sleep)) end
            ngx.header["X-Cost"] = ngx.var.arg_cost
            ngx.print("ok")
        }
    }
    location ~ /quick$ { return 200 "ok"; }
]]

-- `?sleep=` makes it slow, and `?cost=` sets X-Cost.
function _M.backend()
    return world.nginx({ directives = "", headers = "", server = BACKEND })
end

local function starter(kind)
    local driver = require("support.gateways." .. (os.getenv("REAL_GATEWAYS") and kind or "stand_in"))
    return function(routes, options)
        options = tablex.copy(options or {})
        options.kind = kind
        options.backend = options.backend or _M.backend()
        return driver(routes, options):allow_log("ratelimitly: limited", "exits with http status code")
    end
end

_M.kong.start, _M.apisix.start = starter("kong"), starter("apisix")

return _M
