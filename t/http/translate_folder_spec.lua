-- The folder that `translate` writes: its links, its copies, and whether nginx loads it quietly.
local system = require("support.system")
local translation = require("support.translation")
local world = require("support.world")

local assert_has = translation.assert_has

local function listing(run)
    return system.run(
        ("cd %s && find . -type f -printf '%%P\n' -o -type l -printf '%%P -> %%l\n' | LC_ALL=C sort"):format(run.out)
    )
end

local function site(name, text)
    return ("server { listen 127.0.0.1:{{port}}; server_name %s; %s }\n"):format(name, text)
end

describe("the folder of a translation", function()
    after_each(world.clean_up)

    it("keeps the links of sites-enabled, and says which it could not keep", function()
        local run = translation.run({
            out = "new",
            http = "include {{old}}/sites-enabled/*; include linked/c;",
            files = {
                ["sites-available/a"] = site("a", "location / { ratelimitly zone=a; {{ok}} }"),
                ["../app/b"] = site("b", "location / { ratelimitly zone=b; {{ok}} }"),
                ["real/c"] = site("c", ""),
            },
            links = {
                ["sites-enabled/a"] = "{{old}}/sites-available/a",
                ["sites-enabled/b"] = "../../app/b",
                linked = "real",
            },
        })
        assert_has(listing(run), "sites-available/a\nsites-enabled/a -> ../sites-available/a\n")
        assert_has(listing(run), "sites-enabled/b -> ../external/")
        assert_has(run.output, "old/linked/c is reached through a symbolic link, but its copy linked/c is a plain file")
        system.run(("rm -r %s %s/app"):format(run.old, run.base))
        assert.same({ "200 [a]", "200 [b]" }, { run:start():ask("/", { Host = "a" }), run:ask("/", { Host = "b" }) })
    end)

    it("has one copy of an include for all the servers in which the same rules apply", function()
        local sites = {}
        for n = 1, 20 do
            local label = n > 18 and "ratelimitly_label late;" or ""
            sites[n] =
                site("s" .. n, ("ratelimitly zone=%s; %s include api.conf;"):format(n % 2 == 0 and "a" or "b", label))
        end
        local run = translation.run({
            out = "new",
            http = table.concat(sites),
            files = { ["api.conf"] = "location /api { ratelimitly zone=c; {{ok}} } location / { {{ok}} }" },
        })
        assert.equal(
            "api.conf\napi.key\ncopy-2/api.conf\nnginx.conf\nratelimitly-http.conf\nratelimitly.conf\n",
            listing(run)
        )
        assert_has(run:read("api.conf"), 'access("api")')
        run:start()
        for host, asks in pairs({
            s1 = "200 [c], 200 [b]",
            s18 = "200 [c], 200 [a]",
            s19 = "200 [c 'late'], 200 [b 'late']",
        }) do
            assert.equal(asks, run:ask("/api", { Host = host }) .. ", " .. run:ask("/", { Host = host }))
        end
    end)

    it("has one copy of an include with limit_req, or with a handler under a server's limit", function()
        local sites = {}
        for n = 1, 20 do
            sites[n] = site("s" .. n, "limit_req zone=z; include api.conf;")
        end
        local run = translation.run_stock({
            out = "new",
            http = "limit_req_zone $host$uri zone=z:1m rate=1r/m;" .. table.concat(sites),
            files = {
                ["api.conf"] = [[
                    location /api { limit_req_status 429; {{ok}} }
                    location /lua { rewrite_by_lua_block { ngx.header.X_Ran = 1 } {{ok}} }
                ]],
            },
        }, world.server())
        assert.equal("api.conf\napi.key\nnginx.conf\nratelimitly-http.conf\nratelimitly.conf\n", listing(run))
        local nginx, statuses = run:start_nginx().nginx:allow_log("ratelimitly: limited"), {}
        for _, host in ipairs({ "s1", "s20" }) do
            for _, path in ipairs({ "/api", "/api", "/lua", "/lua" }) do
                table.insert(statuses, nginx:get(path, { Host = host }).status)
            end
        end
        assert.equal("200 429 200 503 200 429 200 503", table.concat(statuses, " "))
    end)

    -- They all but fill nginx's default table, as those of all of Debian's modules do.
    local function variables()
        local lines = {}
        for n = 1, 80 do
            lines[n] = ("geo $module_variable_%d { }"):format(n)
        end
        return table.concat(lines, "\n")
    end

    for name, case in pairs({
        ["many variables"] = { http = variables() },
        ["sizes of its own"] = { http = "variables_hash_bucket_size 64; variables_hash_max_size 512;" .. variables() },
        ["sizes in a file that is included last"] = {
            http = variables() .. "server { listen 127.0.0.1:{{h2_port}}; } include sizes.conf;",
            files = {
                ["sizes.conf"] = "variables_hash_bucket_size '64'; map_hash_bucket_size 32; map_hash_max_size 1;",
            },
        },
    }) do
        it("loads without a warning, with " .. name, function()
            case.http = "limit_req_zone all zone=z:1m rate=1r/m;" .. case.http
            case.server = "location / { limit_req zone=z; {{ok}} }"
            local run = translation.run_stock(case, world.server())
            assert.equal(200, run:start_nginx().nginx:get("/").status)
            assert.same({}, run.nginx:log_lines("hash"))
        end)
    end
end)
