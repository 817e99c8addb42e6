-- Runs the examples and procedures of the README, docs/lua-api.md, docs/library.md and the guides.
local system = require("support.system")
local world = require("support.world")

local function example(page, language)
    return assert(system.read("docs/" .. page):match("```" .. language .. "\n(.-)```"))
end

-- The example's server, and patience for a busy machine.
local function aimed(text, peer)
    return (text:gsub('"127.0.0.1:7080",', ('"%s", policy = { unit = "600ms" },'):format(peer.address)))
end

describe("the manual's", function()
    after_each(world.clean_up)

    it("first limit gives a 429 in 12 lines, and each line that takes its place shares it", function()
        local readme, server = system.read("README.md"), world.server()
        local directives, conf = readme:match("```nginx\n(.-)```.-```nginx\n(.-)```")
        assert.is_true(select(2, (directives .. conf):gsub("\n", "")) <= 12)
        conf = conf:gsub("127.0.0.1:8080", "127.0.0.1:{{port}}")
            :gsub("/etc/nginx", "{{dir}}")
            :gsub("http {", "pid nginx.pid; error_log error.log warn; http { access_log off; {{temp_paths}}")
        local function statuses(text)
            local nginx = world.nginx({ conf = conf, directives = text, files = { ["api.key"] = server.key } })
            system.run("ratelimitly check --pedantic " .. nginx.dir .. "/nginx.conf")
            return (nginx:allow_log("ratelimitly: limited"):tally("/", 6))
        end
        assert.same({ ["200 nil"] = 5, ["429 nil"] = 1 }, statuses(directives))

        local dns = world.dns({ servers = { server } })
        local hosted, own = readme:match("| `(ratelimitly_auth.-)` |.-| `(ratelimitly_auth.-)` |")
        local aim = "ratelimitly_dns_srv %s; ratelimitly_dns_resolver %s; ratelimitly_policy standard unit=600ms;"
        local function with(line)
            return directives:gsub("ratelimitly_server embedded;", line) .. aim:format(dns.name, dns.address)
        end
        assert.same({ ["200 nil"] = 5, ["429 nil"] = 1 }, statuses(with(hosted)))
        assert.same({ ["429 nil"] = 6 }, statuses(with((own:gsub("10.0.0.5:7080", server.address)))))
    end)

    it("whole nginx configuration decides, proxies and reports", function()
        local responder = world.responder()
        local conf = aimed(example("lua-api.md", "nginx"), responder)
            :gsub("127.0.0.1:8080", "127.0.0.1:{{port}}")
            :gsub("127.0.0.1:8081", "127.0.0.1:{{port}}/status")
            :gsub("http {", "pid nginx.pid; error_log error.log warn; http { access_log off; {{temp_paths}}")
        local nginx = world.nginx({ conf = conf, files = { ["api.key"] = responder.key } })
        assert.matches('"ready":true', nginx:get("/api/").body)
        assert.equal(1, nginx:metric('ratelimitly_requests_total{scope="api",outcome="allowed"}'))
        assert.equal(responder:received("request")[1].guards[1].id, responder:received("report", 1)[1].samples[1].id)
    end)

    it("library example decides and reports", function()
        local responder = world.responder({ script = "reply { deficits = { count - 1 } }" })
        local nginx = world.nginx({
            directives = "",
            files = { ["api.key"] = responder.key, ["plugin.lua"] = aimed(example("library.md", "lua"), responder) },
            server = "location / { content_by_lua_file plugin.lua; }",
        })
        assert.same({ 200, 429 }, { nginx:get("/").status, nginx:get("/").status })
        assert.equal(37, responder:received("report", 1)[1].samples[1].observed_ms)
    end)

    it("settings for operators serve every request until the dry run ends", function()
        local server = world.server()
        local directives = example("operating.md", "nginx"):gsub("r/m", "r/100h")
            .. ("ratelimitly_server %s; ratelimitly_policy standard unit=600ms;"):format(server.address)
        local nginx = world.nginx({ directives = directives, files = { ["api.key"] = server.key } })
        nginx:allow_log("ratelimitly: limited")
        assert.same({ ["200 allowed"] = 100, ["200 limited"] = 10 }, (nginx:tally("/api", 110, 10)))
        nginx:reload({ directives = directives:gsub("ratelimitly_dry_run on;", "") })
        assert.equal("429 limited", nginx:result("/api"))
    end)

    it("way from a log to a dry run, and from top to an override, works as it is printed", function()
        local directives = example("choosing-limits.md", "nginx"):gsub("20r/m", "20r/100h")
        local nginx = world.nginx({
            directives = directives:gsub("100h", "%0 dry_run=on"),
            headers = "access_log access.log;",
        })
        local function run(command)
            return system.run(("cd %s && %s"):format(nginx.dir, command:gsub("/%a[%a/]*/nginx/", "")))
        end
        assert.same({ ["200 nil"] = 25 }, (nginx:allow_log("ratelimitly: limited"):tally("/api/", 25)))
        local id = run(example("incident.md", "sh")):match(" 25 +5  (%x+) ip:127.0.0.1\n")
        assert.matches("refuses 5 of 25 requests", run(example("choosing-limits.md", "sh")))

        nginx:reload({ directives = directives })
        local statuses = {}
        for command in system.read("docs/incident.md"):gmatch("| `(ratelimitly override [^`]*)`") do
            run((command:gsub("ID", id)))
            table.insert(statuses, nginx:get("/api/").status)
        end
        assert.same({ 429, 200, 200 }, statuses)
    end)

    it("reload with a malformed key changes nothing", function()
        local server = world.server()
        local nginx = world.nginx({
            files = { ["api.key"] = server.key },
            directives = world.reach(server):gsub("auth_key %S+", "auth_key_file api.key;") .. [[
                ratelimitly_zone z bucket=b rate=100r/h;
                scope api { ratelimitly zone=z; }
            ]],
        })
        system.write(nginx.dir .. "/api.key", "rl-aes1cut")
        nginx.process:signal("HUP")
        nginx:await_log("api%.key")
        assert.equal("200 allowed", nginx:result("/api"))
    end)

    it("upgrade by a reload is refused with its reason, and the old version serves on", function()
        local nginx = world.nginx({
            http = 'lua_package_path "{{dir}}/?.lua;;";',
            directives = world.reach(world.server()) .. [[
                ratelimitly_zone z bucket=b rate=100r/h;
                scope api { ratelimitly zone=z; }
            ]],
        })
        local native = system.read("lua/resty/ratelimitly/native.lua"):gsub("@VERSION@", "99.0.0")
        system.run("mkdir -p " .. nginx.dir .. "/resty/ratelimitly")
        system.write(nginx.dir .. "/resty/ratelimitly/native.lua", native)
        nginx.process:signal("HUP")
        nginx:await_log("version 99%.0%.0 .* needs a restart")
        assert.equal("200 allowed", nginx:result("/api"))
    end)
end)
