-- What only the APISIX plugin does. `make gateways` runs it in a real APISIX.
local gateways = require("support.gateways")
local system = require("support.system")
local world = require("support.world")

local apisix, join, statuses = gateways.apisix, gateways.join, gateways.statuses

describe("the APISIX plugin", function()
    local server

    local function ours(...)
        return { ratelimitly = join(gateways.reach(server), ...) }
    end

    before_each(function()
        server = world.server()
    end)

    after_each(world.clean_up)

    it("counts by each key_type, by the address where the key is missing, and across a group", function()
        local once = apisix.daily(1)
        local node = apisix.start({
            address = ours(once),
            var = ours(once, { key = "http_x_team" }),
            consumer = join(ours(once, { key = "consumer_name" }), { auth = true }),
            combination = ours(once, { key_type = "var_combination", key = "$http_x_team $arg_user" }),
            constant = ours(once, { key_type = "constant", key = "$remote_addr" }),
            left = ours(once, { group = "pair" }),
            right = ours(once, { group = "pair" }),
        })
        local long = ("x"):rep(4000)
        for i, step in ipairs({
            { 200, "/address" },
            { 503, "/address" },
            { 200, "/address", nil, "127.0.0.2" },
            { 200, "/var", { ["X-Team"] = "red" } },
            { 503, "/var", { ["X-Team"] = "red" }, "127.0.0.2" },
            { 200, "/var", { ["X-Team"] = "127.0.0.1" } },
            { 200, "/var" },
            { 503, "/var" },
            { 200, "/var", { ["X-Team"] = long .. 1 } },
            { 503, "/var", { ["X-Team"] = long .. 1 } },
            { 200, "/var", { ["X-Team"] = long .. 2 } },
            { 200, "/consumer", { apikey = "alice1" } },
            { 503, "/consumer", { apikey = "alice1" }, "127.0.0.2" },
            { 200, "/consumer", { apikey = "bob1" } },
            { 200, "/combination?user=a", { ["X-Team"] = "red" } },
            { 503, "/combination?user=a", { ["X-Team"] = "red" }, "127.0.0.2" },
            { 200, "/combination?user=b", { ["X-Team"] = "red" } },
            { 200, "/combination" },
            { 200, "/combination", nil, "127.0.0.2" },
            { 200, "/constant" },
            { 503, "/constant", nil, "127.0.0.2" },
            { 200, "/left" },
            { 503, "/right" },
        }) do
            assert.equal(step[1], node:get(step[2], step[3], step[4]).status, "step " .. i)
        end
    end)

    it("applies the rules whose keys a request has, with variables in their limits", function()
        local node = apisix.start({
            a = ours({
                rules = {
                    { key = "$arg_user", count = "${arg_count ?? 2}", time_window = 86400, header_prefix = "User" },
                    { key = "$arg_team", count = 3, time_window = "${arg_window ?? 86400}" },
                },
            }),
        })
        local headers = node:get("/a?user=u&team=u").headers
        assert.same({ "1", "2" }, { headers["x-user-ratelimit-remaining"], headers["x-2-ratelimit-remaining"] })
        assert.equal("200 503", statuses(node, 2, "/a?user=u&team=u"))
        assert.equal("200 503", statuses(node, 2, "/a?team=u"))
        assert.equal("8", node:get("/a?user=u&count=9").headers["x-user-ratelimit-remaining"])
        assert.equal(200, node:get("/a?user=u&count=1e15").status)

        node:allow_log("ratelimitly: invalid")
        local unusable = { "user=u&count=-1", "user=u&count=1.5", "team=t&window=nan", "team=t&window=9e9", "" }
        for _, query in ipairs(unusable) do
            assert.equal(500, node:get("/a?" .. query).status, query)
        end
        node:await_log("ratelimitly: invalid: rules%[1%]: count is not a whole number")
    end)

    it("refuses a count of zero, and keeps the other rules beside an unusable one, when it may degrade", function()
        local rules = {
            { key = "$arg_user", count = "$arg_count", time_window = "${arg_window ?? 60}" },
            { key = "$arg_team", count = 2, time_window = 86400 },
        }
        local node = apisix.start({ a = ours({ rules = rules, allow_degradation = true }) })
        node:allow_log("ratelimitly: invalid")
        assert.equal("503 503", statuses(node, 2, "/a?user=u&count=0"))
        assert.equal("200 200 503", statuses(node, 3, "/a?user=u&count=x&team=a"))
        assert.equal("200 200 503", statuses(node, 3, "/a?user=u&count=9&window=9e9&team=b"))
    end)

    it("refuses with rejected_code and rejected_msg, and can hide its headers", function()
        local fields = { rejected_code = 429, rejected_msg = "enough", show_limit_quota_header = false }
        local node = apisix.start({ a = ours(apisix.daily(1), fields) })
        assert.is_nil(node:get("/a").headers["x-ratelimit-limit"])
        assert.equal(429, node:get("/a").status)
        assert.matches("enough", node:get("/a").body)
    end)

    it("takes the connection and the headers' names from its metadata, unless a route has a key", function()
        local other = world.server({ key = world.keygen() })
        local dns = world.dns({ servers = { server } })
        local metadata =
            { auth_key = apisix.reference, protocol = 2, dns_srv = dns.name, dns_resolver = { dns.address } }
        metadata.remaining_header, metadata.delivery = "X-Left", { unit = "600ms" }
        local routes = {
            shared = { ratelimitly = apisix.daily(5) },
            own = { ratelimitly = join(gateways.reach(other), apisix.daily(5)) },
        }
        local node = apisix.start(routes, { metadata = metadata, env = "RATELIMITLY_KEY=" .. server.key })
        system.await("discovery", function()
            return dns:queries() > 0
        end)
        assert.equal("4", node:get("/shared").headers["x-left"])
        server:stop()
        assert.equal("4", node:get("/own").headers["x-left"])
    end)

    it("takes metadata whose key is still encrypted, as it is when it comes from etcd", function()
        local metadata = join(gateways.reach(server), { auth_key = ("/+sealed"):rep(16) })
        local node = apisix.start({ a = { ratelimitly = apisix.daily(5) } }, { metadata = metadata })
        node:get("/a")
        -- Only a request finds the fault, so the metadata was not dropped.
        node:await_log("ratelimitly: not_running: auth_key: ")
    end)

    it("refuses a key that is neither a key nor a reference, in its metadata too", function()
        local node = apisix.start({})
        for _, key in ipairs({ "/etc/ratelimitly/api.key", "/run/secrets/key", "env://K", "${K}", "$K" }) do
            assert.matches("auth_key: ", node:problem_with(join(apisix.daily(1), { auth_key = key })))
            assert.matches("auth_key: ", node:problem_with({ auth_key = key }, "metadata"))
        end
        node:allow_log("failed to resolve secret")
        assert.is_nil(node:problem_with({ auth_key = "$ENV://K" }, "metadata"))
    end)

    it("takes a list of servers, a burst in a rule, and a ban whose server is the metadata's", function()
        local rules = { { key = "$arg_user", count = 1000, time_window = 86400, burst = 1 } }
        local metadata = join(gateways.reach(server), { server = { server.address, world.server().address } })
        local node = apisix.start({ a = { ratelimitly = { rules = rules, ban = "1h" } } }, { metadata = metadata })
        assert.equal("200 200 503", statuses(node, 3, "/a?user=u"))
    end)

    it("names its buckets as it always will", function()
        local rules = { { key = "$arg_user", count = 9, time_window = 86400 } }
        local node = apisix.start({ a = ours(apisix.daily(9)), b = ours({ rules = rules }) })
        assert.same({ 200, 200 }, { node:get("/a").status, node:get("/b?user=u").status })
        assert.equal(1, server:used("15:apisix|routes/akey=127.0.0.1", "9r/24h"))
        assert.equal(1, server:used("15:apisix|routes/brule=9:$arg_useru", "9r/24h"))
    end)

    it("says so when neither a route nor the metadata has a key", function()
        local node = apisix.start({ a = { ratelimitly = apisix.daily(5) } })
        assert.equal(500, node:get("/a").status)
        node:await_log("ratelimitly: not_running: .*needs a key")
    end)

    it("charges a global rule and a route apart, each its final cost", function()
        local fields = join(apisix.daily(100), { cost_header = "X-Cost", key = "arg_user" })
        local node = apisix.start({ a = ours(fields), b = {} }, { global = ours(fields) })
        local before = node:metric("ratelimitly_decision_duration_seconds_count")
        node:get("/a?user=u&cost=10")
        node:await_metric("ratelimitly_decision_duration_seconds_count", before + 4)
        assert.equal("89", node:get("/b?user=u").headers["x-ratelimit-remaining"])
        assert.equal("89", node:get("/a?user=u").headers["x-ratelimit-remaining"])
    end)

    it("refuses what it cannot honour, a misspelt field, and half a connection", function()
        local node, once = apisix.start({}), apisix.daily(1)
        local rules = { { key = "$uri", count = 1, time_window = 5000000 } }
        for pattern, config in pairs({
            ["redis_host cannot be honoured"] = join(once, { redis_host = "127.0.0.1" }),
            ["sync_interval cannot be honoured: .*lease"] = join(once, { sync_interval = 0.1 }),
            ["window_type cannot be honoured"] = join(once, { window_type = "sliding" }),
            ["unknown field leas"] = join(once, { leas = "1s" }),
            ["server needs a key"] = join(once, { server = server.address }),
            ["duplicate key '$uri' in rules"] = { rules = { rules[1], join(rules[1]) } },
            ["time_window needs calendar: true"] = { count = 1, time_window = 31536000 },
            ["time_window must be 1, 60, .* beside calendar"] = { count = 1, time_window = 90, calendar = true },
            ["burst belongs in a rule"] = { rules = rules, burst = 1 },
            ["needs count and time_window, or rules"] = { count = 1 },
            ["cannot be specified at the same time"] = join(once, { rules = rules }),
            ["rules%[1%].time_window: .* at most 1193h"] = { rules = rules },
        }) do
            assert.matches(pattern, node:problem_with(config))
        end
    end)
end)
