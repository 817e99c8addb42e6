-- The benchmark of `make gateways`: each gateway's own limiter on Redis beside ours, in one node.
package.path = "t/?.lua;" .. package.path

local gateways = require("support.gateways")
local spread = require("bench.speed").spread
local world = require("support.world")
local wrk = require("bench.wrk")

local join = gateways.join

local ROUNDS = tonumber(arg[1]) or 11
local LOAD = { connections = 64, seconds = 2 }
local LIMIT, NO_LIMIT = 1000, 4000000000
local HEAD = [[

| %s | req/s | To its exact mode | To its delayed sync | Admitted at a limit of 1,000 |
|---|---|---|---|---|]]

local function contenders_of(gateway)
    local redis, connection = world.redis(), gateways.reach(world.server())
    return {
        { name = "none", title = "No limiter" },
        {
            name = "exact",
            title = gateway.own .. ", Redis",
            plugin = gateway.own,
            fields = gateway.on_redis(redis.port),
        },
        {
            name = "delayed",
            title = gateway.own .. ", Redis every 0.1 s",
            plugin = gateway.own,
            fields = gateway.on_redis(redis.port, 0.1),
        },
        { name = "ours", title = "ratelimitly", plugin = "ratelimitly", fields = connection },
        {
            name = "lease",
            title = "ratelimitly, lease",
            plugin = "ratelimitly",
            fields = join(connection, { lease = "1s" }),
        },
    }
end

-- An outage would be quick, so it must refuse, and a run with a refusal does not count.
local function routes_of(gateway, contenders)
    local routes = {}
    for _, contender in ipairs(contenders) do
        for suffix, count in pairs({ [""] = NO_LIMIT, small = LIMIT }) do
            local fields = join(contender.fields or {}, gateway.daily(count), { [gateway.tolerance] = false })
            routes[contender.name .. suffix] = contender.plugin and { [contender.plugin] = fields } or {}
        end
    end
    return routes
end

local function requests_a_second(node, contender)
    local run = wrk(node, ("/%s/quick"):format(contender.name), LOAD)
    assert(run.refused == 0, ("%s refused %d requests"):format(contender.title, run.refused))
    return { rate = run.requests / run.seconds }
end

-- Both nodes take 3,000 requests, by turns of 64 at once.
local function admitted(nodes, contender)
    local pool, count = {}, 0
    for i = 1, LOAD.connections do
        pool[i] = nodes[i % 2 + 1]:connect()
    end
    for _ = 1, 6 * LIMIT / #pool do
        for _, connection in ipairs(pool) do
            connection:send(("/%ssmall/quick"):format(contender.name))
        end
        for _, connection in ipairs(pool) do
            count = count + (connection:receive().status == 200 and 1 or 0)
        end
    end
    return count
end

local function measure(gateway)
    local contenders, runs = contenders_of(gateway), {}
    local routes, options = routes_of(gateway, contenders), { snippet = true, backend = gateways.backend() }
    local node = gateway.start(routes, options):allow_log(".")
    for _, contender in ipairs(contenders) do
        -- Warms the JIT and the pools.
        requests_a_second(node, contender)
        runs[contender.name] = {}
    end
    for round = 1, ROUNDS do
        for turn = 1, #contenders do
            local contender = contenders[round % 2 == 1 and turn or #contenders + 1 - turn]
            runs[contender.name][round] = requests_a_second(node, contender)
        end
    end

    local nodes = { node, gateway.start(routes, options):allow_log(".") }
    print(HEAD:format(gateway.name))
    for _, contender in ipairs(contenders) do
        local own = runs[contender.name]
        local function to(peer)
            return own ~= peer and ("%.2f (%.2f to %.2f)"):format(spread(own, "rate", peer)) or ""
        end
        local count = contender.plugin and admitted(nodes, contender) or ""
        print(
            ("| %s | %.0f | %s | %s | %s |"):format(
                contender.title,
                spread(own, "rate"),
                to(runs.exact),
                to(runs.delayed),
                count
            )
        )
    end
end

print(("%d rounds of %d s, %d connections, one worker"):format(ROUNDS, LOAD.seconds, LOAD.connections))
for _, gateway in ipairs(gateways.both) do
    local ok, err = xpcall(measure, debug.traceback, gateway)
    world.clean_up()
    assert(ok, err)
end
