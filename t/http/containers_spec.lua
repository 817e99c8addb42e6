-- What Compose and Kubernetes need: a server by its host name, and a key in the environment.
local faults = require("support.faults")
local system = require("support.system")
local world = require("support.world")

local function reach(server, host, dns, policy)
    local named = { key = server.key, protocol = 2, address = host .. ":" .. server.port }
    return world.reach(named, policy) .. ("ratelimitly_dns_resolver %s;"):format(dns.address)
end

local function at(server, ttl)
    return { ttl = ttl, extra = "host-record=limits.test," .. server.ip }
end

local function command(name, directives, env)
    local file = system.write(world.dir() .. "/ratelimitly.conf", directives)
    return system.try(("env %s ratelimitly %s %s"):format(env or "", name, file))
end

describe("a server given by its host name", function()
    after_each(world.clean_up)

    it("is found in the hosts file, with no query", function()
        local server, dns = world.server(), world.dns()
        assert.equal("200 allowed", faults.nginx(reach(server, "localhost", dns)):result("/one"))
        assert.equal(0, dns:queries("A"))
    end)

    it("is charged once for a request that goes to both its addresses", function()
        local server = world.server()
        local dns = world.dns({ extra = "host-record=limits.test,127.0.0.1,::ffff:127.0.0.1" })
        local nginx = faults.nginx(reach(server, "limits.test", dns))
        assert.same({ ["200 allowed"] = 3, ["429 limited"] = 1 }, (nginx:tally("/user?user=a&rate=3", 4)))
        assert.is_true(server:metric('decisions_total{outcome="replayed"}') >= 3)
    end)

    it("is followed to a new address when its TTL ends", function()
        local first = world.server()
        local second = world.server({ ip = "127.0.0.2", port = first.port })
        local dns = world.dns(at(first, 1))
        local nginx = faults.nginx(reach(first, "limits.test", dns))
        assert.same({ "200 allowed", "429 limited" }, { nginx:result("/one"), nginx:result("/one") })
        nginx:allow_log("ratelimitly: dns")
        dns:publish(at(second, 1))
        nginx:await_result("/one", "200 allowed")
        assert.equal(1, second:metric('decisions_total{outcome="granted"}'))
    end)

    it("is looked up again before its TTL ends only if it goes silent", function()
        local first = world.server()
        local second = world.server({ ip = "127.0.0.2", port = first.port })
        local dns = world.dns(at(first, 600))
        local nginx = faults.nginx(reach(first, "limits.test", dns, "standard unit=200ms"))
        assert.equal("200 allowed", nginx:result("/many"))
        dns:publish(at(second, 600))
        system.sleep(2.5)
        assert.equal(0, dns:queries("A"))
        first:stop()
        nginx:allow_log("ratelimitly: timeout"):await_result("/many", "200 allowed")
    end)

    it("keeps its last address while look-ups fail, even across a reload", function()
        local server = world.server()
        local dns = world.dns(at(server, 1))
        local nginx = faults.nginx(reach(server, "limits.test", dns))
        assert.equal("200 allowed", nginx:result("/one"))
        dns:publish({})
        nginx:await_log("dns: the look%-up of limits.test failed: it has no address; 1 servers are known")
        nginx:allow_log("ratelimitly: dns")
        assert.equal("429 limited", nginx:result("/one"))
        dns:stop()
        nginx:reload()
        assert.equal("429 limited", nginx:result("/one"))
    end)

    it("follows the fail policy until it has an address", function()
        local server, dns = world.server(), world.dns()
        local nginx = faults.nginx(reach(server, "limits.test", dns))
        assert.equal("503 unavailable", nginx:allow_log("ratelimitly: dns", "ratelimitly: no_server"):result("/one"))
        dns:publish(at(server))
        nginx:await_result("/one", "200 allowed")
    end)

    it("is examined by doctor, which says when it has no address", function()
        local server = world.server()
        local dns = world.dns(at(server))
        local output, code = command("doctor", reach(server, "limits.test", dns))
        assert.matches("ok +dns: limits.test:%d+ is at 127.0.0.1:%d+\nok +server 127.0.0.1:%d+: round trip", output)
        assert.equal(0, code)
        output, code = command("doctor", reach(server, "gone.test", dns))
        assert.matches("FAULT +dns: the look%-up of gone.test failed: it has no address", output)
        assert.equal(1, code)
    end)
end)

describe("a server that has moved behind a NAT", function()
    after_each(world.clean_up)

    -- As with a stale conntrack entry, the ports that were in use reach nobody for as long as they are used.
    local FIRST_TWO_PORTS_ARE_DEAD = [[
        _G.first = first or request.source_port
        _G.second = second or request.source_port ~= first and request.source_port
        if request.source_port ~= first and request.source_port ~= second then reply() end
    ]]

    it("is reached from a new port, and from another while the silence lasts", function()
        local responder = world.responder({ script = FIRST_TWO_PORTS_ARE_DEAD })
        local nginx = faults.nginx(world.reach(responder, "standard unit=100ms")):allow_log("ratelimitly: timeout")
        nginx:await_result("/many", "200 allowed", 10)
    end)

    it("is reached by the next request, however seldom requests come", function()
        local responder = world.responder({ script = "" })
        local nginx = faults.nginx(world.reach(responder, "standard")):allow_log("ratelimitly: timeout")
        nginx:get("/many")
        system.sleep(2.5)
        nginx:get("/many")
        local requests = responder:received("request")
        assert.not_equal(requests[1].source_port, requests[#requests].source_port)
    end)
end)

describe("auth_key_env", function()
    after_each(world.clean_up)

    local function from_variable(server, name)
        return (world.reach(server):gsub("auth_key %S+", "auth_key_env " .. name .. ";"))
    end

    it("gives nginx its key, at the start and at a reload, and doctor too", function()
        local server = world.server()
        local env = "LIMITS_KEY=" .. system.quote(server.key .. "\r\n")
        local nginx = faults.nginx(from_variable(server, "LIMITS_KEY"), { env = env })
        assert.equal("200 allowed", nginx:result("/one"))
        nginx:reload()
        assert.equal("429 limited", nginx:result("/one"))
        assert.equal(0, select(2, command("doctor", from_variable(server, "LIMITS_KEY"), env)))
    end)

    it("gives the library its key in a worker, if nginx keeps the variable", function()
        local server = world.server()
        local fields = world.reach_fields(server):gsub('auth_key = ".-"', "auth_key_env = ngx.var.arg_name")
        local nginx = world.nginx({
            directives = "",
            env = ("KEPT=%s LOST=%s"):format(server.key, server.key),
            main = "env KEPT;",
            server = ([[location / { content_by_lua_block {
                local client, err = require("resty.ratelimitly.client").new({ %s })
                ngx.print(err or client:check({ resources = { { bucket = "a", rate = "1r/h" } } }).outcome)
            } }]]):format(fields),
        })
        assert.equal("allowed", nginx:get("/?name=KEPT").body)
        assert.matches('"LOST" is not set; .* an env directive', nginx:get("/?name=LOST").body)
    end)

    it("is refused with its cause, and never shows a key", function()
        local server = { key = world.keys.aes, protocol = 2, address = "127.0.0.1:1" }
        for _, case in ipairs({
            { "LIMITS_KEY", "", '"LIMITS_KEY" is not set' },
            { "LIMITS_KEY", "LIMITS_KEY=", '"LIMITS_KEY" is not set' },
            { "LIMITS_KEY", "LIMITS_KEY=" .. server.key:sub(1, -2), '"LIMITS_KEY": ' },
            { "$LIMITS_KEY", "LIMITS_KEY=" .. server.key, "with no %$" },
            { server.key, "", "must be a variable's name" },
        }) do
            local output, code = command("check", from_variable(server, case[1]), case[2])
            assert.matches("ratelimitly.conf:1: .*" .. case[3], output)
            assert.not_matches(server.key:sub(30, 50), output)
            assert.equal(1, code)
        end
    end)
end)
