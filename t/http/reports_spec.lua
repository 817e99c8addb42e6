local socket = require("socket")
local system = require("support.system")
local trace = require("support.trace")
local world = require("support.world")

describe("a latency report", function()
    after_each(world.clean_up)

    local SCOPES = [[
        ratelimitly_tracker named service=$arg_service max_samples=2;
        scope api     { ratelimitly zone=a; ratelimitly_report t; }
        scope guarded { ratelimitly guard=g; }
        scope named   { ratelimitly_report named; }
    ]]

    it("goes out whatever the final status, but never for a guard alone or an unusable service", function()
        local site = trace.start({
            directives = SCOPES,
            server = trace.BY_NAME .. [[
                access_by_lua_block { rl.access("api") }
                location /exit/ { content_by_lua_block { ngx.exit(tonumber(ngx.var.args)) } }
                location /early/ { return 204; }
                location /twice/ { log_by_lua_block { rl.log() rl.log() } empty_gif; }
            ]],
        })
        for _, status in ipairs({ 204, 404, 429, 500 }) do
            assert.equal(status .. " allowed: a; report t", (site:get("/exit/?" .. status)))
        end
        assert.equal("200 allowed: a; report t", (site:get("/twice/")))
        assert.equal("204 -: ", (site:get("/early/")))
        assert.equal("400 -: ", (site:get("/../")))
        assert.equal("200 allowed: g", (site:get("/guarded")))
        assert.equal("200 -: report u", (site:get("/named?service=x")))
        assert.equal("200 -: ", (site:get("/named")))
        site.nginx:await_log('report: the service of tracker "named" is empty')
    end)

    it("is dropped when its buffer_size is over the key's quota", function()
        local site = trace.start({
            protocol = 1,
            directives = "ratelimitly_tracker deep service=s buffer_size=33; scope api { ratelimitly_report deep; }",
        })
        site.nginx:await_log("buffer_size exceeds the key's quota")
        assert.equal("200 -: ", (site:get("/api")))
    end)

    it("is not sent for a client that left early", function()
        local backend = assert(socket.bind("127.0.0.1", 0))
        backend:settimeout(30)
        local site = trace.start({
            directives = SCOPES,
            values = { backend = select(2, backend:getsockname()) },
            server = [[
                location /api {
                    access_by_lua_block { rl.access("api") }
                    proxy_pass http://127.0.0.1:{{backend}};
                    log_by_lua_block { rl.log() ngx.log(ngx.WARN, "ended with ", ngx.status) }
                }
            ]],
        })
        local client = site.nginx:connect():send("/api")
        local upstream = assert(backend:accept())
        client:close()
        site.nginx:await_log("ended with 499")
        upstream:close()
        backend:close()
        assert.equal("a", site:wire())
    end)

    it("holds the time from the request's start to its end, under an ID of its own, for every server", function()
        local responders =
            { world.responder({ id = 1, script = "reply({ delay = 0.1 })" }), world.responder({ id = 2 }) }
        local nginx = world.nginx({
            directives = world.reach(responders[1], nil, world.dns({ servers = responders })) .. [[
                ratelimitly_zone z bucket=z rate=1r/s;
                ratelimitly_tracker t service=t;
                scope api { ratelimitly zone=z; ratelimitly_report t; }
            ]],
            server = [[
                location / { access_by_lua_block { rl.access("api") } content_by_lua_block { ngx.sleep(0.1) } }
            ]],
        })
        local started = system.now()
        assert.equal("200 allowed", nginx:result("/"))
        local report = responders[1]:received("report", 1)[1]
        local observed_ms = report.samples[1].observed_ms
        assert.is_true(observed_ms >= 195 and observed_ms <= (system.now() - started) * 1000 + 5, observed_ms)
        assert.not_equal(responders[1]:received("request")[1].id, report.id)
        assert.equal(report.id, responders[2]:received("report", 1)[1].id)
    end)

    for protocol = 1, 2 do
        it("sheds load while a backend is slow, and stops when it recovers, in protocol " .. protocol, function()
            local nginx = world.nginx({
                directives = world.reach(world.server({ protocol = protocol })) .. [[
                    ratelimitly_tracker t service=backend ttl=2s max_samples=2 min_sample_threshold=2;
                    ratelimitly_guard fast tracker=t threshold=300ms;
                    scope api { ratelimitly guard=fast; ratelimitly_report t; }
                ]],
                server = [[
                    location /api {
                        access_by_lua_block { rl.access("api") }
                        proxy_pass http://127.0.0.1:{{port}}/backend;
                        proxy_hide_header X-Outcome;
                    }
                    location /backend { content_by_lua_block { ngx.sleep(tonumber(ngx.var.args) or 0.001) } }
                ]],
            })
            nginx:allow_log("ratelimitly: shed")
            assert.equal("200 allowed", nginx:result("/api"))
            nginx:await_result("/api?0.35", "429 shed")
            -- Shed requests report nothing, so it is the slow samples' expiry that lets traffic back in.
            nginx:await_result("/api", "200 allowed")
            assert.same({ ["200 allowed"] = 10 }, (nginx:tally("/api", 10)))
        end)
    end
end)
