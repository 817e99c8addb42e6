local world = require("support.world")

describe("a limit", function()
    after_each(world.clean_up)

    it("lets exactly its rate through two workers under concurrent load", function()
        local server = world.server()
        local nginx = world.nginx({
            workers = 2,
            directives = world.reach(server, "standard unit=500ms") .. [[
                ratelimitly_fail close;
                ratelimitly_zone all bucket=all rate=100r/h;
                scope api { ratelimitly zone=all; }
            ]],
        })
        nginx:allow_log("ratelimitly: limited")
        local results, workers = nginx:tally("/api", 1000, 50)
        assert.same({ ["200 allowed"] = 100, ["429 limited"] = 900 }, results)
        assert.truthy(next(workers, (next(workers))), "one worker served everything")
    end)

    it("reaches the server as one resource under the published ID", function()
        local responder = world.responder()
        local nginx = world.nginx({
            init = "rl.configure { " .. world.reach_fields(responder) .. [[
                zones = { known = { bucket = "boundary:known-bucket", rate = "10000r/s" } },
                scopes = { api = { rules = { { zone = "known" } } } },
            }]],
        })
        assert.equal("allow", nginx:get("/api").verdict)
        local request = responder:received("request")[1]
        local resource = { id = "98300f8a73dd010d75b92ce8d2298cc7", window_ms = 1000, rate = 10000, tokens = 1 }
        assert.same({ resource }, request.resources)
        assert.same({ {}, 4242, 0, 1800 }, { request.guards, request.key_id, request.steering, request.dedup_ttl_ms })
        assert.is_nil(request.label)
        assert.matches("^" .. ("%x"):rep(12) .. "4%x%x%x[89ab]", request.id)
    end)

    for _, auth in ipairs({ "aes", "cookie" }) do
        it("keeps a bucket and a rate for each rendered value, under " .. auth, function()
            local nginx = world.nginx({
                directives = world.reach(world.server({ key = world.keys[auth] })) .. [[
                    ratelimitly_zone user "bucket=user=$arg_user" rate=${arg_rate}r/h;
                    scope api { ratelimitly zone=user; }
                ]],
            })
            nginx:allow_log("ratelimitly: limited")
            assert.same({ ["200 allowed"] = 1, ["429 limited"] = 3 }, (nginx:tally("/api?user=a&rate=1", 4)))
            assert.same({ ["200 allowed"] = 3, ["429 limited"] = 1 }, (nginx:tally("/api?user=b&rate=3", 4)))
            assert.equal("deny", nginx:get("/api?user=a&rate=1").verdict)
        end)
    end

    it("charges a group all or nothing, and a zone named twice doubly", function()
        local nginx = world.nginx({
            directives = world.reach(world.server()) .. [[
                ratelimitly_zone wide bucket=wide rate=5r/h;
                ratelimitly_zone narrow bucket=narrow rate=1r/h;
                ratelimitly_group both zone=wide zone=narrow;
                scope both { ratelimitly group=both; }
                scope twice { ratelimitly zone=wide; ratelimitly zone=wide; }
            ]],
        })
        nginx:allow_log("ratelimitly: limited")
        assert.same({ ["200 allowed"] = 1, ["429 limited"] = 9 }, (nginx:tally("/both", 10)))
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 1 }, (nginx:tally("/twice", 3)))
    end)

    for name, init_worker in pairs({ with = "rl.init_worker()", without = "return" }) do
        it("decides a cold worker's first request through DNS, " .. name .. " init_worker", function()
            local server = world.server({ id = 7 })
            local nginx = world.nginx({
                init_worker = init_worker,
                directives = world.reach(server, nil, world.dns({ servers = { server } })) .. [[
                    ratelimitly_zone all bucket=all rate=1r/h;
                    scope api { ratelimitly zone=all; }
                ]],
            })
            assert.equal("200 allowed", nginx:result("/api"))
        end)
    end

    it("answers 500 for an unknown scope, and logs its name", function()
        local nginx = world.nginx({ directives = "scope api {}" })
        assert.equal("200 -", nginx:result("/api"))
        assert.equal("500 -", nginx:result("/apj"))
        nginx:await_log('unknown scope "apj"')
    end)
end)
