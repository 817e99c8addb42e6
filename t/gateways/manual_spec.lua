-- Gives each gateway the routes of its page in the manual.
local gateways = require("support.gateways")
local system = require("support.system")
local world = require("support.world")

for file, gateway in pairs({ ["kong.yml"] = gateways.kong, ["conf/apisix.yaml"] = gateways.apisix }) do
    local page = gateway.name:lower() .. ".md"

    describe("the page " .. page, function()
        after_each(world.clean_up)

        it("leads to a 429 for the sixth request, and to the counters", function()
            local server, backend = world.server({ key = world.keygen() }), gateways.backend()
            local document = system
                .read("docs/" .. page)
                :match("```yaml\n# " .. file .. "\n(.-)```")
                :gsub("127.0.0.1:7080", server.address)
                :gsub("127.0.0.1:8081", "127.0.0.1:" .. backend.port)
            local options = { backend = backend, env = "RATELIMITLY_KEY=" .. server.key, snippet = true }
            local node = gateway.start({}, options)
            node:load(document)
            system.await("the route", function()
                return node:get("/orders").status ~= 404
            end)
            assert.equal("200 200 200 200 429", gateways.statuses(node, 5, "/orders"))
            assert.equal(5, node:metric('ratelimitly_requests_total{scope="orders",outcome="allowed"}'))
        end)
    end)
end
