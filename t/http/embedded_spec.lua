-- `ratelimitly_server embedded;`
local faults = require("support.faults")
local spellings = require("support.spellings")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

-- Each admitted request leaves a line in a file before it is answered, so a kill hides none.
local COUNTED = [[
    location = /counted {
        access_by_lua_block { rl.access("both") }
        content_by_lua_block { admitted:write("\n") }
    }
]]
local OPEN_FILE = [[
    rl.configure("ratelimitly.conf")
    admitted = assert(io.open("{{dir}}/admitted", "a"))
    admitted:setvbuf("no")
]]

-- /counted takes a token of `limit`, and one of a larger zone.
local function counting_nginx(limit)
    local zones = [[
        ratelimitly_zone small bucket=small rate=%dr/1000h;
        ratelimitly_zone large bucket=large rate=%dr/1000h;
        scope both { ratelimitly zone=large; ratelimitly zone=small; }
        scope large { ratelimitly zone=large; ratelimitly_headers legacy; }
    ]]
    local nginx = faults.nginx(world.reach(world.embedded) .. zones:format(limit, 2 * limit), {
        workers = 8,
        server = COUNTED,
        init = OPEN_FILE,
    })
    return nginx,
        function()
            return #system.read(nginx.dir .. "/admitted")
        end,
        function()
            return 2 * limit - 1 - nginx:get("/large").headers["x-ratelimit-remaining"]
        end
end

-- Each of its connections pauses between requests, so that a limit lasts for a while.
local function paced_load(nginx)
    local script = system.write(nginx.dir .. "/wrk.lua", "function delay() return 20 end")
    return world.spawn(("wrk -t1 -c32 -d600s -s %s %s"):format(script, nginx:url("/counted")))
end

describe("the embedded server", function()
    after_each(world.clean_up)

    both("needs no key, and tells a client its quota and its wait", function(start)
        local nginx = start(world.embedded, {
            headers = "ietf",
            zones = { z = { bucket = "$arg_user", rate = "2r/m" } },
            scopes = { api = scope({ "z" }) },
        })
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 1 }, (nginx:tally("/api?user=ann", 3)))
        local refused = nginx:get("/api?user=ann")
        assert.same({ "deny", '"z";q=2;w=60' }, { refused.verdict, refused.headers["ratelimit-policy"] })
        assert.near(30, tonumber(refused.headers["retry-after"]), 5)
        assert.equal("allow", nginx:get("/api?user=bob").verdict)
        assert.equal(200, nginx:get("/status").status)
        assert.equal(2, nginx:metric('ratelimitly_denials_total{zone="z",enforced="true"}'))
    end)

    both("sheds while its backend is slow, and serves again when that has passed", function(start)
        local nginx = start(world.embedded, {
            trackers = { t = { service = "s", ttl = "1s", min_sample_threshold = 4, max_samples = 4 } },
            guards = { g = { tracker = "t", threshold = "100ms" } },
            scopes = { api = { rules = { { guards = { "g" } } }, report = "t" } },
        }, {
            workers = 4,
            server = [[location /api {
                access_by_lua_block { rl.access("api") }
                content_by_lua_block { ngx.sleep(tonumber(ngx.var.arg_delay)) }
            }]],
        })
        assert.same({ ["200 allowed"] = 4 }, (nginx:tally("/api?delay=0.2", 4, 4)))
        nginx:await_result("/api?delay=0.2", "429 shed")
        nginx:await_result("/api?delay=0.001", "200 allowed")
    end)

    it("admits exactly its limit on eight workers through 20 reloads", function()
        local nginx, admitted, charged = counting_nginx(3000)
        local load, during = paced_load(nginx), {}
        for reload = 1, 20 do
            nginx:reload()
            during[reload] = admitted()
        end
        system.await("the limit to be spent", function()
            return nginx:result("/counted") == "429 limited"
        end)
        load:stop()
        assert.is_true(during[1] < during[3] and during[3] < 3000, "no reload came while it was admitting")
        assert.same({ 3000, 3000 }, { admitted(), charged() })
        assert.equal(3000, nginx:metric('ratelimitly_requests_total{scope="both",outcome="allowed"}'))
    end)

    it("never admits more while workers are killed at random, and charges its zones alike", function()
        -- One token refills in 36 s.
        local limit, kills, began = 100000, 0, system.now()
        local nginx, admitted, charged = counting_nginx(limit)
        nginx:allow_log("exited on signal 9")
        local load = world.spawn("wrk -t1 -c64 -d600s " .. nginx:url("/counted"))
        system.await("the limit to be spent, and 40 kills", function()
            local workers = nginx:workers()
            kills = kills + (system.signal(workers[kills * 5 % #workers + 1], "KILL") and 1 or 0)
            system.sleep(0.02)
            return kills >= 40 and admitted() >= limit - kills and #nginx:log_lines("limited") > 0
        end, 120)
        load:stop()
        system.await("eight workers", function()
            return #nginx:workers() == 8
        end)
        local refilled = math.floor((system.now() - began) / 36)
        assert.is_true(admitted() <= limit + refilled, admitted())
        assert.near(limit, charged(), 2 * refilled + 1)
    end)

    it("keeps a spent bucket through a flood that fills its memory, and says that it forgets others", function()
        local zone = "ratelimitly_memory 1m; ratelimitly_zone each bucket=$request_id rate=3r/h;"
        local nginx = faults.nginx(world.reach(world.embedded) .. zone .. "scope each { ratelimitly zone=each; }")
        assert.equal("200 allowed", nginx:result("/one"))
        assert.matches("40000 2xx", system.run(faults.h2load(nginx, "/each", 40000, 100)))
        assert.equal("429 limited", nginx:result("/one"))
        assert.is_true(nginx:metric("ratelimitly_evictions_total") > 20000)
        nginx:await_log("ratelimitly: memory: host memory is full")
    end)

    it("becomes a fleet's limit when that one line changes", function()
        local server, rules = world.server(), "ratelimitly_zone z bucket=b rate=3r/h; scope api { ratelimitly zone=z; }"
        local shared = world.reach(server):gsub("ratelimitly_server .*", "") .. rules
        local hosts = tablex.imap(function()
            return world.nginx({ directives = shared .. "ratelimitly_server embedded;" }):allow_log("limited")
        end, { 1, 2 })
        local function admitted()
            return (hosts[1]:tally("/api", 5)["200 allowed"] or 0) + (hosts[2]:tally("/api", 5)["200 allowed"] or 0)
        end
        assert.equal(6, admitted())
        for _, host in ipairs(hosts) do
            host:reload({ directives = shared .. "ratelimitly_server " .. server.address .. ";" })
        end
        assert.equal(3, admitted())
    end)

    it("passes check and doctor", function()
        local nginx = faults.nginx(world.reach(world.embedded))
        local file = nginx.dir .. "/ratelimitly.conf"
        assert.matches("ok %(zones", system.run("ratelimitly check " .. file))
        assert.matches("ok +server: embedded", system.run("ratelimitly doctor " .. file))
    end)
end)
