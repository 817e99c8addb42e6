local faults = require("support.faults")
local inspect = require("support.inspect")
local spellings = require("support.spellings")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

-- /SCOPE?used=N reports N as its usage in the last chunk of its response, after ?delay= seconds.
local SERVER = [[
    location = /peek {
        content_by_lua_block {
            local quotas, err = rl.peek(ngx.var.arg_scope or "api")
            ngx.print(err or quotas[1].remaining)
        }
    }
    location = /moved {
        access_by_lua_block { rl.access("api") }
        content_by_lua_block { ngx.var.user = "other" ngx.exec("/api", ngx.var.args) }
    }
    location = /twice {
        access_by_lua_block { rl.enforce("api") rl.access("none_left") }
        header_filter_by_lua_block { ngx.var.used = ngx.var.arg_used }
    }
    location = /checked {
        access_by_lua_block { rl.enforce("api") rl.check("none_left") }
        content_by_lua_block { ngx.var.used = ngx.var.arg_used ngx.exit(tonumber(ngx.var.arg_status)) }
    }
    location ~ ^/(?<scope>\w+) {
        access_by_lua_block { rl.access(ngx.var.scope) }
        log_by_lua_block { rl.log() rl.log() }
        content_by_lua_block {
            ngx.print("first")
            ngx.flush(true)
            ngx.var.used = ngx.var.arg_early or ""
            ngx.sleep(tonumber(ngx.var.arg_delay) or 0.001)
            ngx.print("last")
            ngx.var.used = ngx.var.arg_used or ""
        }
    }
]]
local HTTP = [[
    map "" $used { default ""; never $used; }
    map "" $user { default "one"; never $user; }
    lua_check_client_abort on;
]]
local OPTIONS = { server = SERVER, http = HTTP }

-- A token refills in six minutes.
local function metered(changes, settings)
    local zone = { bucket = "b|$user", rate = "1000r/100h", cost = 10, final_cost = "$used" }
    local config = {
        zones = {
            z = tablex.update(zone, changes or {}),
            empty = { bucket = "e", rate = "1r/h", cost = 2 },
        },
        scopes = { api = scope({ "z" }), none_left = scope({ "empty" }) },
    }
    return tablex.update(config, settings or {})
end

local function await_remaining(nginx, expected)
    system.await(expected .. " tokens to remain", function()
        return nginx:get("/peek").body == tostring(expected)
    end)
end

describe("a final cost", function()
    after_each(world.clean_up)

    for name, changes in pairs({ alone = {}, ["with a lease and credit"] = { lease = "1s", credit = 20 } }) do
        both("is charged once for what it exceeds the cost by, and nothing is refunded, " .. name, function(start)
            local nginx = start(world.server(), metered(changes), OPTIONS)
            for _, step in ipairs({ { "300", 700 }, { "4", 690 }, { "", 680 }, { "11", 669 } }) do
                assert.equal("200 allowed", nginx:result("/api?used=" .. step[1]))
                await_remaining(nginx, step[2])
            end
        end)
    end

    both("takes what the bucket has, and the worker then refuses the bucket", function(start)
        local server = world.server()
        local nginx = start(server, metered({ rate = "200000r/100h", cost = 1000 }), OPTIONS)
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 8 }, (nginx:tally("/api?used=120000", 10)))
        await_remaining(start(server, metered({ rate = "200000r/100h" }), OPTIONS), 0)
    end)

    both("is owed to the bucket of access time, across an internal redirect", function(start)
        local nginx = start(world.server(), metered(), OPTIONS)
        assert.equal("200 allowed", nginx:result("/moved?used=300"))
        await_remaining(nginx, 700)
    end)

    both("is owed by a client that left", function(start)
        local nginx = start(world.server(), metered(), OPTIONS)
        local connection = nginx:connect():send("/api?early=300&delay=60")
        assert(connection.tcp:receive())
        connection:close()
        await_remaining(nginx, 700)
    end)

    both("is not owed by a request that a later scope refused", function(start)
        local nginx = start(world.server(), metered(), OPTIONS)
        assert.equal("429 limited", nginx:result("/twice?used=300"))
        nginx:get("/api?used=20")
        await_remaining(nginx, 970)
    end)

    both("is owed after a check that returned false unless the handler refused", function(start)
        local nginx = start(world.server(), metered(), OPTIONS)
        nginx:get("/checked?used=500&status=429")
        nginx:get("/checked?used=300&status=401")
        await_remaining(nginx, 690)
    end)

    both("that is unusable is logged and counted, and charges nothing", function(start)
        local nginx = start(world.server(), metered(), OPTIONS)
        for _, used in ipairs({ "many", "-5", "1.5" }) do
            assert.equal("200 allowed", nginx:result("/api?used=" .. used))
        end
        nginx:await_log('invalid: the final cost of zone "z" is "many", not a whole number')
        assert.equal(3, nginx:metric('ratelimitly_unusable_final_costs_total{zone="z"}'))
        await_remaining(nginx, 970)
    end)

    both("is charged in a scope's dry run, for the requests that would have gone on", function(start)
        local nginx = start(world.server(), metered({}, { dry_run = true }), OPTIONS)
        assert.same({ ["200 allowed"] = 2, ["200 limited"] = 3 }, (nginx:tally("/api?used=600", 5)))
    end)

    both("is charged for a zone in a dry run", function(start)
        local nginx = start(world.server(), metered({ dry_run = true }), OPTIONS)
        assert.same({ ["200 -"] = 5 }, (nginx:tally("/api?used=600", 5)))
        assert.equal(3, nginx:metric('ratelimitly_denials_total{zone="z",enforced="false"}'))
    end)

    both("counts under fail local, where a debt lengthens the wait", function(start)
        local settings = { fail = "local", headers = "ietf", retry_after = "refill" }
        settings.policy = { kind = "single_round", unit = "20ms" }
        local nginx = start(world.responder({ script = "" }), metered({ local_rate = "100r/h" }, settings), OPTIONS)
        nginx:allow_log("ratelimitly: timeout")
        assert.same({ ["200 local_allowed"] = 2 }, (nginx:tally("/api?used=40", 2)))
        assert.equal("200 local_allowed", nginx:result("/api?used=220"))
        local response = nginx:get("/api")
        assert.equal("local_limited", response.outcome)
        assert.near(210 * 36, tonumber(response.headers["retry-after"]), 60)
    end)

    both("is owed whole by a request that outlasts a reload", function(start)
        local nginx = start(world.server(), metered({}, { headers = "ietf", retry_after = "refill" }), OPTIONS)
        local connection = nginx:connect():send("/api?used=5000&delay=1")
        await_remaining(nginx, 990)
        nginx:reload()
        assert.equal("firstlast", connection:receive().body)
        local response = nginx:get("/api")
        assert.equal("limited", response.outcome)
        assert.near(4010 * 360, tonumber(response.headers["retry-after"]), 400)
    end)

    it("lets clients of two workers spend the rate, a bucket and what was in progress, over 20 windows", function()
        local directives = world.reach(world.relay(world.server(), 10))
        local scopes = { plain = "", leased = "lease=1s", trusted = "credit=20" }
        for name, setting in pairs(scopes) do
            local text = "ratelimitly_zone NAME bucket=NAME rate=1000r/s cost=10 final_cost=$used %s;"
                .. "scope NAME { ratelimitly zone=NAME; }"
            directives = directives .. text:format(setting):gsub("NAME", name)
        end
        local nginx = world.nginx({ directives = directives, workers = 2, server = SERVER, http = HTTP })
        nginx:allow_log("ratelimitly: limited")
        local spent, offered, workers, began = {}, 0, {}, system.now()
        while system.now() < began + 20 or offered < 10 * 20 * 1000 do
            for name in pairs(scopes) do
                local results, served_by = nginx:tally("/" .. name .. "?used=400", 4, 4)
                spent[name] = (spent[name] or 0) + 400 * (results["200 allowed"] or 0)
                tablex.update(workers, served_by)
            end
            offered = offered + 4 * 400
            system.sleep(0.05)
        end
        local windows = system.now() - began
        assert.equal(2, tablex.size(workers))
        for name, tokens in pairs(spent) do
            assert.is_true(tokens <= 1000 * (windows + 1) + 2 * 4 * 400, name .. " spent " .. tokens)
            assert.is_true(tokens >= 10 * 1000, name .. " spent " .. tokens)
        end
    end)
end)

describe("a zone that costs nothing", function()
    after_each(world.clean_up)

    local function free(changes, settings)
        return metered(tablex.update({ cost = 0, rate = "5r/100h" }, changes or {}), settings)
    end

    for name, changes in pairs({ alone = {}, ["on credit"] = { credit = 2 }, ["with a lease"] = { lease = "1s" } }) do
        both("takes nothing for successes, and lets five of 100 parallel failures through, " .. name, function(start)
            local nginx = start(world.server(), free(changes), OPTIONS)
            assert.same({ ["200 allowed"] = 50 }, (nginx:tally("/api", 50)))
            await_remaining(nginx, 5)
            assert.same(
                { ["200 allowed"] = 5, ["429 limited"] = 95 },
                (nginx:tally("/api?used=1&delay=0.05", 100, 100))
            )
            await_remaining(nginx, 0)
            assert.equal("429 limited", nginx:result("/api"))
        end)
    end

    both("does the same under fail local, for the whole host", function(start)
        local settings = { fail = "local", policy = { kind = "single_round", unit = "20ms" } }
        local nginx =
            start(world.responder({ script = "" }), free({}, settings), { server = SERVER, http = HTTP, workers = 2 })
        nginx:allow_log("ratelimitly: timeout")
        assert.same({ ["200 local_allowed"] = 20 }, (nginx:tally("/api", 20)))
        assert.same({ ["200 local_allowed"] = 5, ["429 local_limited"] = 15 }, (nginx:tally("/api?used=1", 20, 20)))
    end)

    both("counts under fail local the requests that outlast a window", function(start)
        local settings = { fail = "local", policy = { kind = "single_round", unit = "20ms" } }
        local nginx = start(world.responder({ script = "" }), free({ rate = "2r/s" }, settings), OPTIONS)
        nginx:allow_log("ratelimitly: timeout")
        for _ = 1, 2 do
            local connection = nginx:connect():send("/api?delay=60")
            assert(connection.tcp:receive())
            world.own({
                stop = function()
                    connection:close()
                end,
            })
        end
        system.sleep(1.2)
        assert.equal("429 local_limited", nginx:result("/api"))
    end)

    both("keeps the other zones from being charged when it refuses", function(start)
        local config = free()
        config.zones.plain = { bucket = "p", rate = "100r/100h" }
        config.scopes.both = scope({ "plain", "z" })
        local nginx = start(world.server(), config, OPTIONS)
        assert.same({ ["200 allowed"] = 5, ["429 limited"] = 45 }, (nginx:tally("/both?used=1&delay=0.05", 50, 50)))
        assert.equal("95", nginx:get("/peek?scope=both").body)
    end)

    it("holds no token for long for clients that left while they waited", function()
        local server = world.server()
        local zone = "ratelimitly_zone z bucket=z rate=5r/100h cost=0 final_cost=0; scope api { ratelimitly zone=z; }"
        local nginx = faults.nginx(world.reach(server, "single_round unit=2s") .. zone, { http = HTTP })
        inspect.freeze(server.process.pid)
        local connections = {}
        for i = 1, 10 do
            connections[i] = nginx:connect():send("/api")
        end
        inspect.await_pending(nginx, 10)
        for _, connection in ipairs(connections) do
            connection:close()
        end
        nginx:get("/status")
        system.signal(server.process.pid, "CONT")
        inspect.await_pending(nginx, 0)
        nginx:await_result("/api", "200 allowed")
    end)
end)

describe("a cost above 65,535", function()
    after_each(world.clean_up)

    local function costly(rate)
        return {
            zones = { rpm = { bucket = "r", rate = "2r/100h" }, tpm = { bucket = "t", rate = rate, cost = "$arg_n" } },
            scopes = { api = scope({ "tpm", "rpm" }) },
        }
    end

    both("is charged whole, and the scope's other zones still hold", function(start)
        local nginx = start(world.server(), costly("250000r/1000h"), OPTIONS)
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 1 }, (nginx:tally("/api?n=70000", 3)))
        await_remaining(nginx, 110000)
    end)

    both("is limited when it is over the bucket's size or too large for a datagram", function(start)
        local nginx = start(world.server(), costly("200000r/1000h"), OPTIONS)
        assert.equal("429 limited", nginx:result("/api?n=200001"))
        nginx = start(world.server(), costly("4294967295r/1000h"), OPTIONS)
        for _, cost in ipairs({ "3000000", "4294967295", "99999999999999999999999" }) do
            assert.equal("429 limited", nginx:result("/api?n=" .. cost))
        end
        assert.equal("200 allowed", nginx:result("/api?n=2000000"))
        system.await("the decisions to be counted", function()
            return nginx:metric('ratelimitly_decisions_total{by="server"}') == 1
        end)
        assert.equal(0, nginx:metric('ratelimitly_decisions_total{by="cache"}'))
    end)
end)
