local cjson = require("cjson")
local system = require("support.system")
local world = require("support.world")

local LIMITS = [[
    ratelimitly_zone z bucket=z rate=5r/h;
    ratelimitly_zone trial bucket=t rate=1r/h dry_run=on;
    ratelimitly_tracker backend service=s;
    ratelimitly_guard fast tracker=backend threshold=10ms;
    scope api { ratelimitly zone=z; ratelimitly zone=trial; }
    scope slow { ratelimitly guard=fast; ratelimitly_report backend; }
]]
local SLOW = 'location = /slow { access_by_lua_block { rl.access("slow") } content_by_lua_block { ngx.sleep(0.03) } }'

local function start_prometheus(targets)
    local dir, port = world.dir(), system.free_port()
    local job = { job_name = "all", static_configs = { { targets = targets } } }
    system.write(dir .. "/conf.yml", cjson.encode({ global = { scrape_interval = "250ms" }, scrape_configs = { job } }))
    local flags = "--config.file=%s/conf.yml --storage.tsdb.path=%s/data --web.listen-address=127.0.0.1:%d"
    world.spawn("prometheus " .. flags:format(dir, dir, port))
    -- Whether a query gives any number.
    return function(query)
        local command = "curl -s --noproxy '*' http://127.0.0.1:%d/api/v1/query --data-urlencode %s"
        local answer = system.try(command:format(port, system.quote("query=" .. query)))
        return answer:find('"value":%[[%d.]+,"%d') ~= nil
    end
end

describe("the Grafana dashboard", function()
    after_each(world.clean_up)

    it("has data for each of its queries, in a Prometheus that has scraped gateways and servers", function()
        local server, copy = world.server({ state = true }), world.server({ store = world.redis().flag })
        local gateway = world.nginx({
            directives = world.reach(server) .. LIMITS,
            server = SLOW .. require("support.nginx").BY_NAME,
        })
        local silent = { key = server.key, protocol = 2, address = "127.0.0.1:" .. system.free_port() }
        local cut_off = world.nginx({ directives = world.reach(silent, "standard") .. LIMITS })
        gateway:allow_log("ratelimitly: limited", "ratelimitly: shed")
        cut_off:allow_log("ratelimitly: timeout")
        local ports = { gateway.port, cut_off.port, server.metrics_port, copy.metrics_port }
        local has_data = start_prometheus(require("pl.tablex").imap(function(port)
            return "127.0.0.1:" .. port
        end, ports))

        local dashboard = cjson.decode(system.read(system.prefix .. "/share/ratelimitly/grafana.json"))
        local values, queries = { __rate_interval = "1m" }, {}
        for _, variable in ipairs(dashboard.templating.list) do
            values[variable.name] = variable.allValue
            table.insert(queries, variable.query:match("^label_values%((.*), instance%)$") or nil)
        end
        for _, panel in ipairs(dashboard.panels) do
            for _, target in ipairs(panel.targets or {}) do
                table.insert(queries, (target.expr:gsub("%$([%w_]+)", values)))
            end
        end
        assert.is_true(#queries > 20)
        for _, query in ipairs(queries) do
            system.await(query, function()
                gateway:tally("/api", 8)
                gateway:tally("/slow", 8, 8)
                cut_off:get("/api")
                return has_data(query)
            end, 40)
        end
        assert.is_false(has_data("ratelimitly_no_such_total"))
    end)
end)
