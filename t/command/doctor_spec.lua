local system = require("support.system")
local world = require("support.world")

local RULES = [[
    ratelimitly_zone only bucket=only rate=1r/h;
    ratelimitly_tracker backend service=backend;
    ratelimitly_guard fast tracker=backend threshold=1s;
    scope api { ratelimitly zone=only guard=fast; }
]]

local function doctor(directives, wrapper)
    local file = system.write(world.dir() .. "/ratelimitly.conf", directives)
    local output, code = system.try((wrapper or "") .. " ratelimitly doctor " .. file)
    assert.not_matches("qqqqyp", output, "the key is shown")
    return output, code
end

local function assert_fault(pattern, output, code)
    assert.matches("FAULT [^\n]*" .. pattern, output)
    assert.equal(1, code, output)
end

local function but(peer, changes)
    return setmetatable(changes, { __index = peer })
end

describe("ratelimitly doctor", function()
    after_each(world.clean_up)

    it("shows each server's round trip, and spends no token of a real bucket", function()
        local first, second = world.server({ id = 1 }), world.server({ id = 2, ip = "::1" })
        local directives = world.reach(first, nil, world.dns({ servers = { first, second } })) .. RULES
        local output, code = doctor(directives)
        assert.equal(0, code, output)
        assert.matches("ok +server 1 at 127.0.0.1:%d+: round trip [%d.]+ ms", output)
        assert.matches("ok +server 2 at %[::1%]:%d+: speaks protocol 2", output)
        assert.equal("200 allowed", world.nginx({ directives = directives }):result("/api"))
    end)

    it("tells a server that knows no quotas", function()
        local quota = "ratelimitly_zone plan bucket=plan quota=5 period=day;"
        assert.equal(0, select(2, doctor(world.reach(world.server()) .. quota)))
        assert_fault("does not answer for zones with quota", doctor(world.reach(world.responder()) .. quota))
    end)

    it("follows configure from an nginx.conf, as peek does", function()
        local nginx = world.nginx({ directives = world.reach(world.server()) .. RULES })
        assert.equal("200 allowed", nginx:result("/api"))
        local conf = nginx.dir .. "/nginx.conf"
        assert.matches("speaks protocol 2", system.run("ratelimitly doctor " .. conf))
        assert.matches("used +1\n", system.run("ratelimitly peek --bucket only --rate 1r/h " .. conf))
        assert.matches("has no key", (doctor("events {}")))
    end)

    for ours, theirs in pairs({ 2, 1 }) do
        it(("tells protocol %d from %d"):format(theirs, ours), function()
            local reach = world.reach(but(world.server({ protocol = theirs }), { protocol = ours }))
            assert_fault("set ratelimitly_protocol " .. theirs, doctor(reach .. RULES))
            local output, code = doctor(reach)
            assert.matches("warning [^\n]*once a guard or a report is used", output)
            assert.equal(0, code)
        end)
    end

    it("takes either protocol when none is set", function()
        for protocol = 1, 2 do
            local reach = world.reach(world.server({ protocol = protocol })):gsub("ratelimitly_protocol %d;", "")
            local output, code = doctor(reach .. RULES)
            assert.matches("ok +server [^\n]*speaks protocol " .. protocol, output)
            assert.equal(0, code, output)
        end
    end)

    it("tells a skewed clock", function()
        local output, code = doctor(world.reach(world.server()), system.fake_clock("FAKETIME=+10m"))
        assert_fault("clock is about %d+ s ahead of the server's", output, code)
        assert.near(600, tonumber(output:match("about (%d+) s")), 10)
    end)

    it("tells a round trip longer than the horizon", function()
        local responder = world.responder({ script = "reply({ delay = 0.2 })" })
        assert_fault("longer than the horizon of 60 ms", doctor(world.reach(responder, "standard")))
    end)

    it("does not take a very late reply for silence", function()
        local responder =
            world.responder({ script = "reply({ delay = count <= 3 and 2.7 or request.guards[1] and 0 or 60 })" })
        assert_fault("round trip 2%d%d%d.%d+ ms is longer", doctor(world.reach(responder)))
    end)

    it("tells a closed port", function()
        local server = world.server()
        server:stop()
        assert_fault("the port is closed", doctor(world.reach(server)))
    end)

    it("lists the suspects of a silence that it cannot explain", function()
        local wrong_key = world.keygen()
        assert_fault(
            "Suspects: a wrong or revoked key; UDP blocked",
            doctor(world.reach(but(world.server(), { key = wrong_key })))
        )
    end)

    it("suspects a newer protocol when a key of format 2 gets no reply", function()
        local server = but(world.server({ key = world.keygen() }), { key = world.keys.minute })
        assert_fault("Suspects: .*the key is of format 2", doctor(world.reach(server)))
    end)

    it("clears the key when another server takes it, and sees a wrong server ID", function()
        local misnamed, silent = but(world.responder({ id = 9 }), { id = 1 }), world.responder({ id = 2, script = "" })
        local output, code = doctor(world.reach(silent, nil, world.dns({ servers = { misnamed, silent } })))
        assert_fault("server 1 at .-replies as server 9", output, code)
        assert_fault("server 2 at .-the key and the clock work elsewhere", output, code)
    end)

    it("tells a name without servers", function()
        local peer = { key = world.keys.aes, protocol = 2 }
        assert_fault("dns: .-_ratelimitly._udp.rl.test.-no SRV record", doctor(world.reach(peer, nil, world.dns())))
    end)
end)
