-- `check` knows which variables exist in an nginx.conf, and whose bytes they hold.
local check = require("support.check")
local system = require("support.system")
local world = require("support.world")

local function using(template, parts)
    parts = parts or {}
    parts.zone = ('"bucket=%s" rate=1r/s'):format(template)
    return parts
end

describe("check of a variable's name", function()
    after_each(world.clean_up)

    it("warns of an unknown one, with the nearest", function()
        check.warns(
            'limits.conf:2: ratelimitly_zone "z": bucket: neither nginx nor this configuration declares '
                .. '$ratelimitly_clinet, so it renders empty; did you mean "$ratelimitly_client"?',
            using("$ratelimitly_clinet")
        )
        check.warns('"$limited"?', { zone = "bucket=b key=$limitd rate=1r/s", http = "geo $limited { default 1; }" })
        check.warns('"$http_x_tenant"?', using("a${htpp_x_tenant}b"))
    end)

    it("looks at every template", function()
        for _, setting in ipairs({ "cost", "final_cost", "local_rate" }) do
            check.warns(setting .. ": neither", { zone = "bucket=b rate=1r/s " .. setting .. "=$nothing" })
        end
        check.warns("rate: neither", { zone = "bucket=b rate=$nothing" })
        check.warns("service: neither", { settings = "ratelimitly_tracker t service=$nothing;" })
        local guard = "ratelimitly_tracker t service=s; ratelimitly_guard g tracker=t threshold=$nothing;"
        check.warns("threshold: neither", { settings = guard })
        check.warns("ratelimitly_label: neither", { settings = "scope s { ratelimitly_label $nothing; }" })
    end)

    it("knows every way to declare one", function()
        check.passes(using("$a $b $c $d $e $f $g $h $i $j $k $l $m $n $o $p $q $R $s $1 $ratelimitly_zone", {
            settings = "ratelimitly_invalid deny;",
            http = [[
                map $uri $a { ~(?<b>.) 1; include more.map; } geo $remote_addr $d {} split_clients $uri $e { * 1; }
                js_set $f main.f; perl_set $g 'sub {}'; geoip2 a.mmdb { $h country iso_code; }
                log_format mention $i;
            ]],
            server = [[server_name ~^(?P<j>.+)$; set $k 1; location ~ (?'l'.) { auth_request_set $m 1; }]],
            location = [[
                set_by_lua_block $n { return 1 } set_by_lua $o 'return 1'; set_md5 $p 1;
                if ($uri ~ "(?<q>.)") { rewrite (?<r>.) /; } proxy_redirect ~(?<s>.) /;
            ]],
            files = { ["more.map"] = "~*(?<c>.) 1; include more.map;" },
        }))
    end)

    it("takes no name from Lua, a comment or stream", function()
        check.warns("declares $a,", using("$a", { location = "content_by_lua 'print(\"$a\")'; # set $a 1;" }))
        check.warns("declares $a,", using("$a", { main = "stream { map $remote_addr $a {} }" }))
    end)

    it("warns of just those of nginx's own that Lua cannot read", function()
        local hidden = { "proxy_add_x_forwarded_for", "fastcgi_script_name" }
        local seen = { "binary_remote_addr", "server_name", "request_id", "realip_remote_addr", "http_host", "Scheme" }
        local nginx = world.nginx({
            directives = "",
            server = [[location / {
                set $mentioned $proxy_add_x_forwarded_for$fastcgi_script_name;
                content_by_lua_block { ngx.print(type(ngx.var[ngx.var.arg_name])) }
            }]],
        })
        for _, name in ipairs(hidden) do
            assert.equal("nil", nginx:get("/?name=" .. name).body)
            check.warns("nginx hides $" .. name, using("$" .. name, { location = "set $a $" .. name .. ";" }))
        end
        for _, name in ipairs(seen) do
            assert.equal("string", nginx:get("/?name=" .. name).body)
            check.passes(using("$" .. name, { settings = "ratelimitly_invalid deny;" }))
        end
    end)

    it("leaves a directive file alone, which cannot show what is declared", function()
        local file = system.write(world.dir() .. "/limits.conf", "ratelimitly_zone z bucket=$account rate=1r/s;")
        assert.matches(": ok", system.run("ratelimitly check --pedantic " .. file))
    end)
end)

describe("check of a value that a client chooses", function()
    after_each(world.clean_up)

    local function through(directives)
        return using("$a", { [directives:find("^map") and "http" or "server"] = directives })
    end

    it("notes it through map, set and captures, as it does the direct use", function()
        check.notes("$http_x ", using("$http_x"))
        for directives, source in pairs({
            ["map $http_x $a { default $http_x; }"] = "$http_x",
            ['map $uri $b { default "-$arg_x"; } map 1 $a { default $b; }'] = "$arg_x",
            ['map $http_x $a { "~^Bearer (.+)$" $1; }'] = "$http_x",
            ['map $cookie_x $a { "~^(?<id>[0-9]+)" $id; }'] = "$cookie_x",
            ["set $a $cookie_x;"] = "$cookie_x",
            ["location ~ ^/users/(?<a>[^/]+) {}"] = "$uri",
        }) do
            check.notes("$a (from " .. source .. ")", through(directives))
        end
    end)

    it("passes one that a map replaces or bounds", function()
        for _, directives in ipairs({
            "map $http_x $a { default free; key pro; }",
            'map $http_x $a { "~^Bearer (.{1,64})$" $1; default $remote_addr; }',
            'map $http_x $a { "~^[a-z]{1,32}$" $http_x; known $http_x; }',
            "map $a $b { default $a; } map $b $a { default $b; }",
        }) do
            check.passes(through(directives))
        end
    end)

    it("passes it under invalid deny, as it does the direct use", function()
        local parts = through("set $a $http_x;")
        parts.settings = "ratelimitly_invalid deny;"
        check.passes(parts)
    end)
end)

describe("check of a unix socket", function()
    after_each(world.clean_up)

    local function listening(template, server)
        return using(template, { server = server, location = check.ACCESS })
    end
    local SOCKET = "listen unix:/run/site.sock; "

    it("warns that its clients share a bucket", function()
        local warning = "nginx.conf:4: listen: every client of a unix socket has the same $ratelimitly_client"
        check.warns(warning, listening("$ratelimitly_client", SOCKET))
        check.warns("share one bucket", listening("$binary_remote_addr", SOCKET .. "set_real_ip_from 10.0.0.0/8;"))
    end)

    it("passes with realip, with another bucket, and in another server", function()
        check.passes(listening("$ratelimitly_client", SOCKET .. "set_real_ip_from unix:;"))
        check.passes(listening("$server_name", SOCKET))
        check.passes(listening("$ratelimitly_client", "listen unix:/run/admin.sock; } server { listen 80;"))
    end)
end)
