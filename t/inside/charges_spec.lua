local Client = require("resty.ratelimitly.client")
local inside = require("support.inside")

describe("the client library", function()
    local client, bucket

    local function request(tokens)
        return { resources = { { bucket = bucket, rate = "200000r/1000h", tokens = tokens } } }
    end

    -- As the server has it. A client that spells its address otherwise does not share this one's debts.
    local function await_used(tokens)
        local address = inside.settings("server").server:gsub("127.0.0.1", "[::ffff:%0]")
        local other = assert(Client.new(inside.settings("server", { server = address })))
        inside.await("the payments", function()
            return other:peek(request()).resources[1].used == tokens
        end)
        other:close()
    end

    before_each(function()
        client, bucket = assert(Client.new(inside.settings("server"))), inside.fresh_name()
    end)

    after_each(function()
        client:close()
    end)

    it("checks more tokens than a block holds, and peeks without charging", function()
        assert.same({ deficit = 0, used = 150000, remaining = 50000 }, client:check(request(150000)).resources[1])
        assert.same({ deficit = 100000, used = 150000, remaining = 50000 }, client:check(request(150000)).resources[1])
        for _ = 1, 2 do
            assert.same({ resources = { { used = 150000, remaining = 50000 } } }, client:peek(request(7)))
        end
        assert.is_false(client:check(request(4294967295)).allowed)
    end)

    it("peeks at a bucket beside one whose rate is zero", function()
        local both = { resources = { { bucket = "none", rate = "0r/m" }, request().resources[1] } }
        local expected = { { used = 0, remaining = 0 }, { used = 0, remaining = 200000 } }
        assert.same({ resources = expected }, client:peek(both))
    end)

    it("is closed by a finalizer in the middle of another call", function()
        local closed = 0
        for _ = 1, 3000 do
            local other = assert(Client.new(inside.settings("server")))
            getmetatable(newproxy(true)).__gc = function()
                closed = closed + (pcall(other.close, other) and 1 or 0)
            end
        end
        collectgarbage()
        assert.equal(3000, closed)
    end)

    it("charges in the log phase", function()
        assert.is_true((inside.during("log", function()
            return client:charge(request(0)) and client:charge(request(120000))
        end)))
        await_used(120000)
    end)

    it("owes what the bucket lacks, and refuses the bucket meanwhile", function()
        assert.is_true(client:charge(request(250000)))
        await_used(200000)
        inside.await("the reply to the payment", function()
            return client:peek(request()).resources[1].used == 250000
        end)
        local decision = client:check(request())
        assert.equal("limited", decision.outcome)
        assert.same({ { deficit = 50001, used = 250000, remaining = 0 } }, decision.resources)
    end)

    it("names what keeps it from charging or peeking", function()
        local short = assert(Client.new(inside.settings("server", { auth_key = inside.keys.minute })))
        for _, call in ipairs({ "charge", "peek" }) do
            assert.same({ nil, "over_quota" }, { short[call](short, request(1)) })
            assert.matches("resources[1].tokens: ", select(2, client[call](client, request(-1))), 1, true)
            assert.error_matches(function()
                client[call](client, {})
            end, '"resources" is missing')
        end
        short:close()
        assert.same({ nil, "closed" }, { short:charge(request(1)) })
        assert.same({ nil, "closed" }, { short:peek(request(1)) })
    end)
end)
