local faults = require("support.faults")
local world = require("support.world")

describe("the local server", function()
    after_each(world.clean_up)

    it("answers gateways of both protocols unless it is given one", function()
        local server = world.server({ both_protocols = true })
        for protocol, expected in ipairs({ { "200 allowed", "200 allowed" }, { "200 allowed", "429 limited" } }) do
            server.protocol = protocol
            local nginx = faults.nginx(world.reach(server) .. [[
                ratelimitly_zone z bucket=z rate=3r/h;
                ratelimitly_tracker t service=backend;
                ratelimitly_guard g tracker=t threshold=10s;
                scope api { ratelimitly zone=z guard=g; ratelimitly_report t; }
            ]])
            assert.same(expected, { nginx:result("/api"), nginx:result("/api") })
        end
        assert.equal(2, server:metric('held{kind="trackers"}'))
    end)
end)
