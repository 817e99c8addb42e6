-- What a client is told about when to come back, with `retry_after` left out.
local spellings = require("support.spellings")
local system = require("support.system")
local world = require("support.world")

local both, scope = spellings.it, spellings.scope

local function serve(start, zones, names)
    return start(world.server(), { headers = "ietf", zones = zones, scopes = { api = scope(names or { "z" }) } })
end

local function told(nginx)
    local headers = nginx:get("/api").headers
    return { headers["ratelimit-policy"], headers.ratelimit, headers["retry-after"] }
end

describe("a limited client", function()
    after_each(world.clean_up)

    both("is told the time of one token, not of a window", function(start)
        local nginx = serve(start, { z = { bucket = "b", rate = "5r/m" } })
        assert.same({ '"z";q=5;w=60', '"z";r=4;t=12' }, told(nginx))
        nginx:tally("/api", 4)
        assert.same({ '"z";q=5;w=60', '"z";r=0;t=12', "12" }, told(nginx))
    end)

    both("is served after waiting as told", function(start)
        local nginx = serve(start, { z = { bucket = "b", rate = "10r/10s" } })
        local wait = system.await("a refusal", function()
            return told(nginx)[3]
        end)
        assert.equal("1", wait)
        system.sleep(tonumber(wait))
        assert.equal("200 allowed", nginx:result("/api"))
    end)

    both("with a burst is never told that more remains than the quota", function(start)
        local nginx = serve(start, { z = { bucket = "b", rate = "1r/m", burst = 10 } })
        assert.same({ '"z";q=11;w=660', '"z";r=10;t=60' }, told(nginx))
        nginx:tally("/api", 10)
        assert.same({ '"z";q=11;w=660', '"z";r=0;t=60', "60" }, told(nginx))
    end)

    both("gets no t that is later than Retry-After, from any zone", function(start)
        local nginx = serve(start, {
            dear = { bucket = "a", rate = "5r/m", cost = 4 },
            slow = { bucket = "b", rate = "10r/h" },
        }, { "dear", "slow" })
        assert.equal('"dear";r=1;t=12, "slow";r=9;t=360', told(nginx)[2])
        assert.same({ '"dear";r=1;t=12, "slow";r=9', "36" }, { unpack(told(nginx), 2) })
    end)

    it("gets the same from the library", function()
        local handler = [[location / { content_by_lua_block {
            local client = assert(require("resty.ratelimitly.client").new { %s })
            local decision = assert(client:check { resources = { { name = "z", bucket = "b", rate = "5r/m" } } })
            for name, value in pairs(decision:headers("ietf")) do ngx.header[name] = value end
        } }]]
        local nginx = world.nginx({ directives = "", server = handler:format(world.reach_fields(world.server())) })
        nginx:tally("/api", 5)
        assert.same({ '"z";q=5;w=60', '"z";r=0;t=12', "12" }, told(nginx))
    end)
end)
