-- What the benchmark compares. Unless a contender `refuses`, its limit is too high to be reached.
-- A request that gets no decision is refused.

local system = require("support.system")
local world = require("support.world")

local _M = { ROUND_TRIP_MS = 10 }

local ALLOW_ALL = "limit_req zone=roomy burst=100000000 nodelay;"
local BY_ADDRESS = "set_real_ip_from 127.0.0.1; real_ip_header X-Real-IP;"

-- `far` ones are behind the relay, and the server of those `on_redis` has that as its store.
-- `local_peer` and `redis_peer` name those to compare with, and
-- `paced` ones get a steady load instead of all that they can take. Those and `spread` ones get it from
-- 100,000 addresses.
_M.list = {
    { name = "limit_req", title = "limit_req", conf = ALLOW_ALL, charted = true },
    { name = "none", title = "Lua that only builds a key", lua = 'key = "v1|ip=" .. ngx.var.remote_addr' },
    { name = "embedded", title = "ratelimitly, embedded", lua = 'rl.access("one")', embedded = true, charted = true },
    { name = "redis", title = "Redis", lua = "redis.one_zone()", charted = true },
    { name = "ours", title = "ratelimitly", lua = 'rl.access("one")', redis_peer = "redis", charted = true },
    { name = "headers", title = "ratelimitly, quota headers", lua = 'rl.access("headers")', redis_peer = "redis" },
    { name = "redis3", title = "Redis, three zones", lua = "redis.three_zones()" },
    {
        name = "ours3",
        title = "ratelimitly, three zones, guard, label, report",
        lua = 'rl.access("full")',
        conf = "log_by_lua_block { rl.log() }",
        redis_peer = "redis3",
    },
    { name = "three", title = "ratelimitly, three zones", lua = 'rl.access("three")', redis_peer = "redis3" },
    { name = "store", title = "ratelimitly on Redis", lua = 'rl.access("one")', on_redis = true, redis_peer = "redis" },
    {
        name = "store3",
        title = "ratelimitly on Redis, three zones",
        lua = 'rl.access("three")',
        on_redis = true,
        redis_peer = "redis3",
    },
    { name = "far_redis", title = "Redis", lua = "redis.one_zone()", far = true, charted = true },
    {
        name = "far",
        title = "ratelimitly",
        lua = 'rl.access("one")',
        far = true,
        redis_peer = "far_redis",
        charted = true,
    },
    {
        name = "lease",
        title = "ratelimitly, lease",
        lua = 'rl.access("leased")',
        far = true,
        redis_peer = "far_redis",
        charted = true,
    },
    {
        name = "store_lease",
        title = "ratelimitly on Redis, lease",
        lua = 'rl.access("leased")',
        far = true,
        on_redis = true,
        redis_peer = "far_redis",
    },
    { name = "limit_req_flood", title = "limit_req, refused flood", conf = "limit_req zone=tight;", refuses = true },
    {
        name = "cache",
        title = "ratelimitly, cache, refused flood",
        lua = 'rl.access("cached")',
        far = true,
        refuses = true,
        local_peer = "limit_req_flood",
        charted = true,
    },
    { name = "limit_req_paced", title = "limit_req, many addresses", conf = BY_ADDRESS .. ALLOW_ALL, paced = true },
    {
        name = "credit",
        title = "ratelimitly, credit, many addresses",
        lua = 'rl.access("trusted")',
        conf = BY_ADDRESS,
        far = true,
        paced = true,
        local_peer = "limit_req_paced",
    },
}

for _, case in ipairs({
    { name = "_spread", title = ", 100,000 addresses", spread = true },
    { name = "_two", title = ", two workers", workers = 2 },
    { name = "_two_spread", title = ", two workers, 100,000 addresses", workers = 2, spread = true },
}) do
    local conf = case.spread and BY_ADDRESS or ""
    for _, contender in ipairs({
        { name = "limit_req", title = "limit_req", conf = conf .. ALLOW_ALL },
        { name = "embedded", title = "ratelimitly, embedded", conf = conf, lua = 'rl.access("kept")', embedded = true },
    }) do
        contender.name, contender.title = contender.name .. case.name, contender.title .. case.title
        contender.workers, contender.spread, contender.local_peer = case.workers, case.spread, "limit_req" .. case.name
        table.insert(_M.list, contender)
    end
end

local DIRECTIVES = [[
ratelimitly_fail    close;
ratelimitly_status  unavailable=503;
ratelimitly_zone    ip    "bucket=v1|ip=$remote_addr" rate=100000000r/s;
ratelimitly_zone    host  "bucket=v1|host=$host"      rate=100000000r/s;
ratelimitly_zone    all   "bucket=v1|all"             rate=100000000r/s;
ratelimitly_zone    kept  "bucket=v1|ip=$remote_addr" rate=100000000r/1000h;
ratelimitly_group   three zone=ip zone=host zone=all;
ratelimitly_tracker backend service=bench;
ratelimitly_guard   fast  tracker=backend threshold=10s;
ratelimitly_zone    leased  "bucket=v1|lease|ip=$remote_addr"  rate=100000000r/s lease=1s;
ratelimitly_zone    cached  "bucket=v1|cache|ip=$remote_addr"  rate=100r/s       cache=1s;
ratelimitly_zone    trusted "bucket=v1|credit|ip=$remote_addr" rate=100r/m       credit=5;

scope three   { ratelimitly group=three; }
scope kept    { ratelimitly zone=kept; }
scope leased  { ratelimitly zone=leased; }
scope cached  { ratelimitly zone=cached; }
scope trusted { ratelimitly zone=trusted; }
scope one {
    ratelimitly zone=ip;
    scope headers { ratelimitly_headers ietf; }
}
scope full {
    ratelimitly group=three guard=fast;
    ratelimitly_label bench;
    ratelimitly_report backend;
}
]]

local CONF = [[
worker_processes {{workers}};
worker_rlimit_nofile 4096;
pid nginx.pid;
error_log error.log warn;
events { worker_connections 2048; }
http {
    access_log off;
    keepalive_requests 1000000000;
    {{temp_paths}}
    limit_req_zone $binary_remote_addr zone=roomy:16m rate=100000000r/s;
    limit_req_zone $binary_remote_addr zone=tight:1m rate=100r/s;
    limit_req_status 429;
    limit_req_log_level info;
    include ratelimitly-http.conf;
    init_by_lua_block {
        rl = require("resty.ratelimitly")
        rl.configure("ratelimitly.conf")
        redis = dofile("{{dir}}/redis.lua")({{redis_port}})
    }
    init_worker_by_lua_block { rl.init_worker() }
    server {
        listen 127.0.0.1:{{port}} backlog=4096 reuseport;
        location = /metrics { content_by_lua_block { rl.metrics() } }
        {{location}}
    }
}
]]

local function location(contender)
    local access = contender.lua and ("access_by_lua_block { local key; %s }"):format(contender.lua) or ""
    local text = 'location = /%s { %s %s content_by_lua_block { ngx.header.content_length = 2 ngx.print("ok") } }\n'
    return text:format(contender.name, contender.conf or "", access)
end

local function start_nginx(contender, server, redis)
    local nginx = world.nginx({
        conf = CONF,
        directives = world.reach(contender.embedded and world.embedded or server, "standard") .. DIRECTIVES,
        files = { ["redis.lua"] = system.read("t/bench/redis.lua") },
        values = { redis_port = redis.port, location = location(contender), workers = contender.workers or 1 },
    })
    -- Undecided requests are counted, and so need not fail the benchmark.
    return nginx:allow_log("ratelimitly: timeout", "ratelimitly: limited")
end

-- Starts Redis, two local servers and a relay for each. Each contender gets an `nginx` of its own, so
-- that none runs in a LuaJIT that another has warmed.
function _M.start(chosen)
    local redis, key = world.redis(), world.keygen()
    local servers = { file = world.server({ key = key }), store = world.server({ key = key, store = redis.flag }) }
    local far = { [redis] = world.relay(redis, _M.ROUND_TRIP_MS, "tcp") }
    for _, server in pairs(servers) do
        far[server] = world.relay(server, _M.ROUND_TRIP_MS)
    end
    for _, contender in ipairs(chosen) do
        local server = contender.on_redis and servers.store or servers.file
        contender.nginx = contender.far and start_nginx(contender, far[server], far[redis])
            or start_nginx(contender, server, redis)
    end
end

return _M
