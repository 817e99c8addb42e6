local translation = require("support.translation")
local world = require("support.world")

local LIMITED = "location /a { ratelimitly zone=a; {{ok}} }"

describe("translate", function()
    after_each(world.clean_up)

    local refusals = {
        ["satisfy any in the location"] = {
            "satisfy",
            "satisfy all;",
            server = "location / { ratelimitly zone=a;\nsatisfy any; allow 127.0.0.1; deny all; }",
        },
        ["satisfy any from http"] = {
            "satisfy",
            "location /a (old/nginx.conf:",
            http = "satisfy ANY;",
            server = LIMITED,
        },
        ["satisfy any in a child"] = {
            "satisfy",
            "try_files /.none @name",
            server = "ratelimitly guard=g;\nlocation @child { satisfy any; }",
        },
        ["a handler that both ends early and may set a bucket"] = {
            "access_by_lua",
            "write return in place of that exit",
            http = "ratelimitly_zone user bucket=$user rate=1r/s;",
            server = "ratelimitly zone=user;\naccess_by_lua_block { ngx.var.user = 1 ngx.exit(ngx.OK) }",
        },
        ["a handler whose file varies"] = {
            "access_by_lua",
            "chosen by a variable",
            http = "access_by_lua_file $host.lua;",
            server = LIMITED,
        },
        ["a limit on the page of a 401"] = {
            "error_page",
            "skips the limits",
            server = LIMITED .. "\nerror_page 401 /a;",
        },
        ["a limit on the page of another module's 429"] = {
            "error_page",
            "skips the limits",
            server = LIMITED .. "location /other {\nerror_page 429 /a; }",
        },
        ["a limit on a page that an if chooses"] = {
            "error_page",
            "skips the limits",
            server = LIMITED .. "location /other { if ($arg_x) {\nerror_page 403 /a; return 403; } }",
        },
        ["a limit on a page served as 403"] = {
            "error_page",
            "skips the limits",
            server = LIMITED .. "\nerror_page 404 =403 /a;",
        },
        ["buffer_size under protocol 2"] = {
            "buffer_size",
            "--protocol 1",
            http = "ratelimitly_tracker v service=v buffer_size=9;",
            flags = "--protocol 2",
        },
        ["a key in another directive"] = { "set $k", "holds a key", server = "set $k {{key}};" },
        ["a key in Lua"] = { "local k", "holds a key", server = "log_by_lua_block {\nlocal k = '{{key}}' }" },
        ["an invalid input"] = { "zone=z", '"z"', server = "ratelimitly zone=z;" },
        ["a missing include in a map"] = { "include gone", "cannot be read", http = "map $a $b {\ninclude gone; }" },
        ["a map that includes itself"] = {
            nil,
            "include itself",
            http = "map $a $b { include loop; }",
            files = { loop = "include loop;" },
        },
        ["a pattern that would match its own files"] = { "include rate", "narrower", http = "include rate*.conf;" },
        ["a folder that the input would include"] = {
            "include *",
            "change the input",
            http = "include */nginx.conf;",
            out = "old/new",
        },
        ["a folder whose name is a pattern"] = { nil, "miss includes", out = "new[1]" },
        ["lua_code_cache off"] = { "lua_code_cache", "set it to on", http = "lua_code_cache off;", server = LIMITED },
        ["the input's folder"] = { nil, "is not empty", out = "old" },
        ["a folder around the input"] = { nil, "is not empty", out = "." },
        ["a file as the folder"] = { nil, "cannot be used as a folder", out = "old/nginx.conf" },
        ["a file with no http"] = { nil, "has no http block", conf = "events {}" },
        ["a directive file"] = { nil, "has no http block", conf = "ratelimitly_fail open;" },
        ["a file with nothing to move"] = { nil, "nothing to translate", conf = "events {} http {}" },
    }
    for name, case in pairs(refusals) do
        it("refuses " .. name .. ", and writes nothing", function()
            translation.run(case):assert_finding(1, "error", case)
        end)
    end

    local function redirect(directive, target)
        return ("location / { ratelimitly zone=a;\n%s; }\nlocation %s { ratelimitly zone=b; }"):format(
            directive,
            target
        )
    end
    local warnings = {
        ["try_files to a name"] = { "try_files", "location @b (", server = redirect("try_files $uri @b", "@b") },
        ["try_files to a pattern"] = {
            "try_files",
            "location ~* \\.php$ (",
            server = redirect("try_files $uri /i.PHP?$args", "~* \\.php$"),
        },
        ["try_files to a variable"] = {
            "try_files",
            "location /b/c (",
            server = redirect("try_files $uri /b$uri", "/b/c"),
        },
        ["try_files to no limit"] = {
            "try_files",
            "location @b (",
            server = "location / { ratelimitly zone=a;\ntry_files $uri @b; } location @b {}",
        },
        ["try_files to a status"] = { "try_files", "missing file", server = redirect("try_files $uri =404", "/b") },
        ["try_files under a bucket of $uri"] = {
            "try_files",
            "see $uri",
            http = "ratelimitly_zone p bucket=$uri rate=1r/s;",
            server = "ratelimitly zone=p;\ntry_files $uri /i;",
        },
        ["try_files under a bucket mapped from $uri"] = {
            "try_files",
            "see $uri",
            http = 'map "x${URI}" $m { default $m; } map $m$n $n { } ratelimitly_zone p bucket=$n rate=1r/s;',
            server = "ratelimitly zone=p;\ntry_files $uri /i;",
        },
        ["try_files to where a bucket's variable is set"] = {
            "try_files",
            "see $plan",
            http = "ratelimitly_zone p bucket=$plan rate=1r/s;",
            server = "ratelimitly zone=p;\ntry_files $uri @b; location @b { set $plan b; }",
        },
        ["try_files to where a bucket's variable is captured"] = {
            "try_files",
            "see $app",
            http = "ratelimitly_zone p bucket=$app rate=1r/s;",
            server = "ratelimitly zone=p;\ntry_files $uri /i.php; location ~ ^/(?<app>.+)php$ { }",
        },
        ["index"] = { "index", "location =/i.php (", server = redirect("index i.php", "=/i.php") },
        ["an inherited error_page"] = {
            "error_page",
            "limits of both",
            http = "error_page 502 /b/page;",
            server = redirect("gzip on", "^~ /b"),
        },
        ["error_page to another report"] = {
            "error_page",
            "tracker of the first",
            server = "location / { ratelimitly_report t;\nerror_page 404 @b; } location @b { ratelimitly_report u; }",
        },
        ["an inherited limit on the page of a 403"] = {
            "error_page",
            "skips the limits",
            server = "ratelimitly zone=a; location / {\nerror_page 403 /page; }",
        },
        ["return under a report"] = {
            "return",
            "not reported",
            server = "ratelimitly_report t; location / { if ($arg_a) {\nreturn 204; } }",
        },
        ["satisfy any under a report"] = {
            "satisfy",
            "skip the report",
            server = "ratelimitly_report t;\nsatisfy any;",
        },
        ["index in a pattern for folders"] = {
            "index",
            "location =/i.php (",
            server = "index /i.php; location ~ [.]php(/|$) { ratelimitly zone=a; }"
                .. "location =/i.php { ratelimitly zone=b; }",
        },
        ["an import that is beside the configuration"] = {
            "js_import",
            "old/main.js is not copied",
            http = "js_path /usr/share/njs;\njs_import main.js;",
            files = { ["main.js"] = "" },
        },
        ["an access handler that is not postponed"] = {
            "access_by",
            "authentication",
            http = "access_by_lua_no_postpone on;",
        },
        ["a relative certificate"] = {
            "ssl_cert",
            "old/tls/a.pem is not copied",
            server = "ssl_certificate tls/a.pem;",
        },
        ["a certificate that is named for the server"] = {
            "ssl_cert",
            "old/$ssl_server_name.crt is not copied",
            server = "ssl_certificate $ssl_server_name.crt;",
        },
        ["a relative certificate in a map"] = {
            "ssl_cert",
            "old/tls/b.pem is not copied",
            http = "map $ssl_server_name $cert { hostnames; a /full/a.pem; default tls/b.pem; }",
            server = "ssl_certificate $cert;",
        },
        ["post_action"] = { "post_action", "limits of both", server = redirect("post_action @b", "@b") },
        ["a relative password file"] = {
            "auth_basic",
            "old/users is not copied",
            server = "auth_basic_user_file users;",
        },
    }
    for name, case in pairs(warnings) do
        it("warns of " .. name, function()
            translation.run(case):assert_finding(0, "warning", case)
        end)
    end

    it("warns of no redirect that cannot happen, and of no path that still resolves", function()
        local run = translation.run({
            http = "js_path /usr/share/njs; js_import main.js; map $host $cert { default /full/a.pem; }",
            server = [[
                ssl_certificate $cert;
                ssl_certificate_key ${cert}.key;
                auth_basic_user_file $document_root/users;
                index index.php;
                ratelimitly zone=a;
                location / { ratelimitly zone=b; }
                location ~* \.(css|jpe?g)$ { }
                location = /robots.txt { }
                location /private { deny all; try_files $uri /index.php; }
                location ~ \.php$ { ratelimitly zone=b; {{ok}} }
            ]],
        })
        assert.same({ 0 }, { run.code, run.output:match("warning.*") })
    end)

    it("escapes the control characters of paths and of the input in all that it prints", function()
        local ESCAPE = "\27]0;x\7"
        for code, server in pairs({
            [0] = ("ssl_certificate '%s'; ratelimitly zone=a;"):format(ESCAPE),
            [1] = ("location '/%s' { satisfy any; ratelimitly zone=a; }"):format(ESCAPE),
        }) do
            local run = translation.run({ out = "new" .. ESCAPE, server = server })
            assert.equal(code, run.code, run.output)
            translation.assert_has(run.output, "\\x1b]0;x\\x07")
            assert.is_nil(run.output:find("[\27\7]"))
        end
    end)

    it("is silent where nothing changes", function()
        local run = translation.run({
            server = [[
                ssl_certificate /full/a.pem;
                location /open { satisfy any; access_by_lua_block { return } try_files $uri @b; }
                location /all { satisfy any; location /all/in { satisfy all; ratelimitly zone=a; } }
                location /a { ratelimitly zone=a; try_files $uri /same.html; error_page 429 @b; error_page 404 /open; }
                location /b { ratelimitly zone=b; return 204; }
                location /same { ratelimitly zone=a; }
                location ~ \.php$ { ratelimitly zone=c; }
                location @b { ratelimitly zone=b; }
            ]],
        })
        assert.same({ 0 }, { run.code, run.output:match("warning.*") })
    end)
end)
