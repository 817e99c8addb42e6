-- The plugins in each way to deploy their gateway.
local gateways = require("support.gateways")
local system = require("support.system")
local world = require("support.world")

local join, statuses = gateways.join, gateways.statuses

local MODES =
    { [gateways.kong] = { false, "postgres", "hybrid" }, [gateways.apisix] = { false, "etcd", "decoupled", "api" } }

-- As 0.1.0 stores `day: 2`, less the key.
local RELEASED = [[{
    "second": null, "minute": null, "hour": null, "day": 2, "month": null, "year": null, "limit_by": "consumer",
    "header_name": null, "path": null, "fault_tolerant": false, "hide_client_headers": false, "error_code": 429,
    "error_message": "API rate limit exceeded", "auth_key": "%s", "auth_key_file": null, "auth_key_env": null,
    "server": "%s", "dns_srv": null, "dns_resolver": null, "protocol": 2, "delivery": null, "bind": null,
    "breaker": null, "debug": null, "fail": null, "cache": null, "lease": null, "credit": null, "dry_run": false,
    "cost_header": "X-Cost", "guard": null, "policy": null, "sync_rate": null
}]]

for _, gateway in ipairs(gateways.both) do
    for _, mode in ipairs(MODES[gateway]) do
        describe(("%s in the mode %s"):format(gateway.name, mode or "of a file"), function()
            after_each(world.clean_up)

            it("has host memory with no snippet, which outlasts a reload and the death of every worker", function()
                local routes = { a = { ratelimitly = join({ server = "embedded" }, gateway.daily(30)) } }
                local node = gateway.start(routes, { workers = 4, mode = mode or nil })
                local function tally(count)
                    -- Each worker learns of the routes by itself.
                    system.await("every worker to have the routes", function()
                        return node:tally("/generation" .. node.generation, 40, 40)["200 nil"] == 40
                    end)
                    return (node:tally("/a", count, 10))
                end
                assert.same({ ["200 nil"] = 10 }, tally(10))
                node:reload()
                assert.same({ ["200 nil"] = 10 }, tally(10))

                local killed = node:workers()
                for _, pid in ipairs(killed) do
                    system.signal(pid, "KILL")
                end
                system.await_exit(killed)
                node:allow_log("exited on signal 9", "stale readers"):await_routes()
                assert.same({ ["200 nil"] = 10, [gateway.refusal .. " nil"] = 30 }, tally(40))
                assert.equal(30, node:metric('ratelimitly_requests_total{scope="a",outcome="allowed"}'))
            end)
        end)
    end
end

describe("a gateway's database", function()
    after_each(world.clean_up)

    it("in Kong, opens the settings that the first release stored", function()
        local server = world.server()
        local routes = { a = { ratelimitly = join(gateways.reach(server), { day = 1 }) } }
        local node = gateways.kong.start(routes, { mode = "postgres" })
        node:stop()
        node.sql(("UPDATE plugins SET config = '%s'"):format(RELEASED:format(server.key, server.address)))
        node:run("start")
        assert.equal("200 200 429", statuses(node:await_routes(), 3, "/a"))
    end)

    it("in APISIX, refuses metadata whose key is none, and takes a key that it has encrypted", function()
        local routes = { a = { ratelimitly = gateways.apisix.daily(2) } }
        local node = gateways.apisix.start(routes, { mode = "etcd", metadata = gateways.reach(world.server()) })
        for _, key in ipairs({ "/etc/ratelimitly/api.key", "env://K", "${K}" }) do
            local status, body = node:put("plugin_metadata/ratelimitly", { auth_key = key })
            assert.equal(400, status)
            assert.matches("auth_key: ", body)
        end
        assert.equal("200 200 503", statuses(node, 3, "/a"))
    end)
end)
