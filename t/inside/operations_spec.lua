local Client = require("resty.ratelimitly.client")
local inside = require("support.inside")

describe("the client library", function()
    local client, bucket

    local function request(resource)
        resource.bucket = bucket
        return { resources = { resource } }
    end

    local function await_used(resource, tokens)
        inside.await("the usage to be " .. tokens, function()
            return client:peek(request(resource)).resources[1].used == tokens
        end)
    end

    before_each(function()
        client, bucket = assert(Client.new(inside.settings("server"))), inside.fresh_name()
    end)

    after_each(function()
        client:close()
    end)

    it("holds a quota, keeps its usage at another size, and records a charge whole", function()
        local start = os.date("!%FT%TZ", os.time() - 86400)
        local function weekly(quota, tokens)
            return { quota = quota, period = "week", period_start = start, tokens = tokens, name = "week" }
        end
        assert.is_true(client:check(request(weekly(10, 7))).allowed)
        local refused = client:check(request(weekly(8, 2)))
        assert.same({ deficit = 1, used = 7, remaining = 1 }, refused.resources[1])
        assert.near(6 * 86400, refused.retry_after, 5)
        assert.equal('"week";q=8;w=604800', refused:headers("ietf")["RateLimit-Policy"])
        assert(client:charge(request(weekly(8, 5000))))
        await_used(weekly(8), 5007)
    end)

    it("settles a decision once, and refunds only where it is told to", function()
        for refund, used in pairs({ [true] = 30, [false] = 100 }) do
            bucket = inside.fresh_name()
            local resource = { rate = "1000r/1000h", tokens = 100, refund = refund }
            local first, second = client:check(request(resource)), client:check(request(resource))
            assert.matches("^costs: ", select(2, client:settle(first, { -1 })))
            assert(client:settle(first, { 30 }) and client:settle(first, { 0 }) and client:settle(second, { 150 }))
            await_used(resource, used + 150)
        end
    end)

    it("bans, and resets without yielding", function()
        local resource = { rate = "1r/m", ban = "1h", cache = "1m" }
        assert.is_true(client:check(request(resource)).allowed)
        assert.near(3600, client:check(request(resource)).retry_after, 5)
        assert.same({ true, true }, { coroutine.resume(coroutine.create(client.reset), client, request(resource)) })
        await_used(resource, 0)
        assert.is_true(client:check(request(resource)).allowed)
    end)

    it("says what embedded cannot honour", function()
        local embedded = assert(Client.new({ server = "embedded" }))
        assert.matches("quota needs a state file", select(2, embedded:check(request({ quota = 5, period = "day" }))))
    end)
end)
