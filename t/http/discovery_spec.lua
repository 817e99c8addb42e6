local world = require("support.world")

local RULES = "ratelimitly_fail close; ratelimitly_zone z bucket=z rate=9r/s; scope api { ratelimitly zone=z; }"

local function srv(target, peer)
    return ("srv-host=_ratelimitly._udp.rl.test,%s,%d\nhost-record=%s,%s\n"):format(target, peer.port, target, peer.ip)
end

describe("discovery", function()
    after_each(world.clean_up)

    for _, ip in ipairs({ "127.0.0.1", "::1" }) do
        it("finds a server at " .. ip .. " through a name server there, and `server` reaches it too", function()
            local server = world.server({ ip = ip })
            for _, dns in ipairs({ world.dns({ ip = ip, servers = { server } }), false }) do
                local nginx = world.nginx({ directives = world.reach(server, nil, dns) .. RULES })
                assert.equal("200 allowed", nginx:result("/api"))
            end
        end)
    end

    it("skips targets that name no server ID", function()
        local responder, other = world.responder({ id = 7 }), world.responder()
        local records = srv("s-7.rl.test", responder)
        for _, label in ipairs({ "www", "s-x", "s-1x", "s1", "x.s-1", "s-18446744073709551616" }) do
            records = records .. srv(label .. ".rl.test", other)
        end
        local nginx = world.nginx({ directives = world.reach(responder, nil, world.dns({ extra = records })) .. RULES })
        assert.equal("200 allowed", nginx:result("/api"))
        assert.same({}, other:received("request"))
    end)

    it("takes an upper-case S-", function()
        -- dnsmasq folds the case of an srv-host, so this record is spelt in bytes.
        local responder = world.responder({ id = 7 })
        local target = ("\3S-7\2rl\4test\0"):gsub(".", function(byte)
            return ("%02x"):format(byte:byte())
        end)
        local records = "dns-rr=_ratelimitly._udp.rl.test,33,00000000%04x%s\nhost-record=s-7.rl.test,127.0.0.1"
        local dns = world.dns({ extra = records:format(responder.port, target) })
        assert.equal(
            "200 allowed",
            world.nginx({ directives = world.reach(responder, nil, dns) .. RULES }):result("/api")
        )
    end)

    it("sends to every address of a target", function()
        local v4 = world.responder({ script = "" })
        local v6 = world.responder({ ip = "::1", port = v4.port })
        local dns = world.dns({ extra = srv("s-1.rl.test", { ip = "127.0.0.1,::1", port = v4.port }) })
        assert.equal("200 allowed", world.nginx({ directives = world.reach(v4, nil, dns) .. RULES }):result("/api"))
        assert.equal(v6:received("request", 1)[1].id, v4:received("request", 1)[1].id)
    end)

    it("never falls back to the bare name", function()
        local responder, dns = world.responder(), world.dns({ extra = "host-record=rl.test,127.0.0.1" })
        local nginx = world.nginx({ directives = world.reach(responder, nil, dns) .. RULES })
        assert.equal("429 unavailable", nginx:result("/api"))
        nginx:allow_log("ratelimitly: no_server"):await_log("_ratelimitly._udp.rl.test. failed: there is no SRV record")
        assert.not_matches("query%[A+%]", dns.process:output())
    end)

    for _, case in ipairs({
        "resolver {{dns}} valid=10s ipv6=off;",
        "ratelimitly_resolver {{dns}};",
        "resolver {{other}}; ratelimitly_dns_resolver {{dns}};",
    }) do
        it("asks the right name server with " .. case, function()
            local server = world.server()
            local dns, other = world.dns({ servers = { server } }), world.dns()
            local nginx = world.nginx({
                values = { dns = dns.address, other = other.address },
                directives = world.reach(server, nil, dns):gsub("ratelimitly_dns_resolver .-;", case) .. RULES,
            })
            assert.equal("200 allowed", nginx:result("/api"))
            assert.equal(0, other:queries())
        end)
    end

    it("decides a request though one address cannot be sent to, and fails it at once if none can", function()
        local v6, v4 = world.responder({ ip = "::1", id = 1 }), world.responder({ id = 2 })
        local function start(servers)
            local reach = world.reach(v4, nil, world.dns({ servers = servers }))
            return world.nginx({ directives = reach .. "ratelimitly_bind 127.0.0.1;" .. RULES })
        end
        assert.equal("200 allowed", start({ v6, v4 }):allow_log("cannot send to %[::1%]"):result("/api"))
        local nginx = start({ v6 })
        assert.equal("429 unavailable", nginx:result("/api"))
        nginx:allow_log("ratelimitly: send: "):await_log("cannot send to %[::1%]")
        assert.same({}, v6:received("request"))
    end)
end)

describe("bind", function()
    after_each(world.clean_up)

    it("chooses the source address", function()
        local responder = world.responder()
        local nginx = world.nginx({ directives = world.reach(responder) .. "ratelimitly_bind 127.0.0.9;" .. RULES })
        assert.equal("200 allowed", nginx:result("/api"))
        assert.equal("127.0.0.9", responder:received("request")[1].source_ip)
    end)
end)

describe("debug", function()
    after_each(world.clean_up)

    it("logs DNS, ports, decisions and reports, but no key, and only when it is on", function()
        local responder = world.responder()
        local directives = world.reach(responder, nil, world.dns({ servers = { responder } }))
            .. [[
            ratelimitly_zone z bucket=checkout rate=100r/s;
            ratelimitly_tracker t service=t;
            scope api { ratelimitly zone=z; ratelimitly_report t; }
        ]]
        local quiet = world.nginx({ log_level = "info", directives = directives })
        assert.equal("200 allowed", quiet:result("/api"))
        local nginx = world.nginx({ log_level = "info", directives = directives .. "ratelimitly_debug on;" })
        assert.equal("200 allowed", nginx:result("/api"))
        for _, topic in ipairs({ "DNS gave", "sending from", ".*f5cf3ad8b8406854b596ba3614f16eff", "reported" }) do
            nginx:await_log("%[info%].* ratelimitly: debug: " .. topic)
        end
        assert.is_nil(nginx:log():find(responder.key:sub(30, 50), 1, true))
        quiet:stop()
        assert.same({}, quiet:log_lines("ratelimitly: debug"))
    end)
end)
