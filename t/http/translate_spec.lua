local backends = require("support.backend")
local system = require("support.system")
local translation = require("support.translation")
local world = require("support.world")

local assert_has = translation.assert_has

local LIMITED = "location /a { ratelimitly zone=a; {{ok}} }"

local function assert_asks(run, expected)
    for path, summary in pairs(expected) do
        assert.equal(path .. " " .. summary, path .. " " .. run:ask(path))
    end
end

describe("a translated configuration", function()
    after_each(world.clean_up)

    it("asks what rl-nginx asks, through every kind of inheritance", function()
        local run = translation.run({
            http = [[
                map_hash_bucket_size 128;
                ratelimitly_group both zone=b zone=a;
                ratelimitly_zone known "bucket=boundary:$arg_name" rate=10000r/s;
            ]],
            server = [[
                ratelimitly_label server;
                location /inherits { {{ok}} }
                location /replaces {
                    ratelimitly group=both guard=g;
                    ratelimitly zone=b guard=g;
                    location /replaces/nested { {{ok}} }
                    location /replaces/plain { location /replaces/plain/label {
                        ratelimitly_label first; ratelimitly_label "m=$request_method"; {{ok}}
                    } }
                    {{ok}}
                }
                location = /guard { ratelimitly guard=g; ratelimitly_label ""; {{ok}} }
                location ~ "^/known{1}$" { ratelimitly zone=known; {{ok}} }
                location /if { ratelimitly zone=c; if ($arg_x) { {{ok}} } }
                location /except { ratelimitly zone=c; limit_except POST { allow all; } }
                location /jump { rewrite ^ /guard last; }
                location /named { error_page 418 = @named; return 418; }
                location @named { ratelimitly zone=c; {{ok}} }
                ratelimitly zone=a;
            ]],
        })
        assert.is_nil(run.output:match("warning.*"))
        assert_asks(run:start(), {
            ["/inherits"] = "200 [a 'server']",
            ["/replaces"] = "200 [b a b g 'server']",
            ["/replaces/nested"] = "200 [b a b g 'server']",
            ["/replaces/plain/label"] = "200 [b a b g 'm=GET']",
            ["/guard"] = "200 [g]",
            ["/known?name=known-bucket"] = "200 [98300f8a73dd010d75b92ce8d2298cc7 'server']",
            ["/if?x=1"] = "200 [c 'server']",
            ["/except"] = "404 [c 'server']",
            ["/jump"] = "200 [g]",
            ["/named"] = "200 [c 'server']",
            ["/nowhere"] = "404 [a 'server']",
        })
        run.nginx:allow_log("No such file", "ratelimitly: limited")
        run.responder:script("reply({ deficits = { 1 } })")
        local refused = run.nginx:get("/inherits")
        assert.same({ 429, "deny" }, { refused.status, refused.verdict })
    end)

    it("reports where rl-nginx does, beside the Lua handlers that were there", function()
        local run = translation.run({
            http = [[
                lua_shared_dict seen 64k;
                init_by_lua_block { ngx.shared.seen:set("init", 1) return }
                init_worker_by_lua_block { -- a comment
                    ngx.shared.seen:set("worker", 2)
                }
                log_by_lua_block {
                    (ngx.shared.seen):set("http", 3)
                }
            ]],
            server = [[
                ratelimitly_report t;
                location /inherits { {{ok}} }
                location /limited { ratelimitly zone=a; ratelimitly_report off; {{ok}} }
                location /off { ratelimitly_report off; {{ok}} }
                location /theirs { ratelimitly_report off; access_by_lua_block { ngx.exit(403) } }
                location /own { ratelimitly_report u; log_by_lua_block {ngx.shared.seen:set("own", 4)} {{ok}} }
                location /seen { content_by_lua_block {
                    for _, name in ipairs { "init", "worker", "http", "own" } do
                        ngx.print(ngx.shared.seen:get(name))
                    end
                } }
            ]],
        })
        assert_has(run.output, run:place("init_by_lua_block") .. ": init_by_lua_block: now starts with our call")
        -- A decision waits for discovery, which a report would not.
        assert.equal("200 [a]", run:start():ask("/limited"))
        for _, path in ipairs({ "/inherits", "/off", "/theirs", "/own" }) do
            assert.equal(path == "/theirs" and "403" or "200", run:ask(path))
        end
        assert.equal("t u", run:reports(2))
        assert.equal("1234", run.nginx:get("/seen").body)
    end)

    it("carries a table with more entries than a configuration may have words", function()
        local run = translation.run({
            http = "geo $net { include nets; }",
            server = LIMITED,
            files = { nets = ("127.0.0.1 near;\n"):rep(300000) },
        })
        assert.equal(300000 * 16, #system.read(run.out .. "/nets"))
    end)

    it("follows includes of every kind, and needs no file of the old folder", function()
        local run = translation.run({
            connection = "include ratelimitly.conf;",
            http = [[
                include mime.types;
                map $arg_plan $plan { include maps/*.map; }
                geo $net { include ../common/nets; }
                include {{old}}/sites/*.conf;
                include none/*.conf;
            ]],
            server = [[
                server_name three;
                ratelimitly zone=a;
                include "./snippets/api.conf";
                location /rule { include snippets/rule.conf; {{ok}} }
                include ../common/loc*.conf;
            ]],
            files = {
                ["ratelimitly.conf"] = [[
                    ratelimitly_auth_key {{key}}; ratelimitly_dns_srv rl.test; ratelimitly_resolver {{dns}};
                ]],
                ["mime.types"] = "types { include more.types; }",
                ["more.types"] = "text/x-one one;",
                ["maps/plans.map"] = "default free; include maps/deeper/gold;",
                ["maps/deeper/gold"] = "g gold;",
                ["../common/nets"] = "127.0.0.0/8 near;",
                ["../common/location.conf"] = "location /outside { ratelimitly zone=c; {{ok}} }",
                ["snippets/rule.conf"] = "ratelimitly zone=b;",
                ["snippets/api.conf"] = 'location /api { ratelimitly_label "$plan $net"; {{ok}} }',
                ["sites/one.conf"] = "server { listen 127.0.0.1:{{port}}; server_name one;\n"
                    .. "include snippets/rule.conf; include snippets/api.conf; }",
                ["sites/two.conf"] = "server { listen 127.0.0.1:{{port}}; server_name two;\n"
                    .. "ratelimitly zone=c; include snippets/api*; }",
            },
        })
        system.run(("rm -r %s %s/common"):format(run.old, run.base))
        run:start()
        assert.equal("200 [b 'gold near']", run:ask("/api?plan=g", { Host = "one" }))
        assert.equal("200 [c 'free near']", run:ask("/api", { Host = "two" }))
        for path, summary in pairs({ api = "[a 'free near']", rule = "[b]", outside = "[c]" }) do
            assert.equal("200 " .. summary, run:ask("/" .. path, { Host = "three" }))
        end
    end)

    for name, newline in pairs({ LF = "\n", CRLF = "\r\n" }) do
        it("keeps all other text, with " .. name, function()
            local function lines(text)
                return (text:gsub("\n", newline))
            end
            local run = translation.run({
                out = "new",
                files = { ["same.conf"] = "# untouched\ngzip  on ;" },
                conf = lines([[
load_module "modules/ngx_http_rn_module.so";
load_module modules/ngx_http_lua_module.so;
events {}
http {
	# ratelimitly zone=commented;
	ratelimitly_auth_key {{key}}; # was {{key}}
	ratelimitly_zone a  "bucket=a;}"
		rate=1r/s;
	resolver 127.0.0.1:1;
	include {{old}}/same.conf;
	server { # main
		server_name example.com;
		location /api/ { ratelimitly zone=a; set $x 'ratelimitly zone=a;'; }
		ratelimitly_label x;
	}
}
]]),
            })
            local expected = lines([[
load_module modules/ngx_http_lua_module.so;
events {}
http {
	# ratelimitly zone=commented;
	# was <hidden>
	resolver 127.0.0.1:1;
	include {{old}}/same.conf;
	server { # main
		server_name example.com;
		location /api/ { access_by_lua_block { {{rl}}.access("example_com_api") } set $x 'ratelimitly zone=a;'; }
	}

	variables_hash_bucket_size 128;
	include ratelimitly-http.conf;
	init_by_lua_block { {{rl}}.configure("{{out}}/ratelimitly.conf") }
	init_worker_by_lua_block { {{rl}}.init_worker() }
	log_by_lua_block { {{rl}}.log() }
}
]])
            local out = system.run("cd " .. run.out .. " && pwd -P"):sub(1, -2)
            local values = { old = run.old, out = out, rl = 'require("resty.ratelimitly")' }
            assert.equal(system.fill(expected, values), run:read("nginx.conf"))
            assert_has(run:read("ratelimitly.conf"), "resolver 127.0.0.1:1;")
            assert_has(run.output, "old/nginx.conf:6: the key in this comment is left out")
            assert.is_nil(run.output:find("needs ngx_lua"))
        end)
    end

    for name, connection in pairs({
        directive = "ratelimitly_auth_key {{key}};",
        file = "ratelimitly_auth_key_file secret;",
        include = "include {{old}}/key.conf;",
    }) do
        it("has the key (from " .. name .. ") in one file, which only its owner can read", function()
            local run = translation.run({
                out = "new",
                connection = connection .. " ratelimitly_server 127.0.0.1:1;",
                server = LIMITED,
                files = { secret = "{{key}}\n", ["key.conf"] = "ratelimitly_auth_key\n'{{key}}';" },
            })
            local holders =
                system.run(("cd %s && grep -rl %s . | xargs stat -c '%%n %%a'"):format(run.out, world.keys.cookie))
            assert.equal("./api.key 600\n", holders)
            assert_has(system.run("ratelimitly check --strict " .. run.out .. "/ratelimitly.conf"), "scopes: 1")
            assert_has(run.output, "needs ngx_lua")
        end)
    end

    it("has no copy that more people can read than could read its original", function()
        local run = translation.run({ out = "new" })
        for i, restrict in ipairs({ "chmod 600 old/nginx.conf", "chmod 644 old/nginx.conf && chmod 700 old" }) do
            local command = "cd %s && %s && ratelimitly translate old/nginx.conf --out a/%d"
            system.run(command:format(run.base, restrict, i))
            local modes = system.run(("cd %s/a/%d && stat -c %%a nginx.conf ratelimitly.conf"):format(run.base, i))
            assert.equal("600\n600\n", modes)
        end
    end)

    it("reads a variable that nginx hides from Lua", function()
        local run = translation.run({
            server = 'location / { ratelimitly zone=a; ratelimitly_label "${proxy_add_x_forwarded_for}!"; {{ok}} }',
        })
        assert.equal("200 [a 'far, 127.0.0.1!']", run:start():ask("/", { ["X-Forwarded-For"] = "far" }))
    end)

    it("runs a post_action, and charges nothing more for it", function()
        local backend = backends.listen()
        local server =
            "ratelimitly zone=a; location / { post_action @done; {{ok}} } location @done { proxy_pass http://%s; }"
        assert.equal("200 [a]", translation.run({ server = server:format(backend.address) }):start():ask("/"))
        assert(backend:accept()):await("GET /"):respond()
    end)

    it("passes check where no request comes to a limit", function()
        local run = translation.run({
            http = "server { listen 127.0.0.1:{{port}}; server_name old; ratelimitly zone=a; return 301 /; }",
            server = [[
                ratelimitly zone=a;
                location / { return 204; }
                location /moved { ratelimitly zone=b; rewrite ^ /c last; }
                location /b { ratelimitly zone=b; return 204; location /b/in { {{ok}} } }
                location /c { ratelimitly zone=c; {{ok}} }
                location /private { auth_request /auth; {{ok}} }
                location = /auth { internal; ratelimitly zone=c; {{ok}} }
                server_name localhost;
            ]],
        })
        assert.equal(0, run.code, run.output)
        system.run("ratelimitly check --strict " .. system.quote(run.out .. "/nginx.conf"))
        assert_asks(run:start(), {
            ["/"] = "204",
            ["/moved"] = "200 [c]",
            ["/b/in"] = "200 [b]",
            ["/private"] = "200 [a]",
        })
    end)

    it("meets the limits on both sides of try_files, as the warning says", function()
        local run = translation.run({
            server = [[
                location / { ratelimitly zone=a; try_files $uri @app; }
                location @app { ratelimitly zone=b; ratelimitly zone=a; {{ok}} }
            ]],
            files = { page = "page" },
        })
        assert_has(run.output, "Lua decides before try_files")
        assert_asks(run:start(), { ["/page"] = "200 [a]", ["/missing"] = "200 [a] [b]" })
    end)

    local BUFFER = "ratelimitly_tracker v service=v buffer_size=9;"
    for name, case in pairs({
        ["by default"] = { protocol = 2 },
        ["for a buffer_size"] = { protocol = 1, http = BUFFER },
        ["when told"] = { protocol = 1, flags = "--protocol 1" },
        ["when the input says so"] = { protocol = 1, http = "ratelimitly_protocol 1;" },
        ["when told, whatever the input says"] = {
            protocol = 2,
            http = "ratelimitly_protocol 1;",
            flags = "--protocol 2",
        },
    }) do
        it(("speaks protocol %d %s"):format(case.protocol, name), function()
            case.server = "location / { ratelimitly zone=a guard=g; {{ok}} }"
            local run = translation.run(case):start()
            assert_has(run.output, "protocol " .. case.protocol .. ": ")
            assert.equal("200 [a g]", run:ask("/"))
            local guard = run.responder:received("request")[1].guards[1]
            assert.equal(case.protocol == 1 and 32 or nil, guard.buffer_size)
        end)
    end

    it("keeps a guard all or nothing, and says so, unless the input has chosen", function()
        local run = translation
            .run({
                http = "ratelimitly_guard chosen tracker=t threshold=1s shed=gradual;",
                server = "location / { ratelimitly guard=g guard=chosen; ratelimitly_report t; {{ok}} }",
            })
            :start()
        assert_has(run.output, "guards have shed=all, as in rl-nginx")
        local written = run:read("ratelimitly.conf")
        assert.matches("ratelimitly_guard g [^\n]* shed=all;\n", written)
        assert.matches("threshold=1s shed=gradual;\n", written)
        assert.matches("^200", run:ask("/"))
    end)

    it("speaks protocol 1 for a format-0 key", function()
        local key = assert(system.read("t/vectors.json"):match('"(rl%-aes1%w+)",%s*"auth": "aes",%s*"format": 0'))
        local run = translation.run({ key = key, server = LIMITED })
        assert_has(run.output, "protocol 1: the key is of format 0")
        assert_has(run:read("ratelimitly.conf"), "ratelimitly_protocol 1;")
    end)
end)
