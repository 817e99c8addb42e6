local http2 = require("support.http2")
local system = require("support.system")
local trace = require("support.trace")
local world = require("support.world")

local SCOPES = [[
    ratelimitly_fail close;
    scope none {}
    scope a      { ratelimitly zone=a; }
    scope b      { ratelimitly zone=b; }
    scope a_t    { ratelimitly zone=a guard=g; ratelimitly_report t; }
    scope ab_u   { ratelimitly zone=a guard=g guard=h; ratelimitly zone=b; ratelimitly_report u; }
    scope only_u { ratelimitly_report u; }
    scope full   { ratelimitly zone=full; ratelimitly_report t; }
    scope a_full { ratelimitly zone=a; ratelimitly zone=full; }
    scope slow   { ratelimitly guard=slow; }
    scope lost   { ratelimitly zone=lost; }
    scope bad    { ratelimitly zone=bad; }
]]

-- The scope of the first location is the argument `first`, and that of the last one `last`.
local SERVER = [[
    access_by_lua_block { rl.access(ngx.var.arg_first) }
    location /last/  { access_by_lua_block { rl.access(ngx.var.arg_last) } alias {{dir}}/; }
    location @last   { access_by_lua_block { rl.access(ngx.var.arg_last) } try_files /page =500; }
    location /origin { access_by_lua_block { return } add_header X-Accel-Redirect /last/page?$args; return 200; }

    location /index/         { alias {{dir}}/; index /last/page; }
    location /try_files      { try_files /missing /last/page?$args; }
    location /named          { try_files /missing @last; }
    location /error_page     { log_not_found off; error_page 404 = /last/page?$args; }
    location /accel_redirect { proxy_pass http://127.0.0.1:{{port}}/origin; }
    location /exec           { content_by_lua_block { ngx.exec("/last/page", ngx.var.args) } }
    location /exec_named     { content_by_lua_block { ngx.exec("@last") } }
    location /thrice         { try_files /missing /exec?$args; }
    location /rewrite        { rewrite ^ /last/page last; }
    location /custom         { error_page 429 /last/page?$args; }
    location /custom_named   { error_page 429 @last; }
    location /own_refusal {
        access_by_lua_block { ngx.exit(rl.check(ngx.var.arg_first) and ngx.DECLINED or 429) }
        error_page 429 @last;
    }

    # Checks each scope of `check`, at once if `parallel`, and tells the results in a header.
    location /check {
        access_by_lua_block {
            local results, threads = {}, {}
            for scope in ngx.var.arg_check:gmatch("[^,]+") do
                local at = #threads + 1
                threads[at] = ngx.thread.spawn(function()
                    results[at] = ("%s %s"):format(rl.check(scope))
                end)
                if not ngx.var.arg_parallel then ngx.thread.wait(threads[at]) end
            end
            for _, thread in ipairs(ngx.var.arg_parallel and threads or {}) do ngx.thread.wait(thread) end
            ngx.header["X-Checks"] = table.concat(results, ", ")
            if ngx.var.arg_last then rl.access(ngx.var.arg_last) end
        }
        try_files /page =500;
    }

    log_subrequest on;
    location /sub {
        internal;
        rewrite_by_lua_block { assert(rl.check("full")) rl.access("ab_u") }
        try_files /page =500;
    }
    location /auth_request { auth_request /sub; try_files /page =500; }
    location /mirror       { mirror /sub; try_files /page =500; }
    location /ssi          { ssi on; ssi_types *; try_files /ssi =500; }
    location /capture {
        content_by_lua_block { ngx.print(ngx.location.capture("/sub", { share_all_vars = true }).body) }
    }

    location /forbid { return 403; }
    location /deny         { deny all; }
    location /basic        { auth_basic x; auth_basic_user_file users; try_files /page =500; }
    location /unauthorized { auth_request /forbid; }
    location /deny_page    { deny all; error_page 403 /last/page?$args; }
    location /basic_page   { auth_basic x; auth_basic_user_file users; error_page 401 /last/page?$args; }
    location /deny_handled { deny all; error_page 403 = @last; }

    location /any {
        satisfy any;
        deny all;
        auth_basic x;
        auth_basic_user_file users;
        try_files /page =500;
    }
    location /to_any     { access_by_lua_block { rl.access(ngx.var.arg_last) } try_files /missing /any?$args; }
    location /any_page   { error_page 429 /any?$args; }
    location /in_content { access_by_lua_block { return } content_by_lua_block { rl.access("a") } }
    location /in_timer   { access_by_lua_block { ngx.timer.at(0, function() rl.check("a") end) } empty_gif; }
]]

local FILES = { page = "page", ssi = '<!--# include virtual="/sub" -->', users = "user:{PLAIN}secret\n" }

describe("a request's lifecycle", function()
    local site

    lazy_setup(function()
        site = trace.start({ directives = SCOPES, server = SERVER, files = FILES })
        site.nginx:allow_log("ratelimitly: mismatch", "ratelimitly: invalid", "access forbidden by rule")
    end)
    lazy_teardown(world.clean_up)

    local function assert_page(expected, path)
        local line, response = site:get(path)
        assert.same({ path, expected, "page" }, { path, line, response.body })
    end

    local REDIRECTS = { "index/", "try_files", "named", "error_page", "accel_redirect", "exec", "exec_named", "thrice" }
    for _, way in ipairs(REDIRECTS) do
        it("evaluates each zone and guard once, skips none and reports once across " .. way, function()
            local path = "/" .. way .. "?first=%s&last=%s"
            assert_page("200 allowed: a g; report t", path:format("a_t", "a_t"))
            assert_page("200 allowed: a g; b h; report t", path:format("a_t", "ab_u"))
            assert_page("200 allowed: a b g h; report u", path:format("ab_u", "a_t"))
            assert_page("200 allowed: a g; report t", path:format("none", "a_t"))
            assert_page("200 allowed: a g; report t", path:format("a_t", "none"))
            assert_page("200 allowed: a; report u", path:format("a", "only_u"))
            assert.equal("429 limited: a g; full", (site:get(path:format("a_t", "a_full"))))
        end)
    end

    it("charges a request that arrives only by `rewrite ... last`", function()
        assert_page("200 allowed: a g; report t", "/rewrite?first=b&last=a_t")
        assert.equal("429 limited: full", (site:get("/rewrite?first=b&last=full")))
    end)

    for _, way in ipairs({ "custom", "custom_named" }) do
        it("serves a refusal's own page, asking and reporting nothing more, through /" .. way, function()
            for first, expected in pairs({
                full = "429 limited: full",
                slow = "429 shed: slow",
                lost = "429 unavailable: lost",
                bad = "429 invalid: ",
            }) do
                assert_page(expected, ("/%s?first=%s&last=%s"):format(way, first, first))
                assert_page(expected, ("/%s?first=%s&last=ab_u"):format(way, first))
            end
        end)
    end

    for _, case in ipairs({
        { "a", "true allowed", "200 allowed: a" },
        { "none", "true -", "200 -: " },
        { "a,a&last=a", "true allowed, true allowed", "200 allowed: a" },
        { "a&last=ab_u", "true allowed", "200 allowed: a; b g h; report u" },
        { "full", "false limited", "200 limited: full" },
        { "full,full&last=full", "false limited, false limited", "429 limited: full" },
        { "full&last=a", "false limited", "429 limited: full" },
        { "slow&last=none", "false shed", "429 shed: slow" },
        { "lost&last=lost", "false unavailable", "429 unavailable: lost" },
        { "bad&last=bad", "false invalid", "429 invalid: " },
        { "full,a", "false limited, true allowed", "200 limited: full; a" },
        -- The denial charged nothing, so `a` is still owed.
        { "a_full,a", "false limited, true allowed", "200 limited: a full; a" },
        { "a,b&parallel=1&last=ab_u", "true allowed, true allowed", "200 allowed: a; b; g h; report u" },
        { "full,a&parallel=1&last=a", "false limited, true allowed", "429 limited: full; a" },
        { "none,full,a&parallel=1&last=a", "true -, false limited, true allowed", "429 limited: full; a" },
    }) do
        it("returns from check, and leaves enforcing to access: " .. case[1], function()
            local line, response = site:get("/check?check=" .. case[1])
            assert.same({ case[2], case[3] }, { response.headers["x-checks"], line })
        end)
    end

    it("serves the error page of a handler that enforces check itself", function()
        assert_page("429 limited: full", "/own_refusal?first=full&last=full")
    end)

    for _, way in ipairs({ "auth_request", "mirror", "ssi", "capture" }) do
        it("neither decides nor reports a subrequest of " .. way, function()
            assert_page("200 allowed: a g; report t", "/" .. way .. "?first=a_t")
            assert_page("200 -: ", "/" .. way .. "?first=none")
        end)
    end

    it("consumes nothing when nginx's own checks refuse", function()
        assert.equal("403 -: ", (site:get("/deny?first=a_t")))
        assert.equal("401 -: ", (site:get("/basic?first=a_t")))
        assert.equal("403 -: ", (site:get("/unauthorized?first=a_t")))
        local credentials = { Authorization = "Basic dXNlcjpzZWNyZXQ=" }
        assert.equal("200 allowed: a g; report t", (site:get("/basic?first=a_t", credentials)))
    end)

    it("consumes nothing for the error page of such a refusal, unless that page takes the request over", function()
        assert_page("403 -: ", "/deny_page?first=a_t&last=a_t")
        assert_page("401 -: ", "/basic_page?first=a_t&last=full")
        assert_page("200 allowed: a", "/deny_handled?first=a&last=a")
    end)

    it("keeps a `satisfy any` location shut after a grant, no rule, a repeat, a refusal or a mistake", function()
        for path, status in pairs({
            ["/any?first=a"] = 401,
            ["/any?first=none"] = 401,
            ["/any?first=full"] = 429,
            ["/to_any?last=a&first=a"] = 401,
            ["/to_any?last=a&first=ab_u"] = 401,
            ["/any_page?first=full"] = 401,
            ["/any?first=misspelt"] = 500,
        }) do
            local _, response = site:get(path)
            assert.same({ path, status }, { path, response.status })
            assert.not_equal("page", response.body)
        end
        site.nginx:await_log('unknown scope "misspelt"')
    end)

    it("refuses access() in the content phase", function()
        assert.equal("500 -: ", (site:get("/in_content")))
        site.nginx:await_log("access%(%) belongs in the access or precontent phase, not in content")
    end)

    it("refuses check() in a timer, and names the library", function()
        site:get("/in_timer")
        site.nginx:await_log("check%(%) reads a request's variables, which the timer phase does not have; use resty")
    end)

    local SEQUENCE = { "a_t", "full", "a_t", "none", "slow", "a_t" }
    local RESULTS = { "200 allowed", "429 limited", "200 allowed", "200 -", "429 shed", "200 allowed" }
    local WIRE = "a g; full; a g; slow; a g; report t; report t; report t"

    it("starts afresh for each request of a kept-alive, pipelined connection", function()
        local connection, results = site.nginx:connect(), {}
        for _, scope in ipairs(SEQUENCE) do
            connection:send(("/try_files?first=%s&last=%s"):format(scope, scope))
        end
        for i in ipairs(SEQUENCE) do
            local response = connection:receive()
            results[i] = response.status .. " " .. response.headers["x-outcome"]
        end
        connection:close()
        assert.same({ RESULTS, WIRE }, { results, site:wire() })
    end)

    it("does the same for each request over HTTP/2", function()
        local results = {}
        for i, scope in ipairs(SEQUENCE) do
            local url = ("http://127.0.0.1:%d/try_files?first=%s&last=%s"):format(site.nginx.h2_port, scope, scope)
            local head = system.run("curl -q -sSi --noproxy '*' --http2-prior-knowledge " .. system.quote(url))
            results[i] = head:match("^HTTP/2 (%d+)") .. " " .. head:match("x%-outcome: (%S+)")
        end
        assert.same({ RESULTS, WIRE }, { results, site:wire() })
    end)

    it("keeps the streams of one HTTP/2 connection apart", function()
        local paths = {}
        for i, scope in ipairs(SEQUENCE) do
            paths[i] = ("/try_files?first=%s&last=%s"):format(scope, scope)
        end
        assert.same({ 200, 429, 200, 200, 429, 200 }, http2.connect(site.nginx.h2_port):send(paths):statuses())
        -- Requests that leave in one batch keep no order.
        local counts = {}
        for line in site:wire():gmatch("%a[^;]*") do
            counts[line] = (counts[line] or 0) + 1
        end
        assert.same({ ["a g"] = 3, full = 1, slow = 1, ["report t"] = 3 }, counts)
    end)
end)

describe("a request that goes on without a grant", function()
    after_each(world.clean_up)

    it("is not asked about again, and never opens a `satisfy any` location", function()
        local site = trace.start({
            directives = SCOPES
                .. "ratelimitly_fail open; scope dry { ratelimitly zone=full; ratelimitly_dry_run on; }",
            server = SERVER,
            files = FILES,
        })
        site.nginx:allow_log("ratelimitly: mismatch", "ratelimitly: invalid")
        assert.equal("200 unavailable: lost", (site:get("/thrice?first=lost&last=lost")))
        assert.equal("200 unavailable: lost; a", (site:get("/thrice?first=lost&last=a")))
        assert.equal("429 limited: lost; full", (site:get("/thrice?first=lost&last=full")))
        assert.equal("429 limited: full", (site:get("/thrice?first=dry&last=full")))
        assert.equal("401 unavailable: lost", (site:get("/any?first=lost")))
        assert.equal("401 invalid: ", (site:get("/any?first=bad")))
        assert.equal("401 limited: full", (site:get("/any?first=dry")))
    end)
end)
