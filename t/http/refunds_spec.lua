local fleets = require("support.fleet")
local system = require("support.system")
local world = require("support.world")

local BUDGET, MOST = 100000, 4096
local LIMITS = {
    -- It refills one token in 43 s.
    rate = "rate=100000r/1193h",
    quota = "quota=100000 period=month",
}

local function tokens(limit)
    return ("ratelimitly_zone llm bucket=llm %s cost=%d final_cost=$arg_used refund=on;"):format(limit, MOST)
end

describe("a refund", function()
    after_each(world.clean_up)

    for _, case in ipairs({
        { "rate", { embedded = true } },
        { "rate", {} },
        { "quota", { at = "2028-05-05 12:00Z" } },
        { "rate", { relay = "lossy", policy = "standard unit=60ms" } },
        { "quota", { relay = "lossy", policy = "standard unit=60ms", at = "2028-05-05 12:00Z" } },
    }) do
        local kind, options = unpack(case)
        local where = options.embedded and "embedded" or options.relay and "with 5% of datagrams lost" or "on a server"
        it(
            ("keeps 100 parallel calls within the budget, and leaves what they used: a %s, %s"):format(kind, where),
            function()
                local fleet, spent = fleets.start(tokens(LIMITS[kind]), options), 0
                local function used(number)
                    return number * 997 % MOST
                end
                repeat
                    local before = spent
                    for number, response in
                        ipairs(fleet:send(function(number)
                            return ("/llm?used=%d&ms=%d"):format(used(number), 1 + number % 7 * 30)
                        end, 100, 100))
                    do
                        spent = spent + (response.status == 200 and used(number) or 0)
                    end
                    assert.is_true(spent <= BUDGET, spent)
                    fleet:await_used("--zone llm", spent)
                until spent == before and spent > BUDGET - MOST
            end
        )
    end

    for where, options in pairs({ embedded = { embedded = true }, ["on a server"] = {} }) do
        it(
            "is not made for an empty or unusable final cost, or into a count that was reset since: " .. where,
            function()
                local fleet = fleets.start(tokens(LIMITS.rate), options):allow_log("the final cost of zone")
                assert.equal(2, fleet:admitted("/llm", 1) + fleet:admitted("/llm?used=many", 1))
                local slow = fleet.hosts[1]:connect():send("/llm?used=0&ms=2000")
                fleet:await_used("--zone llm", 3 * MOST)
                fleet:run("reset --zone llm")
                assert.equal(1, fleet:admitted("/llm?used=5000", 1))
                assert.equal(200, slow:receive().status)
                assert.equal(1, fleet:admitted("/llm?used=1", 1))
                fleet:await_used("--zone llm", 5001)
            end
        )

        it("gives a bucket nothing that an override spared it: " .. where, function()
            local fleet = fleets.start(tokens(LIMITS.rate), options)
            assert.equal(1, fleet:admitted("/llm?used=90000", 1))
            fleet:await_used("--zone llm", 90000)
            fleet:run("override --zone llm --allow --for 1h")
            assert.equal(6, fleet:admitted("/llm?used=100", 6))
            fleet:run("override --zone llm --rate 110000r/1193h --for 1h")
            assert.equal(4, fleet:admitted("/llm?used=100&ms=200", 4))
            fleet:await_used("--zone llm", 90400)
            assert.near(90400, tonumber(fleet:run("override --zone llm --clear"):match("used +(%d+)")), 1)
        end)
    end

    for _, fail in ipairs({ "open", "local" }) do
        it("leaves what was used before and during an outage, under fail " .. fail, function()
            local zone = tokens(LIMITS.rate .. " local_rate=1000000r/1193h")
            local fleet =
                fleets.start(("ratelimitly_fail %s;"):format(fail) .. zone, { policy = "single_round unit=100ms" })
            assert.equal(1, fleet:admitted("/llm?used=6000", 1))
            fleet:await_used("--zone llm", 6000)
            fleet:allow_log("ratelimitly: timeout", "ratelimitly: .* recovered").server:stop()
            assert.equal(61, fleet:admitted("/llm?used=100&ms=500", 60, 60) + fleet:admitted("/llm", 1))
            fleet.server:start()
            fleet:await_used("--zone llm", 12000 + MOST)
        end)
    end

    it("never takes a bucket above its size", function()
        local fleet = fleets.start("ratelimitly_zone z bucket=z rate=10r/s cost=10 final_cost=0 refund=on;")
        assert.equal(1, fleet:admitted("/z?ms=1100", 1))
        -- The refund is on its way.
        system.sleep(0.5)
        assert.equal(1, fleet:admitted("/z?ms=300", 4))
    end)

    it("never goes into a later period", function()
        local fleet = fleets.start(tokens(LIMITS.quota), { at = "2028-05-31 23:59:30Z", skew = 5 })
        local slow = {
            fleet.hosts[1]:connect():send("/llm?used=0&ms=1500"),
            fleet.hosts[2]:connect():send("/llm?used=0&ms=1500"),
        }
        fleet:await_used("--zone llm", 2 * MOST)
        fleet:set_time("2028-06-01 00:00:01Z")
        assert.equal(1, fleet:admitted("/llm?used=9000", 1))
        assert.same({ 200, 200 }, { slow[1]:receive().status, slow[2]:receive().status })
        assert.equal(2, fleet:admitted("/llm?used=1", 2))
        fleet:await_used("--zone llm", 9002)
    end)

    it("is made for a client that leaves, and by a worker that a reload is ending", function()
        local fleet = fleets.start(tokens(LIMITS.rate))
        local leaving = fleet.hosts[1]:connect():send("/llm?used=30&ms=500")
        local staying = fleet.hosts[2]:connect():send("/llm?used=12&ms=500")
        system.await("both to be admitted", function()
            return fleet:used("--zone llm") > 0
        end)
        leaving:close()
        fleet:reload()
        assert.equal(200, staying:receive().status)
        fleet:await_used("--zone llm", 42)
    end)
end)
