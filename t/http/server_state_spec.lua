local faults = require("support.faults")
local system = require("support.system")
local world = require("support.world")

local HOURLY = "/user?user=ann&rate=10"

local function gateway(server)
    return faults.nginx(world.reach(server))
end

local function used(server)
    return server:used("user=ann", "10r/h")
end

-- Until a save has begun and ended after now.
local function await_save(server)
    local since = system.now()
    system.await("a save", function()
        return server:metric("save_age_seconds") < system.now() - since - 0.05
    end)
end

local function crash(server)
    server.process:signal("KILL")
    server:stop()
end

local function refusal(server)
    local output, code = system.try("timeout 20 " .. server:command())
    assert.equal(1, code, output)
    assert.matches(server.state, output, 1, true)
    return output
end

describe("the local server's state", function()
    after_each(world.clean_up)

    for _, signal in ipairs({ "TERM", "INT" }) do
        it("has every grant after " .. signal .. " under load", function()
            local server = world.server({ state = true })
            local scope = "ratelimitly_zone big bucket=big rate=1000000r/1193h; scope big { ratelimitly zone=big; }"
            local nginx = faults.nginx(world.reach(server, "standard unit=100ms") .. scope)
            local allowed = 'ratelimitly_requests_total{scope="big",outcome="allowed"}'
            local load = world.spawn("wrk -t1 -c8 -d600s " .. nginx:allow_log("ratelimitly: timeout"):url("/big"))
            local began = system.now()
            system.await("some load", function()
                return (nginx:metric(allowed) or 0) > 2000
            end)
            server.process:signal(signal)
            server.process:wait()
            nginx:await_result("/big", "503 unavailable")
            load:stop()
            server:stop()
            server:start()
            local kept = server:used("big", "1000000r/1193h")
            local refilled = math.ceil((system.now() - began) / 4)
            assert.is_true(kept >= nginx:metric(allowed) - refilled and kept <= nginx:metric(allowed) + 8)
        end)
    end

    it("has what was saved after kill -9, time and again", function()
        local server = world.server({ state = true })
        local nginx = gateway(server)
        for round = 1, 5 do
            assert.equal("200 allowed", nginx:result(HOURLY))
            await_save(server)
            crash(server)
            server:start()
            assert.equal(round, used(server))
        end
    end)

    for name, case in pairs({
        ["the home folder"] = { "", "/.local/state/ratelimitly" },
        ["$XDG_STATE_HOME"] = { "STATE_DIRECTORY= XDG_STATE_HOME=@/xdg", "/xdg/ratelimitly" },
        ["$STATE_DIRECTORY"] = { "STATE_DIRECTORY=@/unit:@/other XDG_STATE_HOME=@/xdg", "/unit" },
    }) do
        it("outlasts restarts without --state, in " .. name, function()
            local dir = world.dir()
            local server = world.server({ state = "default", env = (("HOME=@ " .. case[1]):gsub("@", dir)) })
            local nginx, allowed = gateway(server), 0
            for _ = 1, 5 do
                allowed = allowed + (nginx:tally(HOURLY, 4)["200 allowed"] or 0)
                server:stop()
                server:start()
            end
            assert.equal(10, allowed)
            local path = ("%s%s/%d.state"):format(dir, case[2], server.port)
            assert.equal(path, server.process:output():match("state in (.*)\n"))
            assert.equal("700\n600\n", system.run(("stat -c %%a %s%s %s"):format(dir, case[2], path)))
        end)
    end

    it("is kept nowhere with --state none, or on port 0", function()
        for _, options in ipairs({ {}, { state = "default", port = 0 } }) do
            local server = world.server(options)
            server:stop()
            assert.equal("api.key\noutput\n", system.run("ls -A " .. server.dir))
        end
    end)

    it("names the ways out when its default place cannot be used", function()
        local server = world.server({ state = "default" })
        for cause, other in pairs({
            ["Not a directory"] = { address = "127.0.0.2:" .. server.port, env = "HOME=/dev/null" },
            ["another server is using it"] = { address = "127.0.0.2:" .. server.port },
        }) do
            local output = refusal(setmetatable(other, { __index = server }))
            assert.matches("give %-%-state FILE, or %-%-state none .*" .. cause, output)
        end
    end)

    for offset, expected in pairs({ ["+30m"] = 5, ["-30m"] = 0 }) do
        it(("refills %d of 10 an hour while the clock goes %s"):format(expected, offset), function()
            local server = world.server({ state = true })
            assert.same({ ["200 allowed"] = 10 }, (gateway(server):tally(HOURLY, 10)))
            server:stop()
            server.env = system.fake_clock("FAKETIME=" .. offset)
            server:start()
            assert.equal(10 - expected, used(server))
        end)
    end

    it("is not written while nothing is granted", function()
        local server = world.server({ state = true })
        local nginx = gateway(server)
        assert.equal("200 allowed", nginx:result("/one"))
        await_save(server)
        local stamp = "stat -c %y " .. server.state
        local before = system.run(stamp)
        system.await("the save to age", function()
            assert.equal("429 limited", nginx:result("/one"))
            return server:metric("save_age_seconds") > 1.5
        end)
        assert.equal(before, system.run(stamp))
    end)

    it("is refused to a second server, under any name, and the first goes on", function()
        local server = world.server({ state = true })
        system.run(("ln -s state %s/link"):format(server.dir))
        for _, path in ipairs({ server.state, server.dir .. "/link" }) do
            local second = setmetatable({ address = "127.0.0.1:0", state = path }, { __index = server })
            assert.matches("another server is using it", refusal(second))
        end
        assert.equal("200 allowed", gateway(server):result(HOURLY))
        await_save(server)
    end)

    it("is refused by name and left alone if it is damaged", function()
        local server = world.server({ state = true })
        gateway(server):get(HOURLY)
        server:stop()
        local good = system.read(server.state)
        for _, bad in ipairs({ "", "a note\n", good:sub(1, 5000), (good:gsub("records", "recordz")) }) do
            system.write(server.state, bad)
            assert.matches("it is damaged", refusal(server))
            assert.is_true(system.read(server.state) == bad)
        end
    end)

    it("is refused as a link to nothing, which is left alone", function()
        local server = world.server({ state = true })
        server:stop()
        system.run(("ln -sf unmounted/state %s"):format(server.state))
        assert.matches("a link to a file that does not exist", refusal(server))
        assert.equal("unmounted/state\n", system.run("readlink " .. server.state))
    end)

    for name, change in pairs({ removed = "", replaced = "&& cp away state" }) do
        it("that is " .. name .. " under the server fails each save, until it is back", function()
            local server = world.server({ state = true })
            system.run(("cd %s && mv state away %s"):format(server.dir, change))
            assert.same({ ["200 allowed"] = 3 }, (gateway(server):tally(HOURLY, 3)))
            server:await_log("state: saves failed .* removed or replaced")
            system.run(("cd %s && mv away state"):format(server.dir))
            server:await_log("state: saving works again")
            crash(server)
            server:start()
            assert.equal(3, used(server))
        end)
    end

    it("that cannot be written is logged and counted, and nothing is lost once it can", function()
        local server = world.server({ state = true })
        local nginx = gateway(server)
        local limit = "prlimit --pid " .. server.process.pid .. " --fsize="
        system.run(limit .. "4096:")
        assert.same({ ["200 allowed"] = 3 }, (nginx:tally(HOURLY, 3)))
        server:await_log("state: saves failed %(%d+%), and serving goes on")
        assert.same({ ["200 allowed"] = 4 }, (nginx:tally(HOURLY, 4)))
        assert.is_true(server:metric("save_failures_total") > 0)

        system.run(limit .. "unlimited:")
        server:await_log("state: saving works again")
        crash(server)
        server:start()
        assert.equal(7, used(server))
    end)
end)
