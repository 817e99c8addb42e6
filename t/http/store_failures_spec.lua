local socket = require("socket")
local stores = require("support.stores")
local system = require("support.system")
local world = require("support.world")

local LIMIT = stores.LIMIT

describe("two copies on one store, under load,", function()
    after_each(world.clean_up)

    it("cost no decision and admit exactly the limit, as copies, scripts and connections are lost", function()
        local redis = world.redis()
        local load = stores.load(redis)
        for _, signal in ipairs({ "KILL", "TERM" }) do
            for _, copy in ipairs(load.fleet.copies) do
                copy.process:signal(signal)
                copy.process:wait()
                load:await_more()
                copy:stop()
                copy:start()
                load:await_more()
            end
        end
        -- With one copy, no other covers for it.
        load.fleet.copies[2]:stop()
        for _, command in ipairs({ "script flush", "client kill type normal" }) do
            for _ = 1, 3 do
                redis:call(command)
                load:await_more()
            end
        end
        assert.equal(0, load.fleet.server:metric('drops_total{reason="store"}'))
        load.fleet.copies[2]:start()
        assert.equal(0, load:count("limited"))
        assert.same({ LIMIT, LIMIT }, load:finish())
        assert.equal(0, load:undecided())
        assert.matches("keys=(%d+),expires=%1,", redis:call("info keyspace"))
    end)

    it("are silent and unhealthy while the store is stopped, and charge none of it afterwards", function()
        local redis = world.redis()
        local load = stores.load(redis, "standard unit=100ms")
        local fleet = load.fleet:allow_log("ratelimitly: timeout", "ratelimitly: .* recovered")
        -- A reply that the stop catches on its way would be a charge with no admission.
        load:pause()
        system.sleep(0.3)
        redis.process:signal("STOP")
        load:run(6, 10)
        system.sleep(2)
        assert.same({ 503, 0 }, { fleet.server:get("/healthz").status, fleet.server:metric("store_up") })
        assert.matches("its store 127.0.0.1:%d+ does not answer", (fleet:try("doctor")))
        -- So would one that is decided just as its gateway gives up.
        load:pause()
        system.sleep(0.5)
        redis.process:signal("CONT")
        fleet.server:await_log("store: it answers again")
        load:run(6, 10)
        load:await_more()
        assert.is_true(load:undecided() > 20)
        assert.same({ LIMIT, LIMIT }, load:finish())
        assert.equal(200, fleet.server:get("/healthz").status)
        fleet.server:await_log("store: nothing is decided, because [^\n]+ does not answer\n.*store: it answers again")
    end)

    for name, start in pairs({ Sentinel = stores.sentinels, Cluster = stores.cluster }) do
        it(("recover from a %s failover with no operator"):format(name), function()
            local store = start()
            local _, admitted, load = stores.fail_over(store)
            assert.near(LIMIT, admitted[1], 50)
            assert.near(LIMIT, admitted[2], 50)
            assert.not_matches("lost its counts", load.fleet.server.process:output())
        end)
    end

    it("decide nothing while a Cluster moves their slot, and lose no count", function()
        local store = stores.cluster()
        local load = stores.load(store)
        load.fleet:allow_log("ratelimitly: timeout", "ratelimitly: .* recovered")
        local finish_move = stores.move_slot(store)
        load.fleet.server:await_log("store: nothing is decided")
        finish_move()
        load:await_more()
        assert.same({ LIMIT, LIMIT }, load:finish())
    end)

    it("follow a primary that is replaced while it lives, and stay with one whose Sentinels are gone", function()
        local store = stores.sentinels()
        local _, admitted, load = stores.hand_over(store)
        -- What the old primary took after its replica had left it is admitted again.
        assert.is_true(LIMIT - 50 <= admitted[1] and admitted[1] < LIMIT + 3000, admitted[1])
        for _, node in ipairs({ store.primary, unpack(store.sentinels) }) do
            node:stop()
        end
        system.sleep(0.5)
        assert.equal(0, load.fleet:admitted("/rate", 8))
    end)
end)

describe("a copy that is far away", function()
    after_each(world.clean_up)

    it("charges nothing that another has decided, though it hears of it long after the horizon", function()
        local redis = world.redis()
        local near, far = world.server({ store = redis.flag }), world.server({ store = redis.flag })
        local both = { key = near.key, protocol = 2, address = near.address .. " " .. world.relay(far, 1600).address }
        local nginx = world.nginx({
            directives = world.reach(both, "single_round unit=400ms")
                .. "ratelimitly_zone z bucket=z rate=20r/100h; scope z { ratelimitly zone=z; }",
        })
        assert.same({ ["200 allowed"] = 5 }, nginx:tally("/z", 5))
        system.await("the far copy to answer", function()
            return far:metric('decisions_total{outcome="replayed"}') == 5
        end)
        assert.equal(5, near:used("z", "20r/100h"))
    end)
end)

describe("a copy with a slow store", function()
    after_each(world.clean_up)

    it("charges hardly any request that its gateway has given up, under the default policy", function()
        local server = world.server({ store = "--store redis://" .. world.relay(world.redis(), 40, "tcp").address })
        local nginx = world.nginx({
            directives = world.reach(server, "standard")
                .. "ratelimitly_fail close; ratelimitly_zone z bucket=z rate=9999r/1000h;"
                .. "scope z { ratelimitly zone=z; }",
        })
        nginx:allow_log("ratelimitly: timeout", "ratelimitly: .* recovered")
        local pauses = system.write(nginx.dir .. "/pauses.lua", "function delay() return math.random(1, 100) end")
        local function count(outcome)
            return nginx:metric(('ratelimitly_requests_total{scope="z",outcome="%s"}'):format(outcome)) or 0
        end
        system.await("some requests to be decided in time, and some not", function()
            system.run(("wrk -t1 -c10 -d2s -s %s %s"):format(pauses, nginx:url("/z")))
            return count("allowed") > 50 and count("unavailable") > 50
        end)
        system.sleep(0.5)
        assert.near(count("allowed"), server:used("z", "9999r/1000h"), count("unavailable") / 4)
    end)

    it("drops what it cannot decide in time, in bounded memory, and keeps no queue for afterwards", function()
        local slow = world.relay(world.redis(), 200, "tcp")
        local server = world.server({ store = "--store redis://" .. slow.address })
        local tape = world.relay(server, 0, "taped")
        local nginx = world.nginx({
            directives = world.reach(tape) .. "ratelimitly_zone z bucket=z rate=9r/h; scope z { ratelimitly zone=z; }",
        })
        assert.equal("200 allowed", nginx:result("/z"))
        local function resident_kb()
            return tonumber(system.read("/proc/" .. server.process.pid .. "/status"):match("VmRSS:%s*(%d+)"))
        end
        local datagram = require("mime").unb64(tape.process:output():match("taped (%S+)"))
        local before, udp = resident_kb(), assert(socket.udp4())
        repeat
            for _ = 1, 100000 do
                udp:sendto(datagram, "127.0.0.1", server.port)
            end
        until server:metric('drops_total{reason="late"}') > 30000
        assert.is_true(resident_kb() - before < 20000)
        system.sleep(2.5)
        assert.equal("200 allowed", nginx:result("/z"))
    end)
end)
