-- What the Kong plugin and the APISIX plugin both do. `make gateways` runs it in the real gateways.
local deepcopy = require("pl.tablex").deepcopy
local gateways = require("support.gateways")
local system = require("support.system")
local world = require("support.world")

local join, reach, statuses = gateways.join, gateways.reach, gateways.statuses

local function udp_sockets(pid)
    local inodes, count = system.run(("ls -l /proc/%d/fd"):format(pid)), 0
    for line in (system.read("/proc/net/udp") .. system.read("/proc/net/udp6")):gmatch("[^\n]+") do
        local inode = line:match("^%s*%d+:" .. ("%s+%S+"):rep(8) .. "%s+(%d+)")
        count = count + (inode and inodes:find("socket:[" .. inode .. "]", 1, true) and 1 or 0)
    end
    return count
end

for _, gateway in ipairs(gateways.both) do
    local REFUSED = tostring(gateway.refusal)

    local function route(connection, count, more)
        return { ratelimitly = join(connection, gateway.daily(count), more or {}) }
    end

    describe("the " .. gateway.name .. " plugin", function()
        after_each(world.clean_up)

        it("holds one limit exactly across two nodes, and keeps routes apart", function()
            local connection = reach(world.server())
            local routes = { a = route(connection, 100), b = route(connection, 100) }
            local nodes = { gateway.start(routes, { workers = 2 }), gateway.start(routes, { workers = 2 }) }
            assert.same({ ["200 nil"] = 60 }, (nodes[1]:tally("/a", 60, 20)))
            assert.same({ ["200 nil"] = 40, [REFUSED .. " nil"] = 20 }, (nodes[2]:tally("/a", 60, 20)))
            assert.equal(gateway.refusal, nodes[1]:get("/a").status)
            assert.equal("99", nodes[1]:get("/b").headers[gateway.remaining])
        end)

        it("follows a change without a reload, and keeps the count unless the rate changes", function()
            local connection = reach(world.server())
            local node = gateway.start({ a = route(connection, 2) })
            assert.equal("200", statuses(node, 1, "/a"))
            node:configure({ a = route(connection, 2, { cache = "1s" }) })
            assert.equal("200 " .. REFUSED, statuses(node, 2, "/a"))
            node:configure({ a = route(connection, 3) })
            assert.equal("200 200 200 " .. REFUSED, statuses(node, 4, "/a"))
            node:configure({ a = route(reach(world.server({ key = world.keygen() })), 3) })
            assert.equal("200", statuses(node, 1, "/a"))
        end)

        it("opens no more sockets for fifty routes than for one", function()
            local connection, routes = reach(world.server()), {}
            local node = gateway.start({ r1 = route(connection, 5) })
            node:get("/r1")
            local before = udp_sockets(node:workers()[1])
            for i = 1, 50 do
                routes["r" .. i] = route(connection, 5, { fail = i % 2 == 0 and "open" or "close" })
            end
            node:configure(routes)
            for name in pairs(routes) do
                assert.equal(200, node:get("/" .. name).status)
            end
            assert.is_true(before > 0)
            assert.equal(before, udp_sockets(node:workers()[1]))
        end)

        it("finds its servers before the first request, which gets a real decision", function()
            local server = world.server()
            local dns = world.dns({ servers = { server } })
            local connection = join(reach(server), { dns_srv = dns.name, dns_resolver = { dns.address } })
            connection.server = nil
            local node = gateway.start({ a = route(connection, 5) })
            system.await("discovery", function()
                return dns:queries() > 0
            end)
            assert.equal("4", node:get("/a").headers[gateway.remaining])
        end)

        it("takes its key from the secret store, and never tells it", function()
            local server = world.server()
            local routes = { a = route(join(reach(server), { auth_key = gateway.reference }), 1, { debug = true }) }
            local node = gateway.start(routes, { env = "RATELIMITLY_KEY=" .. system.quote(server.key .. "\n") })
            assert.equal("200 " .. REFUSED, statuses(node, 2, "/a"))

            local broken = gateway.start(routes, { env = "RATELIMITLY_KEY=" .. server.key:sub(1, -2) })
            broken:get("/a")
            broken:await_log("ratelimitly: not_running: auth_key: the key's checksum is wrong")
            local unset = gateway.start(routes):allow_log("resolve .*reference", "error updating secret")
            unset:get("/a")
            unset:await_log("ratelimitly: not_running: auth_key: the secret store has no such secret")
            assert.not_matches(server.key:sub(12, 40), node:log() .. broken:log(), 1, true)
        end)

        it("keeps its servers across a reload while DNS is down", function()
            local server = world.server()
            local dns = world.dns({ servers = { server } })
            local connection = join(reach(server), { dns_srv = dns.name, dns_resolver = { dns.address } })
            connection.server = nil
            local node = gateway.start({ a = route(connection, 1, { fail = "open" }) })
            assert.equal("200 " .. REFUSED, statuses(node, 2, "/a"))
            node:await_metric("ratelimitly_known_servers", 1)
            dns:stop()
            node:allow_log("ratelimitly: dns"):reload()
            assert.equal(REFUSED, statuses(node, 1, "/a"))
        end)

        it("follows the gateway's setting in an outage, unless `fail` is set", function()
            local silent = reach(world.responder({ script = "" }), "5ms")
            local tolerant, strict = { [gateway.tolerance] = true }, { [gateway.tolerance] = false }
            local routes = {
                tolerant = route(silent, 1, tolerant),
                strict = route(silent, 1, strict),
                open = route(silent, 1, join(strict, { fail = "open" })),
                close = route(silent, 1, join(tolerant, { fail = "close" })),
                host = route(silent, 1, join(tolerant, { fail = "local" })),
                dry = route(silent, 1, join(strict, { dry_run = true })),
            }
            local node = gateway.start(routes):allow_log("ratelimitly: timeout")
            local found = {}
            for name in pairs(routes) do
                found[name] = statuses(node, 2, "/" .. name)
            end
            local passes, fails = "200 200", "500 500"
            assert.same({
                tolerant = passes,
                strict = fails,
                open = passes,
                close = fails,
                host = "200 " .. REFUSED,
                dry = passes,
            }, found)
            assert.equal(12, node:metric('ratelimitly_failures_total{cause="timeout"}'))
        end)

        it("holds an embedded limit with no key, over four workers and a reload", function()
            local node = gateway.start({ a = route({ server = "embedded" }, 30) }, { workers = 4 })
            assert.same({ ["200 nil"] = 20 }, (node:tally("/a", 20, 20)))
            node:reload()
            assert.same({ ["200 nil"] = 10, [REFUSED .. " nil"] = 30 }, (node:tally("/a", 40, 20)))
            assert.equal(30, node:metric('ratelimitly_requests_total{scope="a",outcome="allowed"}'))
        end)

        it("says that a route whose secret is missing has recovered only when that route has", function()
            local server = world.server()
            local file = world.dir() .. "/api.key"
            local late = join(reach(server), { auth_key_file = file })
            late.auth_key = nil
            local silent = reach(world.responder({ script = "" }), "5ms")
            local node = gateway.start({ a = route(late, 999), b = route(reach(server), 999), c = route(silent, 999) })
            node:allow_log("ratelimitly: timeout")
            node:get("/a")
            node:get("/c")
            node:await_log('ratelimitly: not_running: auth_key_file.*, for route "a"')
            local ends = system.now() + 3
            while system.now() < ends do
                assert.equal(200, node:get("/b").status)
                system.sleep(0.1)
            end
            assert.same({}, node:log_lines("recovered"))
            system.write(file, server.key)
            assert.equal("998", node:get("/a").headers[gateway.remaining])
            node:await_log('ratelimitly: not_running: recovered .*, for route "a"')
            assert.equal(1, #node:log_lines("recovered"))
        end)

        it("loses no decision when one of several servers stops", function()
            local first, second = world.server(), world.server()
            local both = join(reach(first), { server = first.address .. ", " .. second.address })
            local node = gateway.start({ a = route(both, 3, { fail = "close" }) }):allow_log("ratelimitly: socket")
            assert.equal("200 200", statuses(node, 2, "/a"))
            first:stop()
            assert.equal("200 " .. REFUSED, statuses(node, 2, "/a"))
        end)

        it("holds a client to its burst, and bans it unless that is a dry run", function()
            local connection = reach(world.server())
            local quick = gateway == gateways.kong and { second = 5 } or { count = 5, time_window = 1 }
            local function banning(more)
                return { ratelimitly = join(connection, quick, { burst = 0, ban = "1h" }, more) }
            end
            local node = gateway.start({
                a = route(connection, 1000, { burst = 2 }),
                ban = banning(),
                dry = banning({ dry_run = true }),
            })
            assert.equal("200 200 200 " .. REFUSED, statuses(node, 4, "/a"))
            node:tally("/ban", 20, 20)
            node:tally("/dry", 20, 20)
            system.sleep(0.3)
            assert.equal(gateway.refusal, node:get("/ban").status)
            assert.equal(1, select(2, gateways.control(node, "overrides"):gsub("ban for", "")))
        end)

        for name, fields in pairs({ embedded = {}, ["on a server"] = {}, ["as a quota"] = { calendar = true } }) do
            it("has its bucket reset and overridden by the name that top shows, " .. name, function()
                local connection = name == "embedded" and { server = "embedded" } or reach(world.server())
                local node = gateway.start({ a = route(connection, 2, fields) }, { hook = "resty.ratelimitly.client" })
                assert.equal("200 200 " .. REFUSED, statuses(node, 3, "/a"))
                local key, owner = select(2, next((node:top())))[1]:match("(%S+) on (%S+)")
                local bucket = (" --bucket %s --on '%s' "):format(key, owner)
                    .. (fields.calendar and "--period day" or "--rate 2r/24h")
                gateways.control(node, "reset" .. bucket)
                assert.equal("200", statuses(node, 1, "/a"))
                gateways.control(node, "override" .. bucket .. " --block --for 1h")
                assert.equal(REFUSED, statuses(node, 1, "/a"))
                gateways.control(node, "override" .. bucket .. " --allow --for 1h")
                assert.equal("200 200 200", statuses(node, 3, "/a"))
            end)
        end

        it("keeps a calendar's count through a change of its limit, and holds the limit under `fail local`", function()
            local server = world.server()
            local function yearly(count)
                local limit = gateway == gateways.kong and { year = count }
                    or { count = count, time_window = 365 * 86400 }
                return { ratelimitly = join(reach(server, "100ms"), limit, { calendar = true, fail = "local" }) }
            end
            local node = gateway.start({ a = yearly(2) })
            assert.equal("200 200 " .. REFUSED, statuses(node, 3, "/a"))
            node:configure({ a = yearly(3) })
            assert.equal("200 " .. REFUSED, statuses(node, 2, "/a"))
            server:stop()
            node:allow_log("ratelimitly: timeout", "ratelimitly: socket")
            assert.equal("200 " .. REFUSED, statuses(node, 2, "/a", nil, "127.0.0.2"))
        end)

        it("keeps serving a quiet tenant while it sheds a busy one, with `fair`", function()
            local tenant = gateway == gateways.kong and { limit_by = "header", header_name = "X-Team" }
                or { key = "http_x_team" }
            local fields = join(tenant, { guard = "100ms", fair = true })
            local node = gateway.start({ a = route({ server = "embedded" }, 4000000000, fields) }, { workers = 2 })
            node:allow_log("ratelimitly: shed")
            world.spawn("wrk -t1 -c40 -d30s -H 'X-Team: busy' " .. node:url("/a/queue"))
            system.await("shedding", function()
                return (node:metric('ratelimitly_requests_total{scope="a",outcome="shed"}') or 0) > 0
            end)
            system.sleep(1.5)
            local served = select(2, statuses(node, 20, "/a/queue", { ["X-Team"] = "quiet" }):gsub("200", ""))
            assert.is_true(served >= 18, served .. " of 20 were served")
        end)

        it("counts for Prometheus, and in a dry run does nothing else", function()
            local connection = reach(world.server())
            local routes = { a = route(connection, 1), dry = route(connection, 1, { dry_run = true }) }
            local node = gateway.start(routes)
            assert.equal("200 " .. REFUSED, statuses(node, 2, "/a"))
            assert.equal("200 200", statuses(node, 2, "/dry"))
            assert.is_nil(node:get("/dry").headers[gateway.remaining])

            local zone = gateway == gateways.kong and "day" or "count"
            for series, value in pairs({
                ['ratelimitly_requests_total{scope="a",outcome="allowed"}'] = 1,
                ['ratelimitly_requests_total{scope="dry",outcome="limited"}'] = 2,
                ['ratelimitly_denials_total{zone="' .. zone .. '",enforced="true"}'] = 1,
                ['ratelimitly_denials_total{zone="' .. zone .. '",enforced="false"}'] = 2,
                ['ratelimitly_decisions_total{by="server"}'] = 5,
                ratelimitly_known_servers = 1,
            }) do
                assert.equal(value, node:metric(series), series)
            end
            system.run("promtool check metrics < " .. system.write(node.dir .. "/metrics", node:scrape().body))
        end)

        it("lists its busiest buckets, and masks a key unless told to show it", function()
            local connection = reach(world.server())
            local by_header = gateway == gateways.kong and { limit_by = "header", header_name = "X-Key" }
                or { key = "http_x_key" }
            local node = gateway.start({
                a = route(connection, 1),
                masked = route(connection, 1, by_header),
                shown = route(connection, 1, join(by_header, { show = true })),
            })
            for path, count in pairs({ ["/a"] = 4, ["/masked"] = 3, ["/shown"] = 2 }) do
                for _ = 1, count do
                    node:get(path, { ["X-Key"] = "s3cret" })
                end
            end
            local list = node:top()[gateway == gateways.kong and "day" or "count"]
            assert.matches(
                "^%a+=127.0.0.1 on %S+ 4 3;%a+=%*%*%* on %S+ 3 2;%a+=s3cret on %S+ 2 1$",
                table.concat(list, ";")
            )
        end)

        it("answers from a lease, on credit and from its cache", function()
            local connection = reach(world.server())
            local node = gateway.start({
                lease = route(connection, 4000000000, { lease = "10s" }),
                credit = route(connection, 100, { credit = 5 }),
                cache = route(connection, 1, { cache = "1m" }),
            })
            for _, by in ipairs({ "lease", "credit", "cache" }) do
                system.await("a decision by " .. by, function()
                    node:tally("/" .. by, 10)
                    return node:metric(('ratelimitly_decisions_total{by="%s"}'):format(by)) > 0
                end)
            end
        end)

        it("charges what cost_header states, and nothing for one that is no number", function()
            local routes = { a = route(reach(world.server()), 100, { cost_header = "X-Cost" }) }
            local node = gateway.start(routes)
            local left = {}
            for i, query in ipairs({ "cost=30", "cost=0", "", "cost=-5%0a", "cost=99999999999999999999" }) do
                left[i] = node:get("/a?" .. query).headers[gateway.remaining]
                if i == 1 then
                    -- A reply that crosses the payment could show it twice.
                    node:await_metric("ratelimitly_decision_duration_seconds_count", 2)
                end
            end
            assert.same({ "99", "69", "68", "67", "66" }, left)
            assert.equal(gateway.refusal, node:get("/a").status)
            node:await_log('cost_header is "%-5%%250a", not a whole number')
        end)

        it("sheds the routes of a service that has turned slow, and no others", function()
            local guarded = route(reach(world.server()), 1000, { guard = "100ms" })
            local node = gateway.start({
                a = join(guarded, { service = "slow" }),
                b = join(deepcopy(guarded), { service = "slow" }),
                other = deepcopy(guarded),
            })
            node:allow_log("ratelimitly: shed")
            assert.same({ ["200 nil"] = 10 }, (node:tally("/other", 10, 10)))
            system.await("shedding", function()
                return node:tally("/a?sleep=0.15", 10, 10)[REFUSED .. " nil"]
            end)
            assert.same({ gateway.refusal, 200 }, { node:get("/b").status, node:get("/other").status })
        end)

        it("refuses a bad field by its name, and never repeats a key", function()
            local connection = reach(world.server())
            local node = gateway.start({})
            local function problem_with(fields)
                return node:problem_with(route(connection, 1, fields).ratelimitly)
            end
            local field = gateway == gateways.kong and "day" or "time_window"
            assert.is_nil(problem_with({}))
            for _, case in ipairs({
                { { policy = "redis" }, "policy.*cannot be honoured: every node shares the count" },
                { { lease = "soon" }, "lease: .-soon.- is not a duration" },
                { { credit = 70000 }, "credit: must be a whole number from 1 to 65535" },
                { { guard = "fast" }, "guard: .-fast.- is not a duration" },
                { { ban = "long", dry_run = true }, "ban: .-long.- is not a duration" },
                { { ban = "1h", lease = "1s" }, "lease: cannot stand beside ban" },
                { { cost = 2 }, "cost is more than the 1 that a bucket holds" },
                { { refund = true }, "refund needs cost_from, cost_header or cost_variable" },
                {
                    { cost_from = "ai", cost_header = "X-Cost" },
                    "only one of cost_from, cost_header and cost_variable",
                },
                { { cost_variable = "$a $b" }, "cost_variable must be the name of one variable" },
                { { fair = true }, "fair needs guard" },
                { { calendar = true, burst = 5 }, "burst cannot stand beside calendar" },
                { { calendar = true, credit = 5 }, "credit: cannot stand beside calendar" },
                { { calendar = true, server = "embedded" }, "calendar needs a state file" },
                { { server = "embedded 127.0.0.1:1" }, "server: cannot list embedded beside a server" },
                { { server = "nowhere" }, "server: " },
                { { delivery = { unit = "1m" } }, "delivery: the horizon" },
                { { auth_key_file = "api.key" }, "only one of" },
                { { auth_key = world.keys.minute }, field .. ": the window of 86400000ms exceeds the key's quota" },
                { { auth_key = connection.auth_key:sub(1, -2) }, "auth_key: the key's checksum is wrong" },
            }) do
                local problem = problem_with(case[1])
                assert.matches(case[2], problem)
                assert.not_matches(connection.auth_key:sub(12, 40), problem, 1, true)
            end
        end)
    end)
end
