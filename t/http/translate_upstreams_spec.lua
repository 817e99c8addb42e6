-- A request that the limit lets through fares as it does under nginx alone, whatever its client does.
-- For rl-nginx, which is not at hand, the oracle is the same configuration without the limit.
local backends = require("support.backend")
local http2 = require("support.http2")
local system = require("support.system")
local translation = require("support.translation")
local world = require("support.world")

-- LIMIT stands in the server, so every location inherits it.
local CONF = [[
pid nginx.pid;
error_log error.log warn;
events {}
http {
    log_format statuses '$request_uri $status';
    access_log access.log statuses;
    root {{old}};
    {{temp_paths}}
    proxy_cache_path cache keys_zone=cache:1m;
    ZONE
    SETTINGS
    server {
        listen 127.0.0.1:{{port}};
        listen 127.0.0.1:{{h2_port}} http2;
        LIMIT
        location = /ping { return 204; }
        location /plain { proxy_pass http://BACKEND; }
        location /proxy { proxy_ignore_client_abort on; proxy_pass http://BACKEND; }
        location /fastcgi { fastcgi_ignore_client_abort on; fastcgi_param U $uri; fastcgi_pass BACKEND; }
        location /uwsgi { uwsgi_ignore_client_abort on; uwsgi_param U $uri; uwsgi_pass BACKEND; }
        location /scgi { scgi_ignore_client_abort on; scgi_param U $uri; scgi_pass BACKEND; }
        location /cache { proxy_cache cache; proxy_pass http://BACKEND; }
        location /store { proxy_store STORE/$server_port; proxy_pass http://BACKEND; }
        location /tried { try_files /.none /proxy; }
        location /mirror { mirror /plain/copy; empty_gif; }
        location /auth { auth_request /proxy/auth; proxy_ignore_client_abort on; proxy_pass http://BACKEND; }
        location /stream { proxy_request_buffering off; proxy_pass http://BACKEND; }
        location /denied { deny all; proxy_pass http://BACKEND; }
        location /socket {
            proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection upgrade;
            proxy_pass http://BACKEND;
        }
        location /lua {
            content_by_lua_block { ngx.print(ngx.req.get_body_data(), " ", (ngx.on_abort(function() end))) }
        }
    }
}
]]

local function send(nginx, head, body)
    local client = nginx:connect().tcp
    client:settimeout(5)
    assert(client:send(head:gsub("^%S+ %S+", "%0 HTTP/1.1\r\nHost: x") .. "\r\n\r\n" .. (body or "")))
    return client
end

local function status_line(client)
    return (client:receive() or "nothing"):match("^HTTP/1.1 (%d+)") or "no response"
end

-- Once two more requests are answered, nginx has seen all that came before them.
local function settle(nginx)
    nginx:get("/ping")
    nginx:get("/ping")
end

local function logged(nginx, uri)
    return system.await(uri .. " in the access log", function()
        return ("\n" .. system.read(nginx.dir .. "/access.log")):match("\n" .. uri:gsub("%p", "%%%0") .. " (%d+)")
    end, 5)
end

-- The client goes while the backend is at work.
local function leaves(path, protocol)
    return function(nginx, backend)
        local client = send(nginx, "GET " .. path)
        local call = assert(backend:accept()):await(path == "/tried" and "/proxy" or path)
        client:close()
        settle(nginx)
        local is_open = call:is_open()
        call:respond(protocol)
        return (is_open and "finished " or "dropped ") .. logged(nginx, path)
    end
end

local function half_closes(path, protocol)
    return function(nginx, backend)
        local client = send(nginx, "GET " .. path .. "?half")
        local call = assert(backend:accept()):await(path)
        client:shutdown("send")
        settle(nginx)
        call:respond(protocol)
        return status_line(client)
    end
end

-- Each has what nginx alone does, and then the steps.
local CASES = {
    ["a client that leaves a plain proxy"] = { "dropped 499", leaves("/plain") },
    ["a client that leaves after try_files"] = { "finished 200", leaves("/tried") },
    ["a client that leaves proxy_cache"] = { "finished 200", leaves("/cache") },
    ["a client that leaves proxy_store"] = { "finished 200", leaves("/store") },
    ["20 clients that send a body and close"] = {
        20,
        function(nginx, backend)
            for _ = 1, 20 do
                send(nginx, "POST /proxy/many\r\nContent-Length: 4", "sent"):close()
            end
            for n = 1, 20 do
                local call = backend:accept()
                if not call then
                    return n - 1
                end
                call:await("sent"):respond()
            end
            return 20
        end,
    },
    ["an HTTP/2 client that leaves"] = {
        "delivered",
        function(nginx, backend)
            http2.connect(nginx.h2_port):send({ "/proxy/h2" }).tcp:close()
            local call = backend:accept()
            return call and (call:await("/proxy/h2"):respond() or "delivered")
        end,
    },
    ["a client that leaves during auth_request"] = {
        "delivered",
        function(nginx, backend)
            local client = send(nginx, "GET /auth")
            local check = assert(backend:accept()):await("/proxy/auth")
            client:close()
            settle(nginx)
            check:respond()
            local call = backend:accept()
            return call and (call:await("GET /auth"):respond() or "delivered")
        end,
    },
    ["a mirrored request"] = {
        "200",
        function(nginx, backend)
            local client = send(nginx, "GET /mirror\r\nContent-Length: 4", "copy")
            assert(backend:accept()):await("\r\n\r\ncopy"):respond()
            return status_line(client)
        end,
    },
    ["a body that is streamed"] = {
        "200",
        function(nginx, backend)
            local client = send(nginx, "POST /stream\r\nContent-Length: 10", "first")
            local call = assert(backend:accept(), "the body was buffered"):await("first")
            client:send("-last")
            call:await("first-last"):respond()
            return status_line(client)
        end,
    },
    ["Expect: 100-continue"] = {
        "403 100 200",
        function(nginx, backend)
            local expect = "\r\nContent-Length: 4\r\nExpect: 100-continue"
            local refused, client = send(nginx, "POST /denied" .. expect), send(nginx, "POST /plain/expect" .. expect)
            local statuses = { status_line(refused), status_line(client) }
            client:receive()
            client:send("late")
            assert(backend:accept()):await("late"):respond()
            return table.concat(statuses, " ") .. " " .. status_line(client)
        end,
    },
    ["an upgraded connection"] = {
        "101 pong",
        function(nginx, backend)
            local client = send(nginx, "GET /socket\r\nUpgrade: websocket\r\nConnection: upgrade", "early")
            local call = assert(backend:accept()):await("Upgrade: websocket")
            call.tcp:send("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n")
            local status = status_line(client)
            repeat
            until assert(client:receive()) == ""
            client:send("ping")
            call:await("earlyping").tcp:send("pong\n")
            return status .. " " .. client:receive()
        end,
    },
}
for _, protocol in ipairs({ "proxy", "fastcgi", "uwsgi", "scgi" }) do
    local directive = protocol .. "_ignore_client_abort"
    CASES["a client that leaves under " .. directive] = { "finished 200", leaves("/" .. protocol, protocol) }
    CASES["a client that half-closes under " .. directive] = { "200", half_closes("/" .. protocol, protocol) }
end

local KINDS = {
    -- No request is delayed at this rate, but one could be.
    limit_req = function(conf, server)
        conf = conf:gsub("ZONE", "limit_req_zone all zone=a:1m rate=100000r/s;")
        local run = translation.run_stock({ conf = conf:gsub("LIMIT", "limit_req zone=a burst=20;") }, server)
        return run, run:start_input()
    end,
    ["rl-nginx"] = function(conf, server)
        local zone = world.reach(server) .. "ratelimitly_zone a bucket=a rate=100000r/s;"
        local run =
            translation.run({ conf = conf:gsub("ZONE", zone):gsub("LIMIT", "ratelimitly zone=a;"), key = server.key })
        return run, world.nginx({ conf = conf:gsub("ZONE", ""):gsub("LIMIT", ""), values = { old = run.old } })
    end,
}

-- The second is for the site's own Lua, and would apply to any handler that a translation adds.
local SETTINGS = { [""] = "nil nil", ["lua_check_client_abort on; lua_need_request_body on;"] = "body 1" }

for kind, translate in pairs(KINDS) do
    for settings, seen_by_lua in pairs(SETTINGS) do
        describe(("a translation from %s with %q is like nginx for"):format(kind, settings), function()
            local backend, stock, ours

            setup(function()
                local store = world.dir()
                system.run("chmod 777 " .. store)
                backend = backends.listen()
                local conf = CONF:gsub("%u%u%u+", { BACKEND = backend.address, STORE = store, SETTINGS = settings })
                local run
                run, stock = translate(conf, world.server())
                assert.equal(0, run.code, run.output)
                ours = run:start_nginx().nginx
                stock:allow_log("access forbidden")
                ours:allow_log("access forbidden")
            end)

            teardown(world.clean_up)

            for name, case in pairs(CASES) do
                it(name, function()
                    assert.equal(case[1], case[2](stock, backend), "nginx alone")
                    assert.equal(case[1], case[2](ours, backend))
                end)
            end

            it("the site's own Lua", function()
                for _, nginx in ipairs({ stock, ours }) do
                    local client = send(nginx, "POST /lua\r\nContent-Length: 4\r\nConnection: close", "body")
                    translation.assert_has(client:receive("*a"), seen_by_lua)
                end
            end)
        end)
    end
end
