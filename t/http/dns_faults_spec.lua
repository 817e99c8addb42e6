local faults = require("support.faults")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

describe("discovery", function()
    after_each(world.clean_up)

    -- A day of negative caching, which must be ignored.
    local NXDOMAIN = { extra = "dns-rr=rl.test,6,00000000000100015180000151800001518000015180" }

    local function start(records)
        local server = world.server()
        local dns = world.dns(records or { servers = { server }, ttl = 1 })
        local nginx = faults.nginx(world.reach(server, nil, dns))
        return nginx:allow_log("ratelimitly: dns", "ratelimitly: no_server"), dns, server
    end

    it("recovers from a name server that is down at start", function()
        local server, dns = world.server(), world.dns()
        dns:stop()
        local nginx = faults.nginx(world.reach(server, "standard unit=200ms", dns))
        nginx:allow_log("ratelimitly: no_server", "ratelimitly: timeout")
        assert.equal("503 unavailable", nginx:result("/many"))
        nginx:await_log("ratelimitly: dns: .* 0 servers are known")
        dns:publish({ servers = { server } })
        nginx:await_result("/many", "200 allowed")
        nginx:await_log("ratelimitly: dns: recovered")
    end)

    for name, begin in pairs({
        NXDOMAIN = function(dns)
            dns:publish(NXDOMAIN)
            return "there is no SRV record"
        end,
        SERVFAIL = function(dns)
            dns:stop()
            dns.process = world.spawn("scripts/luajit t/support/failing_dns.lua " .. dns.port)
            system.await("a query", function()
                return dns.process:output():find("query")
            end)
            return "look%-up"
        end,
        silence = function(dns)
            inspect.freeze(dns.process.pid)
            return "timed out"
        end,
        ["a target without an address"] = function(dns, server)
            dns:publish({ extra = "srv-host=_ratelimitly._udp.rl.test,s-1.gone.rl.test," .. server.port })
            return "no address for s%-1.gone"
        end,
    }) do
        it("keeps the known servers through " .. name .. " and a reload, then adopts a new one", function()
            local nginx, dns, server = start()
            assert.equal("200 allowed", nginx:result("/one"))
            nginx:await_log("ratelimitly: dns: .*" .. begin(dns, server) .. ".* 1 servers are known")
            assert.equal("429 limited", nginx:result("/one"))
            nginx:reload()
            assert.equal("429 limited", nginx:result("/one"))
            dns:publish({ servers = { world.server({ id = 2 }) } })
            nginx:await_result("/one", "200 allowed")
        end)
    end

    for name, case in pairs({
        ["TTL 0"] = { result = "200 allowed", pause = 5 },
        NXDOMAIN = { result = "503 unavailable", pause = 1, records = NXDOMAIN },
    }) do
        it("asks again at its own pace under " .. name .. ", whatever the traffic", function()
            local server, began = world.server(), system.now()
            local dns = world.dns(case.records or { servers = { server }, ttl = 0 })
            local nginx = faults.nginx(world.reach(server, nil, dns))
            nginx:allow_log("ratelimitly: dns", "ratelimitly: no_server")
            system.await("a second query", function()
                assert.same({ [case.result] = 200 }, (nginx:tally("/many", 200, 50)))
                return dns:queries() >= 2
            end)
            assert.is_true(dns:queries() <= 1 + (system.now() - began) / case.pause)
        end)
    end

    it("takes a shuffled answer for the same servers", function()
        local servers = { world.server({ id = 1 }), world.server({ id = 2 }), world.server({ id = 3 }) }
        local dns = world.dns({ servers = servers, ttl = 1 })
        local nginx = faults.nginx(world.reach(servers[1], nil, dns) .. "ratelimitly_debug on;", { log_level = "info" })
        nginx:allow_log("ratelimitly: dns"):await_log("DNS gave the servers")
        dns:publish({ servers = { servers[3], servers[1], servers[2] }, ttl = 1 })
        system.await("two queries", function()
            return dns:queries() >= 2
        end)
        assert.equal("200 allowed", nginx:result("/many"))
        assert.equal(1, #nginx:log_lines("DNS gave the servers"))
    end)

    it("asks again over TCP when an answer is truncated", function()
        local server, records = world.server({ id = 1 }), {}
        for id = 1, 60 do
            records[id] = { id = id, ip = server.ip, port = server.port }
        end
        local nginx = start({ servers = records, extra = "edns-packet-max=512" })
        nginx:await_metric("ratelimitly_known_servers", 60)
        assert.equal("200 allowed", nginx:result("/many"))
    end)

    for answer, other in pairs({ NXDOMAIN = {}, REFUSED = { extra = "server=/rl.test/#" } }) do
        it("takes a slower name server's records over another's quick " .. answer, function()
            local server = world.server()
            local knowing = world.relay(world.dns({ servers = { server } }), 20)
            local ignorant = world.dns(other)
            local pair = { name = knowing.name, address = knowing.address .. " " .. ignorant.address }
            local nginx = faults.nginx(world.reach(server, nil, pair))
            assert.equal("200 allowed", nginx:result("/many"))
            assert.is_true(ignorant:queries() > 0)
        end)
    end

    it("says that a reserved name is not looked up", function()
        local dns = world.dns()
        for _, zone in ipairs({ "localhost", "invalid", "onion" }) do
            local nginx =
                faults.nginx(world.reach(world.server(), nil, { name = "limits." .. zone, address = dns.address }))
            nginx:await_log("dns: no name server is asked for .* names under " .. zone .. ". are reserved")
        end
    end)
end)
