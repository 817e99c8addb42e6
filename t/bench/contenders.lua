-- What the benchmark compares. Every limit is too high to be reached, and a request that gets no
-- decision is refused, so any status but 200 counts as undecided.

local system = require("support.system")
local world = require("support.world")

local _M = {}

_M.list = {
    { name = "none", title = "no limiter", lua = 'key = "v1|ip=" .. ngx.var.remote_addr' },
    { name = "limit_req", title = "limit_req", conf = "limit_req zone=local burst=100000000 nodelay;" },
    { name = "redis", title = "Redis", lua = "redis.one_zone()" },
    { name = "ours", title = "ratelimitly", lua = 'rl.access("one")' },
    { name = "headers", title = "ratelimitly with headers", lua = 'rl.access("headers")' },
    { name = "redis3", title = "Redis, three zones", lua = "redis.three_zones()" },
    {
        name = "ours3",
        title = "ratelimitly, three zones, guard, label, report",
        lua = 'rl.access("full")',
        conf = "log_by_lua_block { rl.log() }",
    },
}

_M.ratios = {
    { "ours", "redis", "ratelimitly to Redis" },
    { "ours", "none", "ratelimitly to no limiter" },
    { "ours", "limit_req", "ratelimitly to limit_req" },
    { "headers", "ours", "with headers to without" },
    { "ours3", "redis3", "ratelimitly to Redis, three zones" },
}

local DIRECTIVES = [[
ratelimitly_fail close;
ratelimitly_zone    ip    "bucket=v1|ip=$remote_addr" rate=100000000r/s;
ratelimitly_zone    host  "bucket=v1|host=$host"      rate=100000000r/s;
ratelimitly_zone    all   "bucket=v1|all"             rate=100000000r/s;
ratelimitly_group   three zone=ip zone=host zone=all;
ratelimitly_tracker backend service=bench;
ratelimitly_guard   fast  tracker=backend threshold=10s;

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
worker_processes 1;
worker_rlimit_nofile 4096;
pid nginx.pid;
error_log error.log warn;
events { worker_connections 2048; }
http {
    access_log off;
    keepalive_requests 1000000000;
    {{temp_paths}}
    limit_req_zone $binary_remote_addr zone=local:1m rate=100000000r/s;
    include ratelimitly-http.conf;
    init_by_lua_block {
        rl = require("resty.ratelimitly")
        rl.configure("ratelimitly.conf")
        redis = dofile("{{dir}}/redis.lua")({{redis_port}})
    }
    init_worker_by_lua_block { rl.init_worker() }
    server {
        listen 127.0.0.1:{{port}} backlog=4096;
        {{locations}}
    }
}
]]

local function location(contender)
    local access = contender.lua and ("access_by_lua_block { local key; %s }"):format(contender.lua) or ""
    local text = 'location = /%s { %s %s content_by_lua_block { ngx.header.content_length = 2 ngx.print("ok") } }\n'
    return text:format(contender.name, contender.conf or "", access)
end

-- Starts Redis, the local server and nginx. Returns nginx.
function _M.start()
    local redis_port, locations = system.free_port(), ""
    local redis = world.spawn(("redis-server --bind 127.0.0.1 --port %d --save '' --appendonly no"):format(redis_port))
    system.await("Redis to start", function()
        return redis:output():find("Ready to accept")
    end)
    for _, contender in ipairs(_M.list) do
        locations = locations .. location(contender)
    end
    local server = world.server({ key = world.keygen() })
    local nginx = world.nginx({
        conf = CONF,
        directives = world.reach(server, "standard") .. DIRECTIVES,
        files = { ["redis.lua"] = system.read("t/bench/redis.lua") },
        values = { redis_port = redis_port, locations = locations },
    })
    -- Undecided requests are counted, and so need not fail the benchmark.
    return nginx:allow_log("ratelimitly: timeout")
end

return _M
