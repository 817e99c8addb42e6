-- Gives each gateway the routes of its page in the manual.
local gateways = require("support.gateways")
local http = require("support.http")
local system = require("support.system")
local world = require("support.world")

-- The YAML that begins with this comment.
local function block(page, comment)
    return assert(system.read("docs/" .. page):match("```yaml\n# " .. comment .. "\n(.-)```"))
end

for file, gateway in pairs({ ["kong.yml"] = gateways.kong, ["conf/apisix.yaml"] = gateways.apisix }) do
    local page = gateway.name:lower() .. ".md"

    describe("the page " .. page, function()
        after_each(world.clean_up)

        -- `edit` may change the page's routes.
        local function start(edit)
            local server, backend = world.server({ key = world.keygen() }), gateways.backend()
            local node = gateway.start({}, { backend = backend, env = "RATELIMITLY_KEY=" .. server.key })
            local document = block(page, file):gsub("127.0.0.1:7080", server.address)
            node:load((edit(document, node):gsub("127.0.0.1:8081", "127.0.0.1:" .. backend.port)))
            system.await("the route", function()
                return node:get("/orders").status ~= 404
            end)
            return node
        end

        it("leads to a 429 for the sixth request, and to the counters", function()
            local node = start(tostring)
            assert.equal("200 200 200 200 429", gateways.statuses(node, 5, "/orders"))
            assert.equal(5, node:metric('ratelimitly_requests_total{scope="orders",outcome="allowed"}'))
        end)

        it("takes the plugin of llm.md, which charges a model's tokens", function()
            local node = start(function(document)
                local ours = block("llm.md", gateway.name .. ", among the route's plugins")
                if gateway == gateways.kong then
                    return (document:gsub("      %- name: ratelimitly.*", ours))
                end
                return (document:gsub("      ratelimitly: [^\n]*\n", ours):gsub("/orders", "/orders*"))
            end)
            node:allow_log("stated no usage")
            gateways.chat(node, "/orders/openai", "tokens=100000")
            assert.near(94000, tonumber(gateways.chat(node, "/orders/openai", "").headers[gateway.remaining]), 4500)
        end)

        if gateway == gateways.apisix then
            it("serves the counters and top on their own port alone", function()
                local node = start(function(document, node)
                    return (
                        document:gsub("#END", block(page, "among the routes"):gsub("9092", node.inner_port) .. "%0")
                    )
                end)
                local inner = assert(http.connect(node.inner_port))
                assert.matches('scope="orders"', inner:get("/apisix/ratelimitly/metrics").body)
                assert.matches("routes.*orders", inner:get("/apisix/ratelimitly/top").body)
                assert.equal(404, inner:get("/v1/routes").status)
                assert.equal(404, node:get("/apisix/ratelimitly/top").status)
                inner:close()
            end)

            it("states a priority that none of APISIX's plugins has", function()
                local priority = system.read("docs/" .. page):match("priority is (%d+)")
                local function plugins_with_it(folder)
                    return system.try(("grep -rlE 'priority = %d,' %s/apisix/plugins"):format(priority, folder))
                end
                assert.equal("lua/apisix/plugins/ratelimitly.lua\n", (plugins_with_it("lua")))
                assert.equal("", (plugins_with_it(os.getenv("APISIX_HOME") or "/usr/local/apisix")))
            end)
        end
    end)
end
