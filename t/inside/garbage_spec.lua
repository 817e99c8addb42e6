local inside = require("support.inside")
local rl = require("resty.ratelimitly")

local CALLS = 20

-- The fewest bytes that a round of calls allocates with the collector stopped. Compiling traces and
-- the heartbeat allocate now and then, but what each call makes would be in every round.
local function least_garbage(zone, headers)
    zone.bucket = inside.fresh_name() .. "$remote_addr"
    local scopes = { api = { rules = { { zone = "z" } }, headers = headers } }
    rl.configure(inside.settings("server", { zones = { z = zone }, scopes = scopes }))
    return inside.during("access", function()
        local least, outcome = math.huge, nil
        -- The interpreter boxes lua-resty-core's pointers, so earlier specs must not leave code uncompiled.
        jit.flush()
        for _ = 1, 300 do
            collectgarbage("stop")
            local before = collectgarbage("count")
            for _ = 1, CALLS do
                -- As at the start of a request.
                ngx.var.ratelimitly = "-"
                outcome = select(2, rl.check("api"))
            end
            least = math.min(least, (collectgarbage("count") - before) * 1024)
            collectgarbage("restart")
        end
        return least, outcome
    end)
end

describe("Lua garbage", function()
    it("is not made by a grant", function()
        assert.same({ 0, "allowed" }, { least_garbage({ rate = "1000000r/s" }) })
    end)

    it("is not made by a refusal", function()
        inside.allow_log("ratelimitly: limited")
        assert.same({ 0, "limited" }, { least_garbage({ rate = "1r/h" }) })
    end)

    it("is not made by an account", function()
        inside.allow_log("ratelimitly: limited")
        assert.same({ 0, "limited" }, { least_garbage({ rate = "1r/h", cache = "1m" }) })
        assert.same({ 0, "allowed" }, { least_garbage({ rate = "100000000r/s", lease = "1s" }) })
        assert.same({ 0, "allowed" }, { least_garbage({ rate = "100000000r/s", credit = 65535 }) })
    end)

    it("is seen by the same measure where there is some, as in a quota header", function()
        local bytes, outcome = least_garbage({ rate = "1000000r/h" }, "ietf")
        assert.equal("allowed", outcome)
        assert.is_true(bytes >= CALLS)
    end)
end)
