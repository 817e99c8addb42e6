local faults = require("support.faults")
local inspect = require("support.inspect")
local spellings = require("support.spellings")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local function one_zone(zone, settings)
    zone.bucket = zone.bucket or "b"
    local config =
        { fail = "close", status = { unavailable = 503 }, zones = { z = zone }, scopes = { api = scope({ "z" }) } }
    return tablex.update(config, settings or {})
end

local function decisions(nginx, by)
    return nginx:metric(('ratelimitly_decisions_total{by="%s"}'):format(by))
end

-- The tokens that a responder has been asked for, replays aside.
local function tokens_asked(responder)
    local seen, tokens = {}, 0
    for _, request in ipairs(responder:received("request")) do
        tokens = tokens + (seen[request.id] and 0 or request.resources[1].tokens)
        seen[request.id] = true
    end
    return tokens
end

describe("cache", function()
    after_each(world.clean_up)

    both("on a zone refuses a flood without asking, with the usual outcome and headers", function(start)
        local nginx = start(world.server(), one_zone({ rate = "3r/h", cache = "1m" }, { headers = "ietf" }))
        assert.same({ ["200 allowed"] = 3, ["429 limited"] = 97 }, (nginx:tally("/api", 100)))
        local headers = nginx:get("/api").headers
        assert.same({ '"z";r=0;t=1200', "1200" }, { headers.ratelimit, headers["retry-after"] })
        assert.same({ 4, 97 }, { decisions(nginx, "server"), decisions(nginx, "cache") })
        assert.equal(98, nginx:metric('ratelimitly_denials_total{zone="z",enforced="true"}'))
    end)

    both("at the top covers the zones that do not opt out, and ends", function(start)
        local responder = world.responder({ script = "reply { deficits = { 1 } }" })
        local config = one_zone({ rate = "1r/h" }, { cache = "2s" })
        config.zones.exact, config.scopes.exact = { bucket = "e", rate = "1r/h", cache = false }, scope({ "exact" })
        local nginx = start(responder, config)
        nginx:tally("/exact", 5)
        nginx:tally("/api", 5)
        assert.equal(6, #responder:received("request"))
        responder:script("reply()")
        nginx:await_result("/api", "200 allowed")
    end)

    both("on a guard sheds and recovers with no request waiting but the first", function(start)
        local responder = world.responder()
        local nginx = start(responder, {
            trackers = { t = { service = "s" } },
            guards = { g = { tracker = "t", threshold = "100ms", cache = "2s" } },
            scopes = { api = { rules = { { guards = { "g" } } } } },
        })
        assert.equal("200 allowed", nginx:result("/api"))
        responder:script("reply { latencies = { 500 } }")
        nginx:await_result("/api", "429 shed")
        responder:script("reply()")
        nginx:await_result("/api", "200 allowed")
        assert.same({ 1, 3 }, { decisions(nginx, "server"), #responder:received("request") })
    end)
end)

describe("lease", function()
    after_each(world.clean_up)

    both("answers a hot bucket from tokens that were granted, with few datagrams", function(start)
        local responder = world.responder()
        local nginx = start(responder, one_zone({ rate = "1000000r/s", lease = "10s" }))
        assert.same({ ["200 allowed"] = 5000 }, (nginx:tally("/api", 5000, 10)))
        assert.is_true(decisions(nginx, "lease") > 4000)
        assert.is_true(#responder:received("request") < 1000)
        assert.is_true(tokens_asked(responder) >= 5000)
    end)

    both("never spends a purchase that got no answer", function(start)
        local responder = world.responder({ script = "if request.resources[1].tokens == 1 then reply() end" })
        local policy = { kind = "single_round", unit = "500ms" }
        local nginx = start(responder, one_zone({ rate = "1000000r/s", lease = "10s" }, { policy = policy }))
        system.await("two purchases to be ignored", function()
            nginx:tally("/api", 20, 20)
            local purchases = 0
            for _, request in ipairs(responder:received("request")) do
                purchases = purchases + (request.resources[1].tokens > 1 and 1 or 0)
            end
            return purchases >= 2
        end)
        assert.equal(0, decisions(nginx, "lease"))
    end)
end)

describe("credit", function()
    after_each(world.clean_up)

    both("admits before the server has answered, and pays with the request's label", function(start)
        local responder = world.responder({ script = "reply { delay = 1 }" })
        local config = one_zone({ rate = "100r/h", credit = 3 }, { headers = "legacy" })
        config.scopes.api.label = "shop"
        local nginx = start(responder, config)
        for remaining = 99, 97, -1 do
            assert.equal(tostring(remaining), nginx:get("/api").headers["x-ratelimit-remaining"])
        end
        assert.equal("200 allowed", nginx:result("/api"))
        assert.same({ 3, 1 }, { decisions(nginx, "credit"), decisions(nginx, "server") })
        system.await("the debt to be paid", function()
            return tokens_asked(responder) == 4
        end)
        assert.equal("shop", responder:received("request")[1].label)
    end)

    both("ends when a payment is denied", function(start)
        local responder = world.responder({ script = "reply { deficits = { 1 } }" })
        local nginx = start(responder, one_zone({ rate = "100r/h", credit = 3 }))
        nginx:await_result("/api", "429 limited")
        assert.same({ ["429 limited"] = 20 }, (nginx:tally("/api", 20)))
        assert.is_true(decisions(nginx, "credit") <= 3)
    end)

    both("ends while the server is silent, and its debts are paid afterwards", function(start)
        local responder = world.responder({ script = "" })
        local policy = { kind = "single_round", unit = "200ms" }
        local nginx = start(responder, one_zone({ bucket = "$uri", rate = "100r/h", credit = 2 }, { policy = policy }))
        nginx:allow_log("ratelimitly: timeout")
        assert.same({ ["200 allowed"] = 2, ["503 unavailable"] = 1 }, (nginx:tally("/api/a", 3, 3)))
        assert.equal("503 unavailable", nginx:result("/api/b"))
        responder:script("reply()")
        system.await("the whole debt to be offered", function()
            local requests = responder:received("request")
            local latest = requests[#requests].resources[1]
            return latest.id == requests[1].resources[1].id and latest.tokens == 2
        end)
    end)
end)

describe("two workers behind a round trip of 10 ms", function()
    after_each(world.clean_up)

    -- A token refills in more time than the spec takes. A lease needs a term in which many do.
    for setting, most in pairs({ ["cache=1s"] = 2000, ["lease=100h"] = 2000, ["credit=5"] = 2005 }) do
        it(("admit at most %d of 20,000 for a limit of 2,000 under %s"):format(most, setting), function()
            local zone = ("ratelimitly_zone z bucket=b rate=2000r/100h %s; scope api { ratelimitly zone=z; }"):format(
                setting
            )
            local nginx = faults.nginx(world.reach(world.relay(world.server(), 10)) .. zone, { workers = 2 })
            local results, workers = nginx:tally("/api", 20000, 50)
            assert.equal(2, tablex.size(workers))
            assert.equal(20000, results["200 allowed"] + results["429 limited"])
            assert.is_true(results["200 allowed"] <= most and results["200 allowed"] >= 1900, results["200 allowed"])
            system.await("most to be decided by the workers", function()
                return decisions(nginx, "cache") > 15000
            end)
            assert.equal(setting:find("lease") ~= nil, decisions(nginx, "lease") > 0)
            inspect.await_pending(nginx, 0)
        end)
    end
end)
