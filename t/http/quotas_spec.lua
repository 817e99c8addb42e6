local fleets = require("support.fleet")
local system = require("support.system")
local world = require("support.world")

local ANN = "--zone plan --var arg_user=ann --var arg_plan=100"
local DAY = 86400

local function plan(settings)
    return ('ratelimitly_zone plan "bucket=plan|$arg_user" quota=$arg_plan %s;'):format(settings)
end

describe("a quota", function()
    after_each(world.clean_up)

    for _, mode in ipairs({ "", "cache=50ms", "lease=100ms cache=50ms" }) do
        it(
            "admits exactly N in each of three periods, through restarts, reloads and changes of plan: " .. mode,
            function()
                local fleet = fleets.start(plan("period=month " .. mode), { at = "2028-01-10 12:00Z", skew = 3 })
                local function spend(size)
                    local admitted = 0
                    system.await("the quota to be spent", function()
                        local more = fleet:admitted("/plan?user=ann&plan=" .. size, 200, 40)
                        admitted = admitted + more
                        return more == 0
                            and admitted > 0
                            and fleet.hosts[2]:get("/peek?scope=plan&user=ann&plan=" .. size).body
                                == size .. " of " .. size
                    end)
                    return admitted
                end
                for _, month in ipairs({ "01", "02", "03" }) do
                    fleet:set_time(("2028-%s-10 12:00Z"):format(month))
                    system.sleep(0.06)
                    assert.equal(600, fleet:admitted("/plan?user=ann&plan=2000", 600, 40))
                    fleet:reload()
                    fleet:await_used(ANN, 600)
                    assert.equal(0, fleet:admitted("/plan?user=ann&plan=500", 20), "a smaller plan keeps the usage")
                    fleet:restart_server()
                    system.sleep(0.06)
                    assert.equal(400, spend(1000))
                    fleet:await_used(ANN, 1000)
                end
            end
        )
    end

    it("has periods that follow month ends, a leap day and both changes of daylight saving", function()
        local fleet = fleets.start(
            [[
            ratelimitly_zone month bucket=m quota=3 period=month period_start=2027-01-31T00:00:00Z;
            ratelimitly_zone day bucket=d quota=3 period=day "period_start=2027-01-15T00:00[Europe/Paris]";
            ratelimitly_zone year bucket=y quota=3 period=year cache=10ms;
        ]],
            { at = "2028-01-30 00:00Z" }
        )
        for _, case in ipairs({
            { "/month", "2028-01-30 00:00Z", DAY },
            { "/month", "2028-01-31 00:00Z", 29 * DAY },
            { "/month", "2028-02-29 00:00Z", 31 * DAY },
            { "/day", "2028-03-25 23:00Z", 23 * 3600 },
            { "/day", "2028-03-26 22:00Z", DAY },
            { "/month", "2028-03-31 00:00Z", 30 * DAY },
            { "/day", "2028-10-28 22:00Z", 25 * 3600 },
            { "/year", "2029-01-01 00:00Z", 365 * DAY },
            { "/year", "2032-01-01 00:00Z", 366 * DAY },
        }) do
            local path, start, length = unpack(case)
            fleet:set_time(start)
            -- A cached denial lasts by a clock that is not set.
            system.sleep(0.02)
            assert.equal(3, fleet:admitted(path, 8), start)
            assert.near(length, fleet:wait(path), 10)
            fleet:set_time(("%s + %d seconds"):format(start, length - 20))
            system.sleep(0.02)
            assert.near(15, fleet:wait(path), 5)
        end
        assert.equal('"year";q=3;w=' .. 366 * DAY, fleet.hosts[1]:get("/year").headers["ratelimit-policy"])
    end)

    it("changes period for all hosts at once, though their clocks differ", function()
        local fleet = fleets.start(plan("period=minute cache=1s"), { at = "2028-05-05 10:00:44Z", skew = 20 })
        assert.equal(10, fleet:admitted("/plan?user=ann&plan=10", 30))
        assert.near(11, fleet:wait("/plan?user=ann&plan=10"), 5)
        fleet:set_time("2028-05-05 10:01:01Z")
        system.sleep(1)
        for _, host in ipairs(fleet.hosts) do
            assert.matches('^"plan";r=%d;t=5%d$', host:get("/plan?user=ann&plan=10").headers["ratelimit"])
        end
        assert.equal(8, fleet:admitted("/plan?user=ann&plan=10", 30))
    end)

    it("records a final cost whole, and in the period that admitted its request", function()
        local fleet = fleets.start(plan("period=day final_cost=$arg_used"), { at = "2028-05-05 12:00Z" })
        assert.equal(1, fleet:admitted("/plan?user=ann&plan=100&used=70000000", 1))
        fleet:await_used(ANN, 70000000)
        assert.equal(0, fleet:admitted("/plan?user=ann&plan=100", 4))

        local slow = fleet.hosts[1]:connect():send("/plan?user=bob&plan=100&used=90&ms=700")
        fleet:await_used(ANN:gsub("ann", "bob"), 1)
        fleet:set_time("2028-05-06 00:00:05Z")
        assert.equal(200, slow:receive().status)
        assert.equal(100, fleet:admitted("/plan?user=bob&plan=100", 120))
    end)

    for fail, admitted in pairs({ ["local"] = { 4, 12 }, open = { 12, 12 }, close = { 0, 0 } }) do
        it("records what was admitted in an outage under fail " .. fail, function()
            local fleet = fleets.start(
                ("ratelimitly_fail %s;"):format(fail)
                    .. plan("period=month local_rate=2r/h cost=1 final_cost=1")
                    .. "ratelimitly_zone free bucket=free quota=5 period=month final_cost=3;",
                { policy = "single_round unit=100ms", at = "2028-05-05 12:00Z" }
            )
            fleet:allow_log("ratelimitly: timeout", "ratelimitly: .* recovered").server:stop()
            assert.same(admitted, { fleet:admitted("/plan?user=ann&plan=100", 12), fleet:admitted("/free", 12) })
            fleet:reload()
            fleet.server:start()
            fleet:await_used(ANN, admitted[1])
            fleet:await_used("--zone free", 3 * admitted[2])
        end)
    end

    it("of zero admits only what has been granted, until the period ends", function()
        local fleet = fleets.start(plan("period=week"), { at = "2028-05-07 23:00Z" })
        assert.near(3600, fleet:wait("/plan?user=ann&plan=0"), 10)
        local output = fleet:run("grant --zone plan --var arg_user=ann --var arg_plan=0 --tokens 7")
        assert.matches("^used      0\nremaining 7\nquota     7 until 2028%-05%-08T00:00:00Z\nid        %x+\n$", output)
        -- The command returns only once the top-up is on disk.
        fleet.server.process:signal("KILL")
        fleet.server.process:wait()
        fleet:restart_server()
        assert.equal('"plan";q=7;w=604800', fleet.hosts[1]:get("/plan?user=ann&plan=0").headers["ratelimit-policy"])
        assert.equal(4, fleet:admitted("/plan?user=ann&plan=0", 4))
        fleet:set_time("2028-05-08 00:00:01Z")
        assert.equal(0, fleet:admitted("/plan?user=ann&plan=0", 4))
    end)

    it("loses nothing to a control whose period_start is mistyped", function()
        local fleet = fleets.start(plan("period=month period_start=$arg_from"), { at = "2028-05-20 12:00Z" })
        local path = "/plan?user=ann&plan=100&from=2026-01-05"
        assert.equal(100, fleet:admitted(path, 104))
        for _, command in ipairs({ "peek ", "grant --tokens 1 ", "override --block --for 1s ", "reset " }) do
            for _, typo in ipairs({ "2026-01-15", "2026-01-02" }) do
                local output, code = fleet:try(command .. ANN .. " --var arg_from=" .. typo)
                assert.matches("counted until 2028%-06%-05T00:00:00Z, but the period_start .* %-%-id %x+", output)
                assert.equal(1, code)
            end
        end
        fleet:run("grant --tokens 1 --var arg_from=2027-03-05 " .. ANN)
        assert.equal(1, fleet:admitted(path, 8))
    end)

    it("that renders unusable, or whose start does, follows `invalid`", function()
        local fleet = fleets.start(plan("period=month period_start=$arg_start invalid=deny"))
        for query, complaint in pairs({
            ["plan=lots&start=2028-01-01"] = 'the quota of zone "plan" is "lots", not a whole number',
            ["plan=5&start=2028-02-30"] = 'the period_start of zone "plan" is "2028%-02%-30", not a timestamp',
        }) do
            local host = table.remove(fleet.hosts)
            assert.equal("429 invalid", host:result("/plan?user=ann&" .. query))
            host:await_log(complaint)
        end
    end)

    it("that has no room is refused and alerted, and no other is forgotten", function()
        -- From t/vectors.json: room for 100 buckets.
        local key = "rl-cookie1jggqqqqqqqqqqqqpqgpsgpgxquyqjzstpsxsurcszyfpx9q4zct3sxg6"
            .. "rvwp68slvsqqqqqrqqqqqpcqqqqryqqqqqkqzqqqg0axlc"
        local fleet = fleets.start(
            plan("period=month"),
            { key = key, policy = "single_round unit=300ms", at = "2028-05-05 12:00Z" }
        )
        local function each_user(number)
            return "/plan?plan=2&user=" .. number
        end
        assert.same(
            { 100, 100, 0 },
            { fleet:admitted(each_user, 150, 1), fleet:admitted(each_user, 150), fleet:admitted(each_user, 150) }
        )
        assert.equal(150, fleet.server:metric("quotas_refused_total"))
        fleet.server:await_log("full: there is no room for another quota")
        assert.matches("no room for another quota", fleet:try("grant " .. ANN .. " --tokens 1"))
        fleet:set_time("2028-06-05 12:00Z")
        assert.equal(1, fleet:admitted("/plan?plan=2&user=ann", 1))
    end)

    it("is in a backup that is taken under load, and comes back from it", function()
        local fleet = fleets.start(plan("period=month"), { at = "2028-05-05 12:00Z" })
        local load =
            world.spawn("wrk -t1 -c4 -d60s " .. system.quote(fleet.hosts[2]:url("/plan?user=busy&plan=99999999")))
        assert.equal(60, fleet:admitted("/plan?user=ann&plan=100", 60))
        local copy = world.dir() .. "/copy"
        local backup = ("ratelimitly backup %s %s"):format(fleet.server.state, copy)
        assert.matches("copy: 2 quotas, 0 overrides and 0 buckets", system.run(backup))
        assert.matches("exists, and a backup replaces nothing", (system.try(backup)))
        load:stop()
        assert.equal(0, fleet.server:metric("save_failures_total"))
        fleet.server.state = copy
        fleet:allow_log("ratelimitly: timeout"):restart_server()
        assert.equal(40, fleet:admitted("/plan?user=ann&plan=100", 60))
    end)

    it("is said to be only in memory by a server with no state file", function()
        world.server():await_log("quotas, bans and overrides are kept only in memory")
    end)
end)
