local system = require("support.system")
local world = require("support.world")

local KEY = world.keys.aes
-- Nothing in this file sends a datagram, but a configuration with a key always names its server.
local NOWHERE = { key = KEY, protocol = 2, address = "127.0.0.1:" .. system.free_port() }

local function assert_hides_key(text)
    for at = 8, #KEY - 11 do
        assert.is_nil(text:lower():find(KEY:sub(at, at + 11), 1, true), text)
    end
end

local function assert_has(expected, text)
    assert.truthy(text:find(expected, 1, true), ("%s\nis not in\n%s"):format(expected, text))
end

describe("configure", function()
    after_each(world.clean_up)

    local ZONE = 'zones = { z = { bucket = "b", rate = "1r/s" } }, '
    local TRACKER = 'trackers = { t = { service = "s" } }, '
    local TABLES = {
        { 'zones = { z = { bucket = "b", rate = "10/s" } }', 'zones.z.rate: "10/s" is not' },
        { 'zones = { z = { bucket = "b", rate = 10 } }', "zones.z.rate: must be a string" },
        { 'zones = { z = { bukcet = "b" } }', 'zones.z: unknown setting "bukcet"; did you mean "bucket"?' },
        { 'zones = { z = { bucket = "${a", rate = "1r/s" } }', "zones.z.bucket: " },
        { 'zones = { z = { bucket = print, rate = "1r/s" } }', "zones.z.bucket: " },
        { 'zones = { z = { bucket = ngx.null, rate = "1r/s" } }', "zones.z.bucket: " },
        { 'zones = { z = { bucket = 1LL, rate = "1r/s" } }', "zones.z.bucket: " },
        { 'zones = { z = { bucket = io.stdout, rate = "1r/s" } }', "zones.z.bucket: " },
        { 'zones = { z = { "b", rate = "1r/s" } }', "zones.z: must have only names as keys" },
        { 'zones = { { bucket = "b", rate = "1r/s" } }', "zones: must be a table with named fields" },
        { "zones = { [true] = {} }", "zones: must have only names as keys" },
        { ZONE .. 'groups = { g = { "z", nil, "z" } }', "groups.g" },
        { ZONE .. 'groups = { g = { "z", [5] = "z" } }', "groups.g" },
        { ZONE .. 'groups = { g = { [0] = "z", "z" } }', "groups.g" },
        { ZONE .. 'groups = { g = { "z", [1.5] = "z" } }', "groups.g" },
        { ZONE .. 'scopes = { s = { rules = { zone = "z" } } }', "scopes.s.rules: must be a list" },
        { ZONE .. 'scopes = { s = { rules = { { zone = "z" }, zone = "z" } } }', "scopes.s.rules: " },
        { ZONE .. 'scopes = { s = { rules = { { zone = "y" } } } }', 'scopes.s.rules[1].zone: no zone "y"' },
        { ZONE .. 'scopes = { s = { rules = { { zone = "z" } } } }', "scopes.s: needs a key" },
        { 'trackers = { t = { service = "s", max_samples = 1.5 } }', "trackers.t.max_samples: must be a whole number" },
        { 'trackers = { t = { service = "s", max_samples = 0/0 } }', "trackers.t.max_samples: must be a whole number" },
        {
            'trackers = { t = { service = "s", max_samples = 2^32 } }',
            "trackers.t.max_samples: must be a whole number",
        },
        { 'trackers = { t = { service = "s", min_sample_threshold = -1 } }', "min_sample_threshold: must be a whole" },
        { 'trackers = { t = { service = "s", ttl = 30 } }', 'trackers.t.ttl: needs a unit: write "30ms" or "30s"' },
        { TRACKER .. 'guards = { g = { tracker = "t", threshold = 100 } }', "guards.g.threshold: needs a unit" },
        { "policy = { unit = 20 }", "policy.unit: needs a unit" },
        { 'debug = "off"', "debug: must be true or false" },
        { "debug = 0", "debug: must be true or false" },
        { 'fail = "\\0\\255\\n"', [[fail: "\x00\xff\n" is not one of]] },
        { '["\\0\\255"] = 1', [[unknown setting "\x00\xff"]] },
        { "zones = (function() local t = {} t.z = t return t end)()", "recursive table" },
        { "zones = (function() local t = {} for _ = 1, 1e5 do t = { t } end return t end)()", "zones" },
        { 'auth_key = KEY:sub(1, -2) .. "q"', "auth_key: " },
        { 'auth_key = KEY .. "\\n"', "auth_key: " },
        { "auth_key = { KEY }", "auth_key: must be a string" },
        { "auth_key_file = KEY", "auth_key_file: " },
        { "fail = KEY:upper()", "fail: " },
        { "[KEY] = true", "unknown setting" },
        { "zones = { [KEY] = { bucket = print } }", "zones.rl-<hidden>" },
    }
    for _, case in ipairs(TABLES) do
        it("stops nginx for { " .. case[1] .. " }", function()
            local log = world.nginx_refusal({ init = ('local KEY = "%s" rl.configure { %s }'):format(KEY, case[1]) })
            assert_has("init_by_lua error: ratelimitly: ", log)
            assert_has(case[2], log)
            assert_hides_key(log)
        end)
    end

    for _, case in ipairs({
        { "ratelimitly_zone z bucket=b rate=10/s;", 'ratelimitly.conf:2: ratelimitly_zone "z": rate: "10/s" is not' },
        { "ratelimitly_zoen z;", 'did you mean "ratelimitly_zone"?' },
        { "scope s { ratelimitly zone=z; }", 'no zone "z"' },
        { "include missing.conf;", "missing.conf" },
        { "ratelimitly_auth_key_file missing.key;", "missing.key" },
        { "ratelimitly_auth_key " .. KEY .. "x;", "ratelimitly.conf:2: ratelimitly_auth_key" },
        { "ratelimitly_fail open\nratelimitly_auth_key " .. KEY .. ";", "ratelimitly.conf:2: " },
        { KEY, "ratelimitly.conf:2: " },
    }) do
        it("stops nginx for a file with " .. case[1]:sub(1, 45):gsub("\n", " "), function()
            local log = world.nginx_refusal({ directives = "# The first line.\n" .. case[1] })
            assert_has(case[2], log)
            assert_hides_key(log)
        end)
    end

    it("stops nginx when it is given no table and no file", function()
        assert_has("takes a table or a path, not nil", world.nginx_refusal({ init = "rl.configure()" }))
        assert_has("/missing.conf: ", world.nginx_refusal({ init = 'rl.configure("missing.conf")' }))
        assert_hides_key(world.nginx_refusal({ init = ("rl.configure(%q)"):format(KEY) }))
    end)

    it("names the snippet at load, when that is missing or of another version", function()
        local advice = "add `include ratelimitly-http.conf;`"
        assert_has(advice, world.nginx_refusal({ snippet = "", headers = "", directives = "scope api {}" }))
        local older = system.read("nginx-conf/ratelimitly-http.conf"):gsub("lua_shared_dict ratelimitly_snippet.-;", "")
        local log = world.nginx_refusal({ snippet = older, directives = "scope api {}" })
        assert_has("ratelimitly-http.conf is of another version: replace it", log)
    end)

    it("is asked for by a request that comes without it", function()
        local nginx = world.nginx({ init = "", init_worker = "return" })
        assert.equal(500, nginx:get("/api").status)
        nginx:await_log("call configure%(%) first")
    end)

    it("logs its warnings, and starts all the same", function()
        local nginx = world.nginx({
            directives = ("ratelimitly_auth_key %s; ratelimitly_server %s;\n"):format(
                world.keys.minute,
                NOWHERE.address
            )
                .. "ratelimitly_zone hourly bucket=b rate=1r/h;\n"
                .. "ratelimitly_tracker deep service=s buffer_size=33;\n"
                .. ("scope many { %s }\n"):format(("ratelimitly zone=hourly;"):rep(17))
                .. ("scope huge { %s }\n"):format(("ratelimitly zone=hourly;"):rep(40)),
        })
        for _, warning in ipairs({
            [[2: ratelimitly_zone "hourly": the window of 3600000ms exceeds the key's quota of 60000ms]],
            [[3: ratelimitly_tracker "deep": buffer_size exceeds the key's quota of 32]],
            [[4: scope "many": .* the official clients refuse more than 16]],
            [[5: scope "huge": .* too large for a datagram]],
        }) do
            nginx:await_log("%[warn%].* ratelimitly: .*ratelimitly.conf:" .. warning)
        end
    end)

    it("opens no socket and starts no thread in the master", function()
        local function footprint(directives)
            local pid = world.nginx({ directives = directives, init_worker = "return" }).process.pid
            local threads = system.read("/proc/" .. pid .. "/status"):match("Threads:%s*(%d+)")
            -- The master talks to its worker over a socket pair, which it makes after its pid file.
            system.await("a worker", function()
                return system.children(pid)[1]
            end)
            return { threads, system.run("ls -l /proc/" .. pid .. "/fd | grep -c socket:") }
        end
        local rule = "ratelimitly_zone z bucket=b rate=1r/s; scope api { ratelimitly zone=z; }"
        assert.same(footprint("scope api {}"), footprint(world.reach(NOWHERE) .. rule))
    end)

    it("reads a path from nginx's prefix, and paths in a file from that file's folder", function()
        local server, dir = world.server(), world.dir()
        system.run("mkdir " .. dir .. "/limits")
        local nginx = world.nginx({
            dir = dir,
            init = 'rl.configure("limits/main.conf")',
            files = {
                ["limits/main.conf"] = "\239\187\191ratelimitly_auth_key_file api.key;\r\ninclude *.inc;",
                ["limits/api.key"] = server.key .. "\r\n",
                ["limits/1.inc"] = ("ratelimitly_server %s; ratelimitly_policy standard unit=600ms;"):format(
                    server.address
                ),
                ["limits/2.inc"] = "ratelimitly_zone z bucket=b rate=1r/h; scope api { ratelimitly zone=z; }",
            },
        })
        assert.equal("200 allowed", nginx:result("/api"))
    end)
end)
