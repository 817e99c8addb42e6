-- An nginx to inflict faults on.

local inspect = require("support.inspect")
local socket = require("socket")
local system = require("support.system")
local world = require("support.world")

local SCOPES = [[
    ratelimitly_zone many bucket=many rate=4000000000r/s;
    ratelimitly_zone one bucket=one rate=1r/h;
    ratelimitly_zone user "bucket=user=$arg_user" rate=${arg_rate}r/h;
    scope many { ratelimitly zone=many; }
    scope one { ratelimitly zone=one; }
    scope user { ratelimitly zone=user; }
]]

local SERVER = [[
    location ~ ^/run/(\d+)$ {
        content_by_lua_block { ngx.print(assert(loadfile("{{dir}}/" .. ngx.var[1] .. ".lua"))()) }
    }
]] .. require("support.nginx").BY_NAME

local _M = {}

-- Three scopes: /many never runs out, /one allows one request, and /user?user=U&rate=N allows N to
-- each U. Without a decision they answer 503, unless `fail` names another policy.
function _M.directives(reach, fail)
    return ("%s ratelimitly_fail %s; ratelimitly_status unavailable=503; %s"):format(reach, fail or "close", SCOPES)
end

-- Takes the options of `world.nginx`, and `fail`. Denials may be logged.
function _M.nginx(reach, options)
    options = options or {}
    options.directives, options.server = _M.directives(reach, options.fail), SERVER .. (options.server or "")
    return world.nginx(options):allow_log("ratelimitly: limited")
end

-- Sends `count` datagrams to a loopback port, going round the list.
function _M.flood(port, datagrams, count)
    local udp = assert(socket.udp4())
    for i = 1, count do
        assert(udp:sendto(datagrams[i % #datagrams + 1], "127.0.0.1", port))
    end
    udp:close()
end

-- A command that sends `count` requests, `streams` at a time, over HTTP/2.
function _M.h2load(nginx, path, count, streams)
    local url = system.quote("http://127.0.0.1:" .. nginx.h2_port .. path)
    return ("h2load -n %d -c %d -m %d %s"):format(count, math.ceil(streams / 100), math.min(streams, 100), url)
end

-- Reloads 20 times under load. Returns the distinct results, and the longest that old
-- workers stayed after their last request.
function _M.reload_under_load(reach, fail)
    local nginx = _M.nginx(reach, {
        workers = 2,
        fail = fail,
        http = "lua_shared_dict results 1m; lua_shared_dict latest 1m;",
        server = [[
            log_by_lua_block {
                ngx.shared.latest:set(ngx.worker.pid(), ngx.now())
                if ngx.var.uri == "/many" then
                    ngx.shared.results:incr(ngx.status .. " " .. ngx.var.ratelimitly_outcome, 1, 0)
                end
            }
        ]],
    })
    nginx:allow_log("ratelimitly: timeout")
    local load = world.spawn("wrk -t1 -c8 -d600s " .. nginx:url("/many"))
    local longest = 0
    for _ = 1, 20 do
        local old = system.await("two workers under load", function()
            local pids = nginx:workers()
            local source = "return ngx.shared.latest:get(%d) or ngx.shared.latest:get(%d) or 'null'"
            return #pids == 2 and inspect.run(nginx, source:format(unpack(pids))) and pids
        end)
        nginx:reload()
        local gone = system.now()
        local source = "return math.max(ngx.shared.latest:get(%d) or 0, ngx.shared.latest:get(%d) or 0)"
        longest = math.max(longest, gone - inspect.run(nginx, source:format(unpack(old))))
    end
    assert(load:alive(), load:output())
    load:stop()
    local results = [[
        local quoted = {}
        for i, result in ipairs(ngx.shared.results:get_keys()) do quoted[i] = '"' .. result .. '"' end
        return "[" .. table.concat(quoted, ",") .. "]"
    ]]
    return inspect.run(nginx, results), longest
end

return _M
