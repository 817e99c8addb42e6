local Client = require("resty.ratelimitly.client")
local inside = require("support.inside")

-- A light thread runs until it first yields, so only one that never does is dead when `spawn` returns.
local function without_yielding(client, request)
    local decision
    local thread = ngx.thread.spawn(function()
        decision = assert(client:check(request))
    end)
    local at_once = decision
    ngx.thread.wait(thread)
    return at_once
end

describe("the client library", function()
    local client

    before_each(function()
        client = assert(Client.new(inside.settings("server")))
    end)

    after_each(function()
        client:close()
    end)

    it("refuses from its cache without yielding, and keeps the request's order", function()
        local request = {
            resources = {
                { bucket = inside.fresh_name(), rate = "9r/h" },
                { bucket = inside.fresh_name(), rate = "2r/h", tokens = 3, cache = "1m" },
            },
            guards = { { service = inside.fresh_name(), threshold = "1s" } },
        }
        assert.is_nil(without_yielding(client, request))
        local decision = without_yielding(client, request)
        assert.same({ "limited", "resources[2]" }, { decision.outcome, decision.zone })
        assert.same({ { deficit = 0 }, { deficit = 1, used = 0, remaining = 2 } }, decision.resources)
        assert.same({ { passed = true } }, decision.guards)
    end)

    it("answers a guard from its cache without yielding", function()
        local request = { guards = { { service = inside.fresh_name(), threshold = "1s", cache = "1m" } } }
        assert.same(client:check(request), without_yielding(client, request))
    end)

    it("comes to answer a hot bucket from a lease without yielding", function()
        local request = { resources = { { bucket = inside.fresh_name(), rate = "1000000r/s", lease = "10s" } } }
        inside.await("a lease", function()
            return without_yielding(client, request)
        end)
    end)

    it("admits on credit without yielding, and pays when it is closed", function()
        local resource = { bucket = inside.fresh_name(), rate = "100r/h", credit = 3 }
        for remaining = 99, 97, -1 do
            assert.equal(remaining, without_yielding(client, { resources = { resource } }).resources[1].remaining)
        end
        client:close()

        client = assert(Client.new(inside.settings("server")))
        local too_much = { resources = { { bucket = resource.bucket, rate = resource.rate, tokens = 101 } } }
        inside.await("the payments", function()
            return client:check(too_much).resources[1].used == 3
        end)
    end)

    it("names a bad setting of an account", function()
        local _, err = client:check({ resources = { { bucket = "b", rate = "1r/s", lease = "soon" } } })
        assert.matches("resources[1].lease: ", err, 1, true)
    end)
end)
