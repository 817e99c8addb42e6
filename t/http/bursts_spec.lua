-- `burst`, `delay` and `key` on a zone.
local spellings = require("support.spellings")
local system = require("support.system")
local world = require("support.world")

local function start(peer, zones, options)
    options = options or {}
    options.directives = world.reach(peer) .. zones .. " scope api { ratelimitly zone=z; }"
    return world.nginx(options):allow_log("ratelimitly: limited")
end

-- A second request is delayed for an hour.
local HOURLY = "ratelimitly_zone z bucket=b rate=1r/h burst=1000 delay=0;"

local function delay(nginx, count)
    assert.equal("200 allowed", nginx:result("/api"))
    local delayed = {}
    for i = 1, count do
        delayed[i] = nginx:connect():send("/api")
    end
    nginx:await_metric('ratelimitly_requests_total{scope="api",outcome="allowed"}', count + 1)
    return delayed
end

describe("a zone", function()
    after_each(world.clean_up)

    spellings.it(
        "with a burst admits one more than that, and shows its rate over enough windows to cover it",
        function(start_with)
            local server = world.server()
            local nginx = start_with(server, {
                headers = "ietf",
                zones = { z = { bucket = "b", rate = "$arg_rate", burst = 4 } },
                scopes = { api = { rules = { { zone = "z" } } } },
            })
            nginx:allow_log("ratelimitly: invalid")
            assert.same({ ["200 allowed"] = 5, ["429 limited"] = 2 }, (nginx:tally("/api?rate=2r/h", 7)))
            local headers = nginx:get("/api?rate=2r/h").headers
            assert.same(
                { '"z";q=6;w=10800', '"z";r=0;t=1800', "1800" },
                { headers["ratelimit-policy"], headers.ratelimit, headers["retry-after"] }
            )
            assert.equal(5, server:used("b", "5r/150m"))
            assert.equal("200 invalid", nginx:result("/api?rate=1r/1000h"))
        end
    )

    it("with a burst and a delay has both in an outage too, at its local rate", function()
        local silent = world.responder({ script = "" })
        local directives = world.reach(silent, "single_round unit=5ms")
            .. "ratelimitly_fail local; ratelimitly_zone z bucket=b rate=90r/s local_rate=2r/s burst=2 delay=0;"
            .. "scope api { ratelimitly zone=z; }"
        local nginx, began = world.nginx({ directives = directives }):allow_log("ratelimitly: timeout"), system.now()
        assert.same({ ["200 local_allowed"] = 3, ["429 local_limited"] = 2 }, (nginx:tally("/api", 5, 5)))
        assert.is_true(system.now() - began >= 1)
    end)

    spellings.it("with a key takes one of any length, and does not apply while it is empty", function(start_with)
        local nginx = start_with(world.server(), {
            invalid = "deny",
            zones = {
                z = { bucket = "b|", key = "$arg_a$arg_b", rate = "1r/h" },
                all = { bucket = "all", rate = "7r/h" },
            },
            scopes = { api = { rules = { { zone = "z" }, { zone = "all" } } } },
        })
        local long, results = ("x"):rep(5000), {}
        for i, query in ipairs({ "a=1", "b=1", "a=" .. long, "a=" .. long, "a=" .. long .. 2, "", "", "", "", "" }) do
            results[i] = nginx:get("/api?" .. query).status
        end
        assert.same({ 200, 429, 200, 429, 200, 200, 200, 200, 200, 429 }, results)
    end)

    for _, call in ipairs({ "access", "enforce", "check" }) do
        it("with a delay has " .. call .. " delay the requests past it", function()
            local server = ([[location /api {
                access_by_lua_block { rl.%s("api") }
                content_by_lua_block { ngx.update_time() ngx.print(ngx.now() - ngx.req.start_time()) }
            }]]):format(call)
            local responder = world.responder({ script = "reply { used = { 4 } }" })
            local nginx =
                start(responder, "ratelimitly_zone z bucket=b rate=4r/s burst=9 delay=1;", { server = server })
            assert.is_true(tonumber(nginx:get("/api").body) >= 0.49)
        end)
    end

    it("with a delay holds nothing in a dry run", function()
        local nginx = start(world.server(), HOURLY .. "ratelimitly_dry_run on;")
        assert.same({ ["200 allowed"] = 3 }, (nginx:tally("/api", 3)))
    end)

    it("holds requests without a timer, until their clients leave", function()
        local nginx = start(world.server(), HOURLY, {
            http = "lua_shared_dict ended 64k;",
            server = [[
                location /api {
                    access_by_lua_block { rl.access("api") }
                    content_by_lua_block { ngx.print("ok") }
                    log_by_lua_block { ngx.shared.ended:incr(ngx.var.status, 1, 0) }
                }
                location /timers {
                    content_by_lua_block { ngx.print(ngx.timer.running_count() + ngx.timer.pending_count()) }
                }
                location /left { content_by_lua_block { ngx.print(ngx.shared.ended:get("499")) } }
            ]],
        })
        local delayed = delay(nginx, 300)
        assert.is_true(tonumber(nginx:get("/timers").body) < 5)
        for _, connection in ipairs(delayed) do
            connection:close()
        end
        system.await("the holds to end", function()
            return nginx:get("/left").body == "300"
        end)
    end)

    it("holds no worker past worker_shutdown_timeout", function()
        local nginx = start(world.server(), HOURLY, { main = "worker_shutdown_timeout 300ms;" })
        local delayed = delay(nginx, 10)
        nginx:reload()
        assert.same({ nil, "closed", "" }, { delayed[1].tcp:receive() })
    end)

    it("that is most likely a mistake is noted in the log at load", function()
        local nginx =
            start(world.server(), "ratelimitly_zone z bucket=b rate=700r/s burst=0;", { log_level = "notice" })
        nginx:await_log("%[notice%].*ratelimitly.conf:2: .*refills at 1000.0 a second, not 700.0")
    end)
end)
