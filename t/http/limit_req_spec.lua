-- nginx's own limit_req is the oracle: each seeded configuration gets the same traffic as it is and translated.
local backends = require("support.backend")
local http2 = require("support.http2")
local system = require("support.system")
local tablex = require("pl.tablex")
local translation = require("support.translation")
local world = require("support.world")

-- `LIMIT_REQ_SEEDS=200 make specs SPECS=t/http/limit_req_spec.lua` tries more.
local SEEDS = tonumber(os.getenv("LIMIT_REQ_SEEDS")) or 12
local SLACK = 0.2

-- math.random also picks the harness's ports, which must not repeat.
local function dice(seed)
    local state = seed * 7919
    local function roll(count)
        state = (state * 48271 + 1) % 2147483647
        return state % count + 1
    end
    return roll, function(choices)
        return choices[roll(#choices)]
    end
end

local KEYS = {
    "$binary_remote_addr",
    "$arg_user",
    "$arg_user$arg_team",
    '"$arg_user ${arg_team}x"',
    "$http_x_long",
    "$unless_listed",
    "$server_name",
    "$uri",
    "all",
}

local HTTP = [[
    geo $listed { default 0; 127.0.0.3 1; }
    map $listed $unless_listed { 0 $binary_remote_addr; 1 ""; }
    limit_conn_zone $binary_remote_addr zone=connections:1m;
    limit_conn connections 400;
]]

-- Each LIMITS becomes some of the three directives, or none.
local SERVER = [[
    server_name example;
    LIMITS
    location /plain { LIMITS {{ok}} location /plain/inner { LIMITS {{ok}} } }
    location /auth { LIMITS auth_basic x; auth_basic_user_file {{old}}/users; {{ok}} }
    location /any { LIMITS satisfy any; allow 127.0.0.2; deny all; {{ok}} }
    location /denied { LIMITS deny all; error_page 403 /page; }
    location /paged { LIMITS error_page 429 503 /page; {{ok}} }
    location /page { LIMITS {{ok}} }
    location /try { LIMITS try_files /.none @fallback; }
    location @fallback { LIMITS {{ok}} }
    location /jump { LIMITS rewrite ^ /plain last; }
    location /return { LIMITS return 204; }
    location /if { LIMITS if ($arg_team) { set $unused 1; } limit_except POST { allow all; } }
    location /lua { LIMITS rewrite_by_lua_block { if ngx.var.arg_team == "b" then return ngx.exit(410) end } {{ok}} }
]]
local PATHS =
    { "plain", "plain/inner", "auth", "any", "denied", "paged", "try", "jump", "return", "if", "lua", "dry", "none" }

-- Rates are so low that no token refills during a spec. So only a dry run may delay, and a zone has
-- one burst throughout, because a translation counts different ones apart.
local function slow_configuration(roll, pick)
    local bursts, http = {}, { HTTP }
    for zone = 1, 4 do
        bursts[zone] = pick({ 0, 1, 3, 8, 20 })
        table.insert(http, ("limit_req_zone %s zone=z%d:1m rate=%dr/m;"):format(pick(KEYS), zone, roll(2)))
    end
    local function limits(most)
        local lines, dry_run = {}, roll(5) == 1
        local first = roll(#bursts)
        for zone = first, math.min(#bursts, first + most - 1) do
            local delay = pick({ "nodelay", "delay=20" })
            local burst = bursts[zone] > 0 and ("burst=%d %s"):format(bursts[zone], delay) or ""
            table.insert(lines, ("limit_req zone=z%d %s;"):format(zone, burst))
        end
        lines[#lines + 1] = (dry_run or roll(5) == 1) and ("limit_req_dry_run %s;"):format(dry_run and "on" or "off")
            or nil
        lines[#lines + 1] = roll(4) == 1 and ("limit_req_status %d;"):format(pick({ 429, 418, 503 })) or nil
        return table.concat(lines, " ")
    end
    table.insert(http, limits(roll(2) - 1))
    local server = SERVER:gsub("LIMITS", function()
        return limits(roll(4) - 1)
    end)
    local dry = "limit_req_zone $arg_user zone=dry:1m rate=1r/m;"
    local tried = "location /dry { limit_req zone=dry burst=3 %s; limit_req_dry_run on; {{ok}} }"
    return {
        http = table.concat(http, "\n") .. dry,
        server = server .. tried:format(pick({ "", "delay=1", "nodelay" })),
        files = { users = "user:{PLAIN}right" },
    }
end

-- The access log, by each request's number.
local function logged(nginx, count)
    return system.await("the access log", function()
        local entries = {}
        local log = system.read(nginx.dir .. "/access.log")
        for n, status, limit, time in log:gmatch("n=(%d+)%S* (%d+) (%S+) (%S+)\n") do
            entries[tonumber(n)] = { result = status .. " " .. limit, time = tonumber(time) }
        end
        return tablex.size(entries) == count and entries
    end)
end

-- `peer` gives the store that the translation is to use.
local function compare(peer)
    local function start_both(options)
        local run = translation.run_stock(options, peer())
        assert.equal(0, run.code, run.output)
        return run:start_input():allow_log("."), run:start_nginx().nginx:allow_log("."), run
    end

    local seen = {}

    after_each(world.clean_up)

    for seed = 1, SEEDS do
        it("give the same statuses and $limit_req_status, with seed " .. seed, function()
            local roll, pick = dice(seed)
            local stock, ours, run = start_both(slow_configuration(roll, pick))
            local paths = {}
            for n = 1, 300 do
                local path = "/%s?n=%d&user=%s&team=%s"
                paths[n] = path:format(pick(PATHS), n, pick({ "", "a", "b", "ab" }), pick({ "", "", "b" }))
                local long = pick({ "", "short", ("x"):rep(3000) .. roll(2) })
                local headers = { ["X-Long"] = long, Authorization = pick({ "Basic dXNlcjpyaWdodA==", "Basic eDp4" }) }
                local from = "127.0.0." .. roll(3)
                stock:get(paths[n], headers, from)
                ours:get(paths[n], headers, from)
            end
            local expected, found = logged(stock, #paths), logged(ours, #paths)
            for n, path in ipairs(paths) do
                assert.equal(expected[n].result, found[n].result, path .. "\n" .. system.read(run.old .. "/nginx.conf"))
                seen[expected[n].result] = true
            end
            assert.same({}, ours:log_lines("lua entry thread aborted"))
            assert.matches(
                "ok %(zones",
                system.run("ratelimitly check --pedantic " .. system.quote(run.out .. "/nginx.conf"))
            )
        end)
    end

    it("have between them met every kind of result", function()
        for _, result in ipairs({
            "200 PASSED",
            "200 -",
            "401 PASSED",
            "503 REJECTED",
            "418 REJECTED",
            "200 REJECTED_DRY_RUN",
            "200 DELAYED_DRY_RUN",
        }) do
            assert.is_true(seen[result], result)
        end
    end)

    it("delay requests for the same times", function()
        local roll, pick = dice(1)
        local http, server, count = {}, {}, 12
        for i = 1, count do
            local limits = {}
            for zone = 1, i % 3 == 0 and 2 or 1 do
                local name = ("z%d_%d"):format(i, zone)
                table.insert(
                    http,
                    ("limit_req_zone all zone=%s:1m rate=%s;"):format(name, pick({ "1r/s", "2r/s", "120r/m" }))
                )
                limits[zone] = ("limit_req zone=%s burst=%d %s;"):format(
                    name,
                    roll(4),
                    pick({ "", "", "delay=1", "delay=2", "nodelay" })
                )
            end
            server[i] = ("location = /%d { %s {{ok}} }"):format(i, table.concat(limits))
        end
        local stock, ours = start_both({ http = table.concat(http, "\n"), server = table.concat(server, "\n") })

        -- Each location gets two waves. The second comes a quarter of a second from any token's refill.
        local waves, sent, connections, began = {}, 0, {}, system.now()
        for _, start in ipairs({ 0, 1.25 }) do
            system.sleep(math.max(0, began + start - system.now()))
            for i = 1, count do
                table.insert(waves, {})
                for _ = 1, roll(6) do
                    sent = sent + 1
                    table.insert(waves[#waves], sent)
                    table.insert(connections, stock:connect():send(("/%d?n=%d"):format(i, sent)))
                    table.insert(connections, ours:connect():send(("/%d?n=%d"):format(i, sent)))
                end
            end
        end
        local expected, found, longest = logged(stock, sent), logged(ours, sent), 0
        for _, connection in ipairs(connections) do
            connection:close()
        end

        -- The requests of a wave may be decided in any order.
        local function in_order(entries, wave)
            local sorted = tablex.index_by(entries, wave)
            table.sort(sorted, function(a, b)
                return a.result < b.result or (a.result == b.result and a.time < b.time)
            end)
            return sorted
        end
        for number, wave in ipairs(waves) do
            local ours_in_order = in_order(found, wave)
            for i, entry in ipairs(in_order(expected, wave)) do
                assert.equal(entry.result, ours_in_order[i].result, "wave " .. number)
                assert.near(entry.time, ours_in_order[i].time, SLACK, "wave " .. number)
                longest = math.max(longest, entry.time)
            end
        end
        assert.is_true(longest > 1)
    end)

    it("end a delay when its client leaves, and let nothing of it reach the backend", function()
        local backend = backends.listen()
        local stock, ours = start_both({
            http = "limit_req_zone all zone=slow:1m rate=1r/m;",
            server = ([[
                listen 127.0.0.1:{{h2_port}} http2;
                limit_req zone=slow burst=20;
                location /first { {{ok}} }
                location / { proxy_ignore_client_abort on; proxy_pass http://%s; }
            ]]):format(backend.address),
        })
        local POST = "POST /?n=%d HTTP/1.1\r\nHost: x\r\nContent-Length: 20000\r\n\r\n" .. ("x"):rep(20000)
        local CANCEL_STREAM_1 = "\0\0\4\3\0\0\0\0\1\0\0\0\8"
        for _, nginx in ipairs({ stock, ours }) do
            nginx:get("/first?n=1")
            nginx:connect():send("/?n=2"):close()
            local closes, half_closes, posts =
                nginx:connect():send("/?n=3"), nginx:connect():send("/?n=4"), nginx:connect()
            posts.tcp:send(POST:format(5))
            local h2_closes = http2.connect(nginx.h2_port):send({ "/?n=6" })
            local h2_cancels = http2.connect(nginx.h2_port):send({ "/?n=7" })
            local stays = nginx:connect():send("/?n=8")
            system.sleep(0.2)
            closes:close()
            half_closes.tcp:shutdown("send")
            posts:close()
            h2_closes.tcp:close()
            h2_cancels.tcp:send(CANCEL_STREAM_1)

            local entries = logged(nginx, 7)
            for n = 2, 7 do
                assert.equal("499 DELAYED", entries[n].result, n)
            end
            assert.is_nil(backend:accept(0))
            stays:close()
            h2_cancels.tcp:close()
        end
    end)

    for name, case in pairs({
        ["key a zone on a variable that nginx hides from Lua"] = {
            http = "limit_req_zone $proxy_add_x_forwarded_for zone=z:1m rate=1r/m;",
            server = "location / { limit_req zone=z; {{ok}} }",
            expected = "200 nil, 503 nil",
        },
        ["have an empty $limit_req_status where no limit applied"] = {
            server = [[
                add_header X-Seen $limit_req_status always;
                location / { if ($limit_req_status) { return 410; } {{ok}} }
            ]] .. "location /other { limit_req zone=z; }",
            expected = "200 nil, 200 nil",
        },
        ["pass $limit_req_status on where one did"] = {
            server = "add_header X-Seen $limit_req_status always; location / { limit_req zone=z; {{ok}} }",
            expected = "200 PASSED, 503 REJECTED",
        },
        ["let Lua choose the status of a refusal that error_page diverts"] = {
            server = "location / { limit_req zone=z; error_page 503 = @spare; {{ok}} } location @spare { {{ok}} }",
            expected = "200 nil, 200 nil",
        },
        ["apply only the first limit after a handler that ends early"] = {
            server = [[
                limit_req zone=y burst=5 nodelay;
                location / { rewrite_by_lua_block { ngx.exit(ngx.OK) } try_files /.none @b; }
                location @b { limit_req zone=z; {{ok}} }
            ]],
            expected = "200 nil, 200 nil",
        },
        ["limit a path that a rewrite of all paths misses"] = {
            server = "location / { limit_req zone=z; rewrite ^(.*)$ /elsewhere redirect; {{ok}} }",
            paths = { "/", "/a%0Ab", "/a%0Ab" },
            expected = "302 nil, 200 nil, 503 nil",
        },
        ["limit what a break or a limit_except lets past a return"] = {
            server = [[
                location / { limit_req zone=y; return 204; location /a { if ($uri) { break; } return 204; } }
                location /b { limit_req zone=z; limit_except POST { allow all; } return 204; }
            ]],
            paths = { "/", "/", "/a", "/a", "/b", "/b" },
            expected = "204 nil, 204 nil, 404 nil, 503 nil, 404 nil, 503 nil",
        },
    }) do
        it(name, function()
            local zones = "limit_req_zone all zone=y:1m rate=1r/m; limit_req_zone all zone=z:1m rate=1r/m;"
            local stock, ours = start_both({ http = case.http or zones, server = case.server })
            for _, nginx in ipairs({ stock, ours }) do
                local results = {}
                for i, path in ipairs(case.paths or { "/", "/" }) do
                    local response = nginx:get(path)
                    results[i] = response.status .. " " .. tostring(response.headers["x-seen"])
                end
                assert.equal(case.expected, table.concat(results, ", "))
            end
        end)
    end

    for _, target in ipairs({ "@done", "/done" }) do
        it(
            ("run a post_action at %s under an inherited limit, and keep that limit elsewhere"):format(target),
            function()
                local backend = backends.listen()
                local server = [[
                location /a { post_action TARGET; empty_gif; }
                location /b { empty_gif; }
                location TARGET { internal; proxy_set_header X-After $request_uri; proxy_pass http://BACKEND; }
            ]]
                local stock, ours = start_both({
                    http = "limit_req_zone $uri zone=z:1m rate=1r/m; limit_req zone=z;",
                    server = server:gsub("%u+", { TARGET = target, BACKEND = backend.address }),
                })
                for _, nginx in ipairs({ stock, ours }) do
                    local client = nginx:connect()
                    assert.equal(200, client:get("/a").status)
                    assert(backend:accept(), "the action did not run"):await("X-After: /a"):respond()
                    client:close()
                    local statuses = {}
                    for i, path in ipairs({ "/b", "/b", "/none", "/none" }) do
                        statuses[i] = nginx:get(path).status
                    end
                    assert.same({ 200, 503, 404, 503 }, statuses)
                    assert.equal(503, nginx:get("/a").status)
                    assert(backend:accept(), "the action did not follow a refusal"):respond()
                end
            end
        )
    end

    it("finish a request whose client leaves after its delay", function()
        local backend = backends.listen()
        local stock, ours = start_both({
            http = "limit_req_zone all zone=z:1m rate=1r/s;",
            server = ([[
                location /first { limit_req zone=z burst=1; {{ok}} }
                location /ping { return 204; }
                location / { limit_req zone=z burst=1; proxy_ignore_client_abort on; proxy_pass http://%s; }
            ]]):format(backend.address),
        })
        for _, nginx in ipairs({ stock, ours }) do
            nginx:get("/first?n=1")
            local client = nginx:connect():send("/?n=2")
            local call = assert(backend:accept()):await("n=2")
            client.tcp:shutdown("send")
            nginx:get("/ping")
            call:respond()
            assert.equal("ok", client:receive().body)
            assert.equal("200 DELAYED", logged(nginx, 2)[2].result)
        end
    end)
end

describe("a configuration and its translation from limit_req, with a server,", function()
    compare(world.server)
end)

describe("a configuration and its translation from limit_req, with no key,", function()
    compare(function()
        return world.embedded
    end)
end)
