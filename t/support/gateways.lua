-- Kong and APISIX for the plugins' specs: the real ones under `make gateways`, and otherwise plain
-- nginx with a stand-in for the little that each plugin asks of its gateway.
--
-- `start(routes, options)` returns a node, which has the methods of support/nginx.lua. `routes` maps
-- a name, which is also the path, to `{ PLUGIN = config }`. A route may also have `service`, a name
-- to share; `auth`, which admits the `apikey` of a consumer; and `ai`, a provider for the gateway's own
-- `ai-proxy`, which a stand-in does without. Options:
--   snippet    include ratelimitly-http.conf
--   env        is put before the command
--   workers    1 unless told
--   global     plugins for every route
--   metadata   the APISIX plugin's
--   stream     text for the stream block
--   mode       of a real one's deployment; each driver lists its own
--   hook       the APISIX's lua_module_hook

local json = require("dkjson")
local system = require("support.system")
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

-- Runs a control, such as "reset --id HEX", on the counts of a node whose route `a` names their store.
function _M.control(node, command)
    local conf = node.routes.a.ratelimitly
    local peer = conf.server == "embedded" and world.embedded
        or { key = conf.auth_key, protocol = 2, address = conf.server }
    local file = system.write(node.dir .. "/gateway.conf", world.reach(peer))
    local place = peer == world.embedded and "--pid-file " .. node.pid_file or ""
    return system.run(("ratelimitly %s %s %s"):format(command, file, place))
end

-- Starts a call to the model behind a route. `orders` are for support/gateways/model.lua.
function _M.start_chat(node, path, orders, more)
    local request = _M.join({ messages = { { role = "user", content = ("word "):rep(8) } } }, more or {})
    local headers = { ["Content-Type"] = "application/json", ["X-Model"] = orders }
    return node:connect():send(path, headers, json.encode(request))
end

function _M.chat(...)
    local connection = _M.start_chat(...)
    local response = connection:receive()
    connection:close()
    return response
end

-- The `more` of a call whose response is a stream.
_M.STREAM = { stream = true, stream_options = { include_usage = true } }

local BACKEND = [[
    location ~ /(openai|anthropic)$ {
        gzip on; gzip_proxied any; gzip_min_length 1; gzip_types application/json;
        content_by_lua_block { dofile("{{model}}")() }
    }
    location / {
        content_by_lua_block {
            if ngx.var.arg_sleep then ngx.sleep(tonumber(ngx.var.arg_sleep)) end
            ngx.header["X-Cost"] = ngx.var.arg_cost
            ngx.print("ok")
        }
    }
    # It serves one request at a time, in 10 ms.
    location ~ /queue$ {
        content_by_lua_block {
            package.loaded.free_at = math.max(package.loaded.free_at or 0, ngx.now()) + 0.01
            ngx.sleep(package.loaded.free_at - ngx.now())
        }
    }
    location ~ /quick$ { return 200 "ok"; }
]]

-- `?sleep=` makes it slow, and `?cost=` sets X-Cost. A path that ends in a provider's name is a chat API.
function _M.backend()
    local model = system.write(world.dir() .. "/model.lua", system.read("t/support/gateways/model.lua"))
    return world.nginx({ directives = "", headers = "", server = system.fill(BACKEND, { model = model }) })
end

local function starter(kind)
    local driver = require("support.gateways." .. (os.getenv("REAL_GATEWAYS") and kind or "stand_in"))
    return function(routes, options)
        options = tablex.copy(options or {})
        options.kind = kind
        options.backend = options.backend or _M.backend()
        local node = driver(routes, options)
        node.routes = routes
        return node:allow_log("ratelimitly: limited", "exits with http status code")
    end
end

_M.kong.start, _M.apisix.start = starter("kong"), starter("apisix")

return _M
