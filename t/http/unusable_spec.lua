-- What becomes of a scope's other rules when one of its values cannot be used.
local spellings = require("support.spellings")
local tablex = require("pl.tablex")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local PER_IP = { bucket = "ip=$ratelimitly_client", rate = "5r/m" }
local FIVE_OF_EIGHT = { [200] = 5, [429] = 3 }

local function statuses(nginx, path, headers, from)
    local counts = {}
    for _ = 1, 8 do
        local status = nginx:get(path, headers, from).status
        counts[status] = (counts[status] or 0) + 1
    end
    return counts
end

-- The zone per_ip beside everything that a client can spoil, with a request that spoils each.
local SPOILABLE = {
    zones = {
        per_ip = PER_IP,
        keyed = { bucket = "key=$http_k", rate = "${http_r}1000r/${http_w}s", cost = "${http_c}1" },
    },
    trackers = { t = { service = "s$http_s" } },
    guards = { g = { tracker = "t", threshold = "${http_t}1s" } },
    scopes = { api = { rules = { { zone = "keyed" }, { zone = "per_ip", guards = { "g" } } }, label = "$host" } },
}
local SPOILED = {
    { K = ("k"):rep(1100) },
    { Host = ("h"):rep(300) },
    { R = "x" },
    { W = "3600" },
    { C = "x" },
    { S = ("s"):rep(1100) },
    { T = "x" },
}

describe("an unusable value", function()
    after_each(world.clean_up)

    both("leaves the scope's other limits in force", function(start)
        local nginx = start(world.server({ key = world.keys.minute }), SPOILABLE):allow_log("ratelimitly: invalid")
        for i, headers in ipairs(SPOILED) do
            assert.same(FIVE_OF_EIGHT, statuses(nginx, "/api", headers, "127.0.0." .. 1 + i), next(headers))
        end
        assert.equal(5 * #SPOILED, nginx:metric('ratelimitly_requests_total{scope="api",outcome="invalid"}'))
    end)

    for name, setting in pairs({
        ["fail close"] = { fail = "close" },
        ["fail local"] = { fail = "local" },
        ["invalid deny"] = { invalid = "deny" },
    }) do
        both("refuses the request under " .. name .. ", and nothing is charged", function(start)
            local server = world.server({ key = world.keys.minute })
            local nginx = start(server, tablex.union(SPOILABLE, setting)):allow_log("ratelimitly: invalid")
            for _, headers in ipairs(SPOILED) do
                assert.equal("429 invalid", nginx:result("/api", tablex.union({ K = "k" }, headers)), next(headers))
            end
            assert.same(FIVE_OF_EIGHT, statuses(nginx, "/api", { K = "k" }))
        end)
    end

    both("never reaches the wire", function(start)
        local responder = world.responder()
        local nginx = start(responder, SPOILABLE):allow_log("ratelimitly: invalid")
        nginx:get("/api", { K = ("k"):rep(1100), T = "x", Host = ("h"):rep(300) })
        local request = responder:received("request", 1)[1]
        assert.same({ 1, 5, 0 }, { #request.resources, request.resources[1].rate, #request.guards, request.label })
    end)

    both("costs 1 if it is a cost, and is logged", function(start)
        local nginx = start(world.server(), {
            zones = { z = tablex.union(PER_IP, { cost = "$http_c" }) },
            scopes = { api = scope({ "z" }), lax = scope({ "z" }, { invalid = "skip" }) },
        })
        for i, cost in ipairs({ "0", "x", "", "-1" }) do
            assert.same(FIVE_OF_EIGHT, statuses(nginx, "/api", { C = cost }, "127.0.0." .. 1 + i), cost)
        end
        nginx:allow_log("ratelimitly: invalid"):await_log('invalid: the cost of zone "z" is "0"')
        assert.same({ [200] = 8 }, statuses(nginx, "/lax", { C = "x" }))
    end)

    both("is charged once for its zone, however many scopes the request meets", function(start)
        local nginx = start(world.server(), {
            zones = { z = tablex.union(PER_IP, { cost = "$http_c" }) },
            scopes = { api = scope({ "z" }), again = scope({ "z" }) },
        }, { server = [[location / { content_by_lua_block { rl.enforce("api") rl.enforce("again") } }]] })
        assert.same(FIVE_OF_EIGHT, statuses(nginx:allow_log("ratelimitly: invalid"), "/", { C = "x" }))
    end)
end)

describe("a zone that cannot be sent leaves the others in force:", function()
    after_each(world.clean_up)

    both("a fixed window over the key's quota", function(start)
        local nginx = start(world.server({ key = world.keys.minute }), {
            zones = { per_ip = PER_IP, daily = { bucket = "daily", rate = "1000r/24h" } },
            scopes = { api = scope({ "daily", "per_ip" }) },
        })
        assert.same(FIVE_OF_EIGHT, statuses(nginx:allow_log("exceeds the key's quota"), "/api"))
        nginx:await_log("ratelimitly: over_quota")
    end)

    both("more zones than a datagram holds", function(start)
        local nginx = start(world.server(), {
            zones = { per_ip = PER_IP, roomy = { bucket = "roomy", rate = "1000000r/s" } },
            scopes = { api = scope({ "per_ip", unpack(tablex.new(50, "roomy")) }) },
        })
        assert.same(FIVE_OF_EIGHT, statuses(nginx:allow_log("too large for a datagram"), "/api"))
    end)
end)

describe("a rate of zero", function()
    after_each(world.clean_up)

    local CONFIG = {
        headers = "ietf",
        zones = {
            per_ip = PER_IP,
            plan = { bucket = "user=$http_k", rate = "$arg_plan" },
            bursty = { bucket = "b", rate = "$arg_plan", burst = 5, lease = "1s", credit = 5 },
            free = { bucket = "f", rate = "$arg_plan", cost = 0, final_cost = 1 },
            tried = { bucket = "t", rate = "$arg_plan", dry_run = true },
        },
        scopes = {
            api = scope({ "per_ip", "plan" }),
            bursty = scope({ "bursty" }),
            free = scope({ "free" }),
            tried = scope({ "tried" }),
        },
    }

    both("from a template limits every request, and charges no other zone", function(start)
        local nginx = start(world.server(), CONFIG)
        for _, name in ipairs({ "api", "bursty", "free" }) do
            assert.same({ ["429 limited"] = 8 }, (nginx:tally("/" .. name .. "?plan=0r/m", 8)), name)
        end
        assert.equal("429 limited", nginx:result("/api?plan=0r/m", { K = ("k"):rep(1100) }))
        assert.equal("200 -", nginx:result("/tried?plan=0r/m"))
        local headers = nginx:get("/api?plan=0r/m").headers
        assert.same(
            { '"plan";q=0;w=60', '"plan";r=0;t=60', "60" },
            { headers["ratelimit-policy"], headers.ratelimit, headers["retry-after"] }
        )
        assert.same(FIVE_OF_EIGHT, statuses(nginx, "/api?plan=100r/m"))
    end)

    both("holds in an outage", function(start)
        local responder = world.responder({ script = "" })
        assert.equal("429 limited", start(responder, CONFIG):result("/api?plan=0r/m"))
        assert.same({}, responder:received("request"))
    end)

    both("is read by peek, and is a denial in the library", function(start)
        local server = world.server()
        local handler = [[location / { content_by_lua_block {
            local client = assert(require("resty.ratelimitly.client").new { %s fail = "open" })
            local other, zero = { bucket = "a", rate = "5r/h" }, { bucket = "b", rate = "0r/m" }
            local decision = assert(client:check { resources = { other, zero } })
            assert(client:charge { resources = { zero } })
            local left = assert(client:peek { resources = { other, zero } }).resources
            local plan = assert(rl.peek("api"))[2]
            ngx.print(table.concat({ decision.outcome, left[1].remaining, left[2].remaining, plan.remaining }, " "))
        } }]]
        local nginx = start(server, CONFIG, { server = handler:format(world.reach_fields(server)) })
        assert.equal("limited 5 0 0", nginx:get("/?plan=0r/m").body)
    end)
end)
