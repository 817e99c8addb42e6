local spellings = require("support.spellings")
local system = require("support.system")
local world = require("support.world")

-- The backend is the same nginx. Each case is judged against nginx's own timings in the access log.
local HTTP = [[
    log_format times "$upstream_header_time|$upstream_response_time";
    upstream refusing { server 127.0.0.1:{{closed}} max_fails=0; server 127.0.0.1:{{port}} backup; }
    upstream failing { server unix:{{dir}}/failing.sock max_fails=0; server 127.0.0.1:{{port}} backup; }
    server {
        listen unix:{{dir}}/failing.sock;
        location / { content_by_lua_block { ngx.sleep(0.15) ngx.exit(502) } }
    }
]]

local SERVER = [[
    access_by_lua_block { rl.access("api") }
    access_log times.log times;
    proxy_next_upstream error http_502;
    location /backend/ {
        access_by_lua_block { return }
        access_log off;
        content_by_lua_block {
            ngx.sleep(tonumber(ngx.var.arg_header) or 0.02)
            ngx.say("first")
            ngx.flush(true)
            ngx.sleep(tonumber(ngx.var.arg_body) or 0.001)
        }
    }
    location /direct { proxy_pass http://127.0.0.1:{{port}}/backend/; }
    location /refusing { proxy_pass http://refusing/backend/; }
    location /failing { proxy_pass http://failing/backend/; }
    location /hanging { proxy_pass http://127.0.0.1:{{port}}/backend/; proxy_read_timeout 50ms; }
    location /down { proxy_pass http://127.0.0.1:{{closed}}; }
    location /local { content_by_lua_block { ngx.print("ok") } }
]]

describe("source = upstream", function()
    after_each(world.clean_up)

    spellings.it("reports the time to the header of the attempt that counted, or nothing", function(start)
        local responder = world.responder()
        local nginx = start(responder, {
            trackers = { t = { service = "s", source = "upstream" } },
            scopes = { api = { report = "t" } },
        }, { http = HTTP, server = SERVER, values = { closed = system.free_port() } })
        nginx:allow_log("Connection refused", "upstream timed out")

        local reports = 0
        for i, case in ipairs({
            { "/local", 200 },
            { "/down", 502 },
            { "/direct?body=0.15", 200, "^([%d.]+)|" },
            { "/refusing", 200, "^%-, ([%d.]+)|" },
            { "/failing", 200, ", ([%d.]+)|" },
            -- With no header, it is the time spent waiting for one.
            { "/hanging?header=60", 504, "^%-|([%d.]+)" },
        }) do
            assert.equal(case[2], nginx:get(case[1]).status)
            local line = system.await("the access log", function()
                return require("pl.stringx").splitlines(system.read(nginx.dir .. "/times.log"))[i]
            end)
            if case[3] then
                reports = reports + 1
                local received = responder:received("report", reports)
                local expected = math.floor(assert(line:match(case[3]), line) * 1000 + 0.5)
                assert.same({ reports, expected }, { #received, received[reports].samples[1].observed_ms }, line)
            end
        end
    end)

    spellings.it("reports the time waited when the client gives up, unless that would stop a shedding", function(start)
        local responder = world.responder()
        local nginx = start(responder, {
            trackers = { t = { service = "s", source = "upstream" } },
            guards = {
                tight = { tracker = "t", threshold = "10ms" },
                loose = { tracker = "t", threshold = "$arg_threshold" },
            },
            scopes = { api = { report = "t", rules = { { guards = { "loose" } } } } },
        }, { http = HTTP, server = SERVER, values = { closed = system.free_port() } })
        for i, patience in ipairs({ 0.05, 1.2 }) do
            local connection = nginx:connect():send("/direct?header=60&threshold=1s")
            system.sleep(patience)
            connection:close()
            system.await("the access log", function()
                return select(2, system.read(nginx.dir .. "/times.log"):gsub("\n", "")) == i
            end)
        end
        local waited = system.read(nginx.dir .. "/times.log"):match("|([%d.]+)\n$")
        assert.equal(math.floor(waited * 1000 + 0.5), responder:received("report", 1)[1].samples[1].observed_ms)
    end)
end)
