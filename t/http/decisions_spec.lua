local system = require("support.system")
local trace = require("support.trace")
local world = require("support.world")

describe("the decision table", function()
    after_each(world.clean_up)

    -- `world.keys.minute` as a cookie: windows of at most a minute, and a buffer of 32.
    local KEY = "rl-cookie1q2fpqqqqqqqqqqqqqypqxpq9qcrsszg2pvxq6rs0zqg3yyc5z5tpwxqergd3c8g7ragtzs3kqu0lrf"
    local SCOPES = [[
        ratelimitly_zone hourly bucket=hourly rate=1r/h;
        ratelimitly_tracker deep service=deep buffer_size=33;
        ratelimitly_guard deep tracker=deep threshold=1s;
        scope reporting {
            ratelimitly_report t;
            scope granted { ratelimitly zone=a guard=g; }
            scope limited { ratelimitly zone=a; ratelimitly zone=full guard=g; }
            scope both    { ratelimitly zone=full guard=slow; }
            scope shed    { ratelimitly zone=a guard=g guard=slow; }
            scope lost    { ratelimitly zone=lost; }
            scope invalid { ratelimitly zone=a; ratelimitly zone=bad; }
            scope window  { ratelimitly zone=a; ratelimitly zone=hourly; }
            scope buffer  { ratelimitly zone=a guard=deep; }
            scope large   { ]] .. ("ratelimitly zone=a;"):rep(40) .. [[ }
        }
    ]]

    -- The verdict; then the trace under `fail open`, and under `fail close` if that differs.
    local TABLE = {
        granted = { "allow", "200 allowed: a g; report t" },
        limited = { "deny", "429 limited: a full g" },
        both = { "deny", "429 limited: full slow" },
        shed = { "deny", "429 shed: a g slow" },
        lost = { "-", "200 unavailable: lost; report t", "429 unavailable: lost" },
        invalid = { "-", "200 invalid: a; report t", "429 invalid: " },
        window = { "-", "200 unavailable: a; report t", "429 unavailable: " },
        buffer = { "-", "200 unavailable: a; report t", "429 unavailable: " },
        large = { "-", "200 unavailable: " .. ("a "):rep(38) .. "a; report t", "429 unavailable: " },
        reporting = { "-", "200 -: report t" },
    }

    for _, fail in ipairs({ "", "ratelimitly_fail open;", "ratelimitly_fail close;" }) do
        it("holds with " .. (fail == "" and "no fail policy" or fail), function()
            local site = trace.start({ protocol = 1, key = KEY, directives = fail .. SCOPES })
            site.nginx:allow_log("%[warn%].*ratelimitly.conf:%d+: ")
            for scope, row in pairs(TABLE) do
                local line, response = site:get("/" .. scope)
                local expected = fail:find("close") and row[3] or row[2]
                assert.same({ scope, row[1], expected }, { scope, response.verdict, line })
            end
            for _, cause in ipairs({ "mismatch", "invalid", "over_quota", "too_large" }) do
                site.nginx:await_log("ratelimitly: " .. cause .. ": ")
            end
        end)
    end

    for fail, status in pairs({ open = 200, close = 429 }) do
        it("holds for a timeout and for no server under fail " .. fail, function()
            local responder = world.responder({ script = "" })
            local rules = "ratelimitly_zone z bucket=z rate=1r/s; scope api { ratelimitly zone=z; }"
            for cause, dns in pairs({ timeout = false, no_server = world.dns() }) do
                local reach = world.reach(responder, "single_round unit=300ms", dns)
                local nginx = world.nginx({ directives = reach .. "ratelimitly_fail " .. fail .. ";" .. rules })
                local response = nginx:allow_log("ratelimitly: dns"):get("/api")
                assert.same({ status, "unavailable", "-" }, { response.status, response.outcome, response.verdict })
                nginx:await_log("ratelimitly: " .. cause)
            end
        end)
    end
end)

describe("a reply", function()
    after_each(world.clean_up)

    local function start(responder, policy)
        return world
            .nginx({
                directives = world.reach(responder, policy, world.dns({ servers = { responder } })) .. [[
                ratelimitly_fail close;
                ratelimitly_zone a bucket=a rate=1r/s;
                ratelimitly_zone b bucket=b rate=2r/s;
                ratelimitly_tracker t service=t;
                ratelimitly_guard g tracker=t threshold=100ms;
                scope api { ratelimitly zone=a guard=g; ratelimitly zone=b; }
            ]],
            })
            :allow_log("ratelimitly: limited", "ratelimitly: shed")
    end

    it("that is forged, cut short or a stranger's is passed over for the real one", function()
        local responder = world.responder()
        local nginx = start(responder)
        for _, forgery in ipairs({
            "reply({ secret = ('x'):rep(32) })",
            "reply({ id = ('0'):rep(32) })",
            "reply({ server_id = 2 })",
            "reply({ server_id = request.key_id })",
            "reply({ mangle = function() return datagram end })",
            "reply({ mangle = function(bytes) return bytes:sub(1, 40) .. bytes:sub(77) end })",
            "for size = 0, 179, 3 do reply({ mangle = function(bytes) return bytes:sub(1, size) end }) end",
            "reply({ mangle = function(bytes) return bytes:sub(1, -2) end })",
        }) do
            responder:script(forgery .. " reply({ deficits = { 1 } })")
            assert.same({ forgery, "429 limited" }, { forgery, nginx:result("/api") })
        end
        responder:script("reply()")
        assert.equal("200 allowed", nginx:result("/api"))
    end)

    it("with other counts or IDs than the request's is no decision", function()
        local responder = world.responder()
        local nginx = start(responder):allow_log("ratelimitly: mismatch", "ratelimitly: protocol")
        for _, script in ipairs({
            "reply({ resources = {}, guards = {} })",
            "reply({ resources = { a } })",
            "reply({ resources = { a, b, b } })",
            "reply({ resources = { a, a } })",
            "reply({ guards = {} })",
            "reply({ guards = { g, g } })",
            "b.id = g.id reply()",
            "g.id = a.id reply()",
        }) do
            responder:script("local g, a, b = request.guards[1], unpack(request.resources) " .. script)
            assert.same({ script, "429 unavailable" }, { script, nginx:result("/api") })
        end
    end)

    it("is read by its IDs, its deficits and its own thresholds, and by nothing else", function()
        local responder = world.responder()
        local nginx = start(responder)
        for script, result in pairs({
            ["reply({ resources = { b, a } })"] = "200 allowed",
            ["reply({ resources = { b, a }, deficits = { 1, 0 } })"] = "429 limited",
            ["reply({ used = { 1000, 1000 } })"] = "200 allowed",
            ["request.unix_ms = 0 reply()"] = "200 allowed",
            ["reply({ latencies = { 99 } })"] = "200 allowed",
            ["reply({ latencies = { 100 } })"] = "429 shed",
            ["g.threshold_ms = 50 reply({ latencies = { 60 } })"] = "429 shed",
        }) do
            responder:script("local g, a, b = request.guards[1], unpack(request.resources) " .. script)
            assert.same({ script, result }, { script, nginx:result("/api") })
        end
    end)

    it("that comes late grants neither its own request nor the next", function()
        -- Each request gets the grant that the one before it waited for. A probe has no guard, and gets none.
        local responder = world.responder({
            script = "if request.guards[1] then if _G.last then reply({ id = _G.last }) end _G.last = request.id end",
        })
        local nginx =
            start(responder, "single_round unit=200ms"):allow_log("ratelimitly: timeout", "ratelimitly: no_server")
        system.await("three requests", function()
            assert.equal("429 unavailable", nginx:result("/api"))
            return nginx:metric('ratelimitly_failures_total{cause="timeout"}') >= 3
        end)
    end)
end)

describe("a granted request", function()
    after_each(world.clean_up)

    it("leaves no Lua garbage", function()
        local nginx = world.nginx({
            directives = world.reach(world.server()) .. [[
                ratelimitly_zone z "bucket=ip=$remote_addr" rate=1000000r/s;
                ratelimitly_tracker t service=t;
                ratelimitly_guard g tracker=t threshold=1m;
                scope api { ratelimitly zone=z guard=g; ratelimitly_label api; ratelimitly_report t; }
            ]],
            server = [[
                location /api   { access_by_lua_block { rl.access("api") } empty_gif; }
                location /plain { access_by_lua_block { ngx.exit(ngx.DECLINED) } empty_gif; }
                location /heap  { content_by_lua_block { collectgarbage("stop") ngx.print(collectgarbage("count")) } }
            ]],
        })
        local function bytes_each(path)
            local before = nginx:get("/heap").body
            nginx:tally(path, 1000)
            return (nginx:get("/heap").body - before) * 1024 / 1000
        end
        -- The JIT compiler allocates until it has settled. No Lua object is smaller than 16 bytes.
        system.await("a grant to cost no more than an empty handler", function()
            local plain = bytes_each("/plain")
            return math.abs(bytes_each("/api") - plain) < 8
        end, 60)
        assert.equal("200 allowed", nginx:result("/api"))
    end)
end)
