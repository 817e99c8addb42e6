local fleets = require("support.fleet")
local system = require("support.system")
local world = require("support.world")

local LOGINS = 'ratelimitly_zone login "bucket=login|$arg_user" rate=3r/10m cost=0 final_cost=$arg_failed ban=30m;'

for where, options in pairs({ embedded = { embedded = true }, ["on a server"] = {} }) do
    describe("a ban, " .. where, function()
        after_each(world.clean_up)

        it("holds on every host from the first refusal, and later ones do not lengthen it", function()
            local fleet = fleets.start(
                [[
                ratelimitly_zone plain bucket=p rate=5r/s ban=2s;
                ratelimitly_zone cached bucket=c rate=5r/s ban=2s cache=10s;
            ]],
                options
            )
            local began = system.now()
            for _, path in ipairs({ "/plain", "/cached" }) do
                assert.near(5, fleet:admitted(path, 20, 20), 2)
                assert.near(2, fleet:wait(path), 1)
            end
            system.await("both bans to end under a flood", function()
                return fleet:admitted("/plain", 2) > 0 and fleet:admitted("/cached", 2) > 0
            end)
            assert.is_true(system.now() - began >= 2)
        end)

        it("follows repeated failures, outlasts a reload, and is lifted by reset", function()
            local fleet = fleets.start(LOGINS, options)
            assert.equal(3, fleet:admitted("/login?user=ann&failed=1", 3, 1))
            fleet:await_used("--zone login --var arg_user=ann", 3)
            assert.near(1800, fleet:wait("/login?user=ann&failed=0"), 5)
            fleet:reload()
            if not options.embedded then
                fleet:restart_server()
            end
            assert.matches("^%x+  ban for [23]%dm", fleet:run("overrides"))
            assert.matches("\nban       for [23]%dm", fleet:run("peek --zone login --var arg_user=ann"))
            fleet:run("reset --zone login --var arg_user=ann")
            assert.equal(3, fleet:admitted("/login?user=ann&failed=0", 3, 1))
            assert.equal("no override or ban is in force\n", fleet:run("overrides"))
        end)

        it("is not started by requests in progress, by a peek or by a dry run", function()
            local fleet = fleets.start(LOGINS .. [[
                ratelimitly_zone trial bucket=t rate=1r/h ban=1h dry_run=on;
                ratelimitly_zone once bucket=o rate=1r/h ban=1h;
                scope rehearsal { ratelimitly zone=once; ratelimitly_dry_run on; }
            ]], options)
            assert.equal(3 * #fleet.hosts, fleet:admitted("/login?user=ann&failed=0&ms=500", 20, 20))
            assert.same({ 4, 4 }, { fleet:admitted("/trial", 4), fleet:admitted("/rehearsal", 4) })
            assert.equal("1 of 1", fleet.hosts[1]:get("/peek?scope=once").body)
            assert.equal(1, fleet:used("--zone once"))
            assert.equal("no override or ban is in force\n", fleet:run("overrides"))
        end)

        it("is put off by a success that resets the count from Lua", function()
            local fleet = fleets.start(LOGINS, options)
            for _ = 1, 3 do
                assert.equal(2, fleet:admitted("/login?user=ann&failed=1", 2, 1))
                fleet:await_used("--zone login --var arg_user=ann", 2)
                assert.equal(1, fleet:admitted("/login?user=ann&failed=0&reset=1", 1))
                fleet:await_used("--zone login --var arg_user=ann", 0)
            end
        end)
    end)
end
