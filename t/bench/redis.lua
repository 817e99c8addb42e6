-- The peer: a limiter on Redis, as cheap as one can be. It runs inside nginx.
-- One EVALSHA per request over pooled connections, and fixed windows, which ask less of Redis than
-- a token bucket would.

local found, redis = pcall(require, "resty.redis")
if not found then
    -- Debian's name for it.
    redis = require("nginx.redis")
end

local LIMIT, WINDOW_MS = "100000000", "1000"
local POOL = { pool = "redis", pool_size = 1024 }

local ONE = [[
local used = redis.call("INCR", KEYS[1])
if used == 1 then redis.call("PEXPIRE", KEYS[1], ARGV[2]) end
return used <= tonumber(ARGV[1]) and 1 or 0
]]

-- All or nothing.
local MANY = [[
local limit, granted = tonumber(ARGV[1]), 1
for _, key in ipairs(KEYS) do
    local used = redis.call("INCR", key)
    if used == 1 then redis.call("PEXPIRE", key, ARGV[2]) end
    if used > limit then granted = 0 end
end
if granted == 0 then
    for _, key in ipairs(KEYS) do redis.call("DECR", key) end
end
return granted
]]

return function(port)
    local digests = {}

    local function decide(script, ...)
        local client = redis:new()
        assert(client:connect("127.0.0.1", port, POOL))
        digests[script] = digests[script] or assert(client:script("LOAD", script))
        local granted = assert(client:evalsha(digests[script], ...))
        client:set_keepalive(0)
        if granted ~= 1 then
            ngx.exit(429)
        end
    end

    return {
        one_zone = function()
            decide(ONE, "1", "v1|ip=" .. ngx.var.remote_addr, LIMIT, WINDOW_MS)
        end,
        three_zones = function()
            decide(MANY, "3", "v1|ip=" .. ngx.var.remote_addr, "v1|host=" .. ngx.var.host, "v1|all", LIMIT, WINDOW_MS)
        end,
    }
end
