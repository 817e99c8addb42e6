local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local BACKEND = [[
    location / { content_by_lua_block { ngx.sleep(tonumber(ngx.var.arg_delay) or 0.001) } }

    # Streams ?events= words, and after ?delay= seconds the usage, split in the middle of its number.
    location /v1/ {
        content_by_lua_block {
            ngx.shared.attempts:incr("all", 1, 0)
            ngx.sleep(tonumber(ngx.var.arg_think) or 0.001)
            ngx.print(('data: {"echo":{"total_tokens":1}}\n\n'):rep(tonumber(ngx.var.arg_events) or 1))
            ngx.flush(true)
            ngx.sleep(tonumber(ngx.var.arg_delay) or 0.001)
            ngx.print('data: {"usage":{"total_tokens":12')
            ngx.flush(true)
            ngx.sleep(0.01)
            ngx.print('0000}}\n\ndata: [DONE]\n\n')
        }
    }

    # Answers with the file that ?file= names, in pieces of 7 bytes.
    location = /v1/file {
        content_by_lua_block {
            ngx.sleep(tonumber(ngx.var.arg_think) or 0.001)
            for piece in io.open("{{dir}}/" .. ngx.var.arg_file):read("*a"):gmatch(".?.?.?.?.?.?.?") do
                ngx.print(piece)
                ngx.flush(true)
            end
        }
    }

    location = /verify {
        content_by_lua_block {
            ngx.shared.attempts:incr("all", 1, 0)
            ngx.sleep(0.005)
            ngx.exit(ngx.decode_base64(ngx.var.http_authorization:sub(7)):find(":right$") and 200 or 403)
        }
    }
    location = /attempts { content_by_lua_block { ngx.print(ngx.shared.attempts:get("all")) } }
]]

-- Starts an example as it is, but for its addresses and a patient policy. Returns nginx, the server and the backend.
local function start(name)
    local server = world.server()
    local dns = world.dns({ servers = { server } })
    local backend = world.nginx({
        directives = "",
        headers = "",
        http = "lua_shared_dict attempts 1m;",
        server = BACKEND,
    })
    local changes = {
        ["127.0.0.1:8080"] = "127.0.0.1:{{port}}",
        ["127.0.0.1:9145"] = "127.0.0.1:{{h2_port}}",
        ["127.0.0.1:8081"] = "127.0.0.1:" .. backend.port,
        ["127.0.0.1:7080"] = server.address,
        ["127.0.0.1:5353"] = dns.address,
        ["limits.example.com"] = dns.name,
    }
    local files = { ["api.key"] = server.key }
    for file in system.run("ls examples/" .. name):gmatch("%S+") do
        files[file] = system.read("examples/" .. name .. "/" .. file):gsub("[%w.:]+", changes)
    end
    if files["ratelimitly.conf"] then
        files["ratelimitly.conf"] = files["ratelimitly.conf"]:gsub("ratelimitly_policy.-;", "")
            .. "ratelimitly_policy standard unit=300ms;"
    end
    local conf = files["nginx.conf"]:gsub("protocol = 2", '%0, policy = { unit = "300ms" }')
    local logs = conf:find("access_log") and "" or "access_log off;"
    conf = "pid nginx.pid; error_log error.log warn;\n" .. conf:gsub("\nhttp {", "%0 {{temp_paths}}" .. logs)
    files["nginx.conf"] = nil

    local nginx = world.nginx({ conf = conf, files = files }):allow_log("ratelimitly: limited", "ratelimitly: shed")
    system.run("ratelimitly check --pedantic " .. nginx.dir .. "/nginx.conf")
    return nginx, server, backend
end

-- How many requests are served before the first 429.
local function served(nginx, headers, from)
    for count = 0, 100 do
        local status = nginx:get("/", headers, from).status
        if status ~= 200 then
            assert.equal(429, status)
            return count
        end
    end
end

local function await_month(nginx, headers, used)
    system.await(used .. " tokens to be charged", function()
        local limit, left = nginx:get("/quota", headers).body:match('"monthly":{"limit":(%d+),"remaining":(%d+)')
        return limit - left == used
    end, 5)
end

-- Sends a request with a body, and returns its connection.
local function post(nginx, path, headers, body)
    local connection = nginx:connect():send(path, tablex.union(headers, { ["Content-Length"] = #body }))
    assert(connection.tcp:send(body))
    return connection
end

-- Runs a command of a guide in the example's folder.
local function run_from(page, command, nginx)
    return system.run(
        ("cd %s && %s"):format(
            nginx.dir,
            system.read("docs/" .. page):match("\n(ratelimitly " .. command .. " [^\n]+)")
        )
    )
end

local function as(credentials)
    return { Authorization = "Basic " .. require("mime").b64(credentials) }
end

describe("the example", function()
    after_each(world.clean_up)

    it("demo grants, limits, sheds and recovers", function()
        local port = system.free_port()
        local output = system.run(("PORT=%d BACKEND_PORT=%d scripts/demo demo"):format(port, system.free_port()))
        assert.matches("200 +allowed.*429 +limited.*503 +shed.*200 +allowed", output)
        for _, by in ipairs({ "cache", "lease", "credit" }) do
            assert.matches(" [1-9]%d* decided by " .. by, output)
        end
    end)

    it("behind-proxy limits each forwarded address, and believes only the balancer", function()
        local nginx = start("behind-proxy")
        assert.equal(10, served(nginx, { ["X-Forwarded-For"] = "192.0.2.1" }))
        assert.equal(10, served(nginx, { ["X-Forwarded-For"] = "2001:db8::1" }))
        assert.equal(0, served(nginx, { ["X-Forwarded-For"] = "2001:db8::2" }))
        assert.equal(10, served(nginx, { ["X-Forwarded-For"] = "192.0.2.2" }, "127.0.0.2"))
        assert.equal(0, served(nginx, { ["X-Forwarded-For"] = "192.0.2.3" }, "127.0.0.2"))
    end)

    it("api-plans holds a key to its month through a top-up and an upgrade, and tells its usage", function()
        local nginx, free = start("api-plans"), { ["X-API-Key"] = "example-key-free" }
        assert.equal(401, nginx:get("/usage", { ["X-API-Key"] = "invented" }).status)
        assert.equal(20, served(nginx, free))
        local wait = nginx:get("/", free).headers["retry-after"]
        local usage = nginx:get("/usage", free).body
        assert.near(tonumber(wait), tonumber(usage:match('^{"limit":20,"used":20,"remaining":0,"resets_in":(%d+)}')), 2)
        assert.matches("^%d+%-%d+%-[23]%d 00:00:0%d", os.date("!%F %T", os.time() + wait + 2))

        assert.matches("remaining 5\n", run_from("quotas.md", "grant", nginx))
        assert.equal(5, served(nginx, free))
        system.run(("sed -i 's/globex pro;/& acme pro;/' %s/nginx.conf"):format(nginx.dir))
        local old = nginx:workers()
        nginx.process:signal("HUP")
        system.await_exit(old)
        assert.matches('^{"limit":10005,"used":25,"remaining":9980,', nginx:get("/usage", free).body)
        assert.equal(200, nginx:get("/", { ["X-API-Key"] = "example-key-pro" }).status)
    end)

    it("load-shedding sheds searches for a backend that outlasts its clients, and recovers with it", function()
        local nginx = start("load-shedding")
        assert.equal(200, nginx:get("/search").status)
        local waiting = {}
        for i = 1, 20 do
            waiting[i] = nginx:connect():send("/search?delay=1.5")
        end
        system.sleep(1)
        for _, connection in ipairs(waiting) do
            connection:close()
        end
        system.await("searches to be shed", function()
            return nginx:tally("/search?delay=0.25", 8, 8)["503 nil"]
        end, 1)
        assert.same({ ["200 nil"] = 8 }, (nginx:tally("/checkout?delay=0.25", 8, 8)))
        system.await("searches to be served again", function()
            return nginx:tally("/search?delay=0.05", 8, 8)["200 nil"] == 8
        end)
    end)

    it("production tells quotas, falls back in an outage, and shows both", function()
        local nginx, server = start("production")
        assert.equal('"per_client";r=59;t=1, "everyone";r=8999;t=1', nginx:get("/").headers["ratelimit"])
        local function monitor(path)
            return system.run(("curl --noproxy '*' -sSf http://127.0.0.1:%d%s"):format(nginx.h2_port, path))
        end
        assert.matches('^{"ready":true', monitor("/status"))

        server:stop()
        -- The guard's cached answer ends, so that no request is admitted on credit.
        system.sleep(0.1)
        nginx:allow_log("ratelimitly: timeout", "ratelimitly: breaker")
        assert.same({ ["200 nil"] = 20, ["429 nil"] = 20 }, (nginx:tally("/", 40, 20)))
        assert.matches('{scope="site",outcome="local_limited"} 20\n', monitor("/metrics"), 1, true)
        assert.matches(
            "200 [%d.]+ outcome=allowed.*429 [%d.]+ outcome=local_limited zone=per_client",
            system.read(nginx.dir .. "/access.log")
        )
    end)

    it("llm-gateway charges the streamed usage, explains a refusal, and changes plans without a reload", function()
        local nginx, acme = start("llm-gateway"), { Authorization = "Bearer example-key-acme" }
        assert.equal(401, nginx:get("/v1/chat").status)
        local connection = nginx:connect()
        assert.matches("DONE", connection:get("/v1/chat", acme).body)
        local quota = connection:get("/quota", acme).body
        assert.matches('^{"requests":{"limit":10,"remaining":%d+,"window":60},"tokens":{"limit":200000,', quota)
        await_month(nginx, acme, 120000)

        assert.equal(200, connection:get("/v1/chat", acme).status)
        await_month(nginx, acme, 240000)
        local refusal = connection:get("/v1/chat", acme)
        assert.same({ 429, "application/json" }, { refusal.status, refusal.headers["content-type"] })
        local wait = refusal.body:match('^{"error":{"type":"rate_limited","limit":"tokens","retry_after":(%d+)}}')
        assert.equal(refusal.headers["retry-after"], wait)
        assert.is_true(tonumber(wait) <= 17)

        local change = "curl --noproxy '*' -sSf -X POST 'http://127.0.0.1:%d/plans?account=acme&plan=pro'"
        system.run(change:format(nginx.h2_port))
        assert.equal(200, connection:get("/v1/chat", acme).status)
        await_month(nginx, acme, 360000)
    end)

    it("llm-gateway admits only the parallel calls that it can reserve for, and refunds the rest", function()
        local nginx, _, backend = start("llm-gateway")
        local acme, calls, statuses = { Authorization = "Bearer example-key-acme" }, {}, {}
        system.write(backend.dir .. "/body", '{"usage":{"total_tokens":50}}')
        for i = 1, 8 do
            calls[i] = post(nginx, "/v1/file?file=body&think=0.5", acme, '{"max_tokens":15000,"n":4}')
        end
        for i, call in ipairs(calls) do
            statuses[i] = call:receive().status
        end
        assert.same({ [200] = 3, [429] = 5 }, tablex.count_map(statuses))
        await_month(nginx, acme, 150)
        assert.equal(200, post(nginx, "/v1/file?file=body", acme, '{"max_tokens":15000,"n":12}'):receive().status)
    end)

    local PADDING = ('"padding":"%s"'):format(("x"):rep(1200))
    for name, body in pairs({
        ["input and output"] = '{"usage":{"input_tokens":15000,"output_tokens":5000}}',
        ["far from the end"] = '{"usage":{"total_tokens":20000},' .. PADDING .. "}",
        ["beside half a character"] = '{"text":"\\ud83d","usage":{"total_tokens":20000}}',
        ["before an echo"] = '{"usage":{"total_tokens":20000},"metadata":{"usage":{"total_tokens":1}}}',
        ["in an event that is not the last"] = 'data: {"usage":{"prompt_tokens":1,"completion_tokens":19999}}\r\n\r\n'
            .. ('data: {"usage":null,%s}\r\n\r\n'):format(PADDING),
        ["in the first event and the last"] = 'event: message_start\ndata: {"message":{"usage":'
            .. '{"input_tokens":5000,"cache_read_input_tokens":10000,"output_tokens":1}}}\n\n'
            .. 'data: {"usage":{"output_tokens":5000}}',
    }) do
        it("llm-gateway charges a usage that is stated: " .. name, function()
            local nginx, _, backend = start("llm-gateway")
            local connection, acme = nginx:connect(), { Authorization = "Bearer example-key-acme" }
            system.write(backend.dir .. "/body", body)
            assert.equal(body, connection:get("/v1/file?file=body", acme).body)
            await_month(nginx, acme, 20000)
        end)
    end

    it("llm-gateway logs a response that states no usage, and refunds nothing", function()
        local nginx, _, backend = start("llm-gateway")
        local acme = { Authorization = "Bearer example-key-acme" }
        system.write(backend.dir .. "/body", '{"text":"hello"}')
        post(nginx, "/v1/file?file=body", acme, '{"max_tokens":980}'):receive()
        nginx:await_log("states no usage", 5)
        await_month(nginx, acme, 998)
    end)

    it("llm-gateway refunds nothing to a client that leaves before the usage, and all of a call that fails", function()
        local nginx, _, backend = start("llm-gateway")
        local globex = { Authorization = "Bearer example-key-globex" }
        for i, path in ipairs({ "/v1/chat?think=60", "/v1/chat?delay=60" }) do
            local connection = post(nginx, path, globex, '{"max_tokens":980}')
            system.await("the backend to get it", function()
                return backend:get("/attempts").body == tostring(i)
            end)
            connection:close()
        end
        backend:stop()
        assert.equal(502, nginx:allow_log("upstream"):get("/v1/chat", globex).status)
        await_month(nginx, globex, 2 * 998)
    end)

    it("login counts no failure while the backend is down", function()
        local nginx, _, backend = start("login")
        backend:stop()
        nginx:allow_log("connect%(%) failed")
        for _ = 1, 12 do
            assert.equal(503, nginx:get("/login", as("alice:right")).status)
        end
    end)

    it("login clears a user's failures when that logs in, but not its address's", function()
        local nginx = start("login")
        local connection, statuses = nginx:connect(), {}
        for i = 1, 26 do
            statuses[i] = connection:get("/login", as(i % 5 == 0 and "alice:right" or "alice:wrong")).status
        end
        assert.same({ [401] = 20, [200] = 4, [429] = 2 }, tablex.count_map(statuses))
    end)

    it("login lets five of 100 parallel guesses through, and any number of right ones", function()
        local nginx, _, backend = start("login")
        assert.equal(401, nginx:get("/login").status)
        for _ = 1, 50 do
            assert.equal(200, nginx:get("/login", as("alice:right")).status)
        end

        local connections, failed = {}, 0
        for i = 1, 100 do
            connections[i] = nginx:connect():send("/login", as(i % 2 == 0 and "alice:wrong" or "ALICE:wrong"))
        end
        for _, connection in ipairs(connections) do
            failed = failed + (connection:receive().status == 401 and 1 or 0)
        end
        assert.equal(50 + failed, tonumber(backend:get("/attempts").body))
        assert.equal(5, failed)
        system.await("the user to be banned", function()
            return tonumber(nginx:get("/login", as("alice:right"), "127.0.0.2").headers["retry-after"]) > 1700
        end)
        run_from("controls.md", "reset", nginx)
        system.await("the ban to be lifted", function()
            return nginx:get("/login", as("alice:right"), "127.0.0.2").status == 200
        end, 3)

        -- One address that tries many names is stopped too.
        assert.equal(200, nginx:get("/login", as("bob:right"), "127.0.0.3").status)
        local connection, guesses = nginx:connect("127.0.0.3"), 0
        while connection:get("/login", as(guesses .. ":wrong")).status == 401 do
            guesses = guesses + 1
            assert.is_true(guesses <= 20)
        end
        assert.equal(20, guesses)
    end)

    it("plugin limits each consumer at its own rate", function()
        local nginx = start("plugin")
        assert.equal(401, nginx:get("/").status)
        assert.equal(3, served(nginx, { ["X-API-Key"] = "example-key-free" }))
        assert.near(20, tonumber(nginx:get("/", { ["X-API-Key"] = "example-key-free" }).headers["retry-after"]), 5)
        assert.equal('"plan";r=599;t=1', nginx:get("/", { ["X-API-Key"] = "example-key-pro" }).headers["ratelimit"])
    end)
end)
