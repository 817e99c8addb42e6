-- Runs the recipes of docs/rl-nginx.md and docs/clients.md, as they are printed there.

local system = require("support.system")
local translation = require("support.translation")
local world = require("support.world")

local PAGE = system.read("docs/rl-nginx.md") .. system.read("docs/clients.md")

local BACKEND = [[
    upstream backend { server unix:{{dir}}/backend.sock; }
    server { listen unix:{{dir}}/backend.sock; return 200 backend; }
]]

local API = [[
    ratelimitly_fail close;
    ratelimitly_zone all bucket=all rate=2r/h;
    ratelimitly_tracker backend service=backend;
    scope api { ratelimitly zone=all; ratelimitly_report backend; }
]]

local USERS = { users = "ann:{PLAIN}secret\n" }
local ANN = { Authorization = "Basic YW5uOnNlY3JldA==" }

-- The first block of code below a heading.
local function recipe(heading)
    local _, at = assert(PAGE:find("## " .. heading .. "\n", 1, true))
    return (assert(PAGE:match("```%a+\n(.-)```", at)))
end

local function serve(locations, peer, files)
    local directives = world.reach(peer or world.server()) .. API
    return world
        .nginx({ directives = directives, http = BACKEND, server = locations, files = files })
        :allow_log("ratelimitly: limited")
end

describe("the recipe for", function()
    after_each(world.clean_up)

    it("nginx -t finds the mistake that nginx -t passes", function()
        local nginx = serve(recipe("Lua decides before `try_files`"))
        local function try(command)
            local wrapper = 'nginx() { "$root/scripts/nginx" -p "$PWD" -c nginx.conf -e error.log "$@"; }'
            return system.try(("root=$PWD; %s; cd %s && %s"):format(wrapper, nginx.dir, command))
        end
        local both = recipe("`nginx -t` runs no Lua")
        assert.equal(0, select(2, try(both)))

        system.write(nginx.dir .. "/ratelimitly.conf", "scope api { ratelimitly zone=gone; }")
        assert.equal(0, select(2, try("nginx -t")))
        local output, code = try(both)
        assert.same({ 1, "ratelimitly.conf:1" }, { code, output:match("ratelimitly.conf:1") })

        nginx.process:signal("HUP")
        nginx:await_log("init_by_lua error.*gone")
        assert.equal("200 allowed", nginx:result("/"))
    end)

    it("satisfy any limits each client that is let in, and charges no other", function()
        local nginx = serve("deny all;" .. recipe("`satisfy any` skips Lua"), nil, USERS)
        assert.equal("401 -", nginx:result("/private/"))
        assert.equal("200 allowed", nginx:result("/private/", ANN))
        assert.equal("200 allowed", nginx:result("/private/", nil, "127.0.0.2"))
        assert.equal("429 limited", nginx:result("/private/", ANN))
        assert.equal("429 limited", nginx:result("/private/", nil, "127.0.0.2"))
    end)

    it("satisfy any is needed", function()
        local nginx = serve([[
            satisfy any; allow 127.0.0.2; deny all;
            location / { access_by_lua_block { rl.access("api") } proxy_pass http://backend; }
        ]])
        assert.equal("200 -", nginx:result("/", nil, "127.0.0.2"))
    end)

    it("satisfy any can be translated", function()
        local native = recipe("`satisfy any` skips Lua")
            :gsub("access_by_lua_block %b{}", "ratelimitly zone=a;")
            :gsub("proxy_pass .-;", "{{ok}}")
            :gsub("file users", "file {{old}}/users")
        local run = translation.run({ server = native, files = USERS }):start()
        assert.same({ "401", "200 [a]" }, { run:ask("/private/"), run:ask("/private/", ANN) })
    end)

    it("try_files limits only what falls through", function()
        local nginx = serve(recipe("Lua decides before `try_files`"), nil, { ["page.txt"] = "page" })
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 1 }, (nginx:tally("/missing", 3)))
        assert.equal("200 -", nginx:result("/page.txt"))
    end)

    it("return limits and reports what a plain return does not", function()
        local responder = world.responder()
        local plain = 'location = /plain { access_by_lua_block { rl.access("api") } return 200; }'
        local nginx = serve(recipe("`return` is not reported") .. plain, responder)
        assert.equal("200 -", nginx:result("/plain"))
        local response = nginx:get("/ping")
        assert.same({ "pong", "allowed" }, { response.body, response.outcome })
        responder:received("report", 1)

        responder:script("reply({ deficits = { 1 } })")
        assert.equal("429 limited", nginx:result("/ping"))
        assert.equal(1, #responder:received("report"))
    end)

    it("the page of a 401 limits it, by its =", function()
        local locations = recipe("The page of a 401, 403 or 429 is not limited")
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 1 }, (serve(locations, nil, USERS):tally("/account/", 3)))
        assert.equal("401 -", serve((locations:gsub("= @", "@")), nil, USERS):result("/account/"))
    end)

    it("an upstream's quota headers leaves the client ours alone", function()
        local recipe_text = recipe("An upstream with quota headers of its own")
        local upstream = "location /inner { add_header RateLimit theirs; add_header X-RateLimit-Limit 7; return 200; }"
        local nginx = world.nginx({
            directives = world.reach(world.server()) .. API .. "ratelimitly_headers ietf;",
            server = recipe_text:gsub("http://backend", "http://127.0.0.1:{{port}}/inner") .. upstream,
        })
        local headers = nginx:get("/").headers
        assert.same({ '"all";r=1;t=1800' }, { headers.ratelimit, headers["x-ratelimit-limit"] })
    end)

    it("browsers charges a call and not its preflight, and lets the page read the headers", function()
        local nginx = world.nginx({
            directives = world.reach(world.server()) .. API:gsub("2r/h", "4r/h") .. "ratelimitly_headers ietf;",
            http = BACKEND,
            server = recipe("Browsers on another origin"),
        })
        local curl = "curl --noproxy '*' -si -H 'Origin: https://app.example.com' " .. nginx:url("/api/")
        nginx:allow_log("ratelimitly: limited")
        for _, status in ipairs({ 200, 200, 200, 200, 429 }) do
            local preflight = system.run(curl .. " -X OPTIONS -H 'Access-Control-Request-Method: GET'")
            assert.matches("^HTTP/1.1 204.*Allow%-Origin: https://app.example.com", preflight)
            local call = system.run(curl)
            assert.matches("^HTTP/1.1 " .. status .. ".*Allow%-Origin: https://app.example.com", call)
            assert.matches("Expose%-Headers: RateLimit, RateLimit%-Policy, Retry%-After", call)
        end
    end)

    it("gRPC refuses with status 8, in a response that is only headers", function()
        local nginx = serve(recipe("gRPC"), world.responder({ script = "reply { deficits = { 1 } }" }))
        local frames = system.run("nghttp -v -d /dev/null http://127.0.0.1:" .. nginx.h2_port .. "/shop.Cart/Add")
        for _, line in ipairs({
            ":status: 200",
            "content-type: application/grpc",
            "grpc-status: 8",
            "grpc-message: all",
        }) do
            assert.matches(line, frames, 1, true)
        end
        assert.is_nil(frames:find("recv DATA"))
    end)

    it("an access handler runs the user's check, and then the limit", function()
        local nginx = serve(recipe("A location has one access handler"))
        assert.equal("403 -", nginx:result("/orders/"))
        for _, result in ipairs({ "200 allowed", "200 allowed", "429 limited" }) do
            assert.equal(result, nginx:result("/orders/", { ["X-Tenant"] = "a" }))
        end
    end)

    it("resolver serves nginx and discovery from one file", function()
        local server = world.server()
        local dns = world.dns({ servers = { server }, extra = "host-record=backend.test,127.0.0.1" })
        local include = recipe("Lua cannot read `resolver`")
        local connection = "ratelimitly_auth_key %s; ratelimitly_protocol 2; ratelimitly_dns_srv %s;"
            .. "ratelimitly_policy standard unit=600ms;"
        local nginx = world.nginx({
            files = { ["resolver.conf"] = ("resolver %s ipv6=off;"):format(dns.address) },
            directives = include .. connection:format(server.key, dns.name) .. API,
            http = include,
            server = [[
                location / {
                    access_by_lua_block { rl.access("api") }
                    proxy_pass http://backend.test:$server_port/inner;
                }
                location /inner { return 200; }
            ]],
        })
        assert.matches("^200 .*allowed", nginx:result("/"))
    end)
end)
