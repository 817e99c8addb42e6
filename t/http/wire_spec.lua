local json = require("dkjson")
local system = require("support.system")
local trace = require("support.trace")
local world = require("support.world")

local VECTORS = json.decode(system.read("t/vectors.json"))

describe("a scope", function()
    after_each(world.clean_up)

    local FILE = [[
        ratelimitly_group bab zone=b zone=a zone=b;
        scope group  { ratelimitly zone=c; ratelimitly group=bab; ratelimitly zone=c; }
        scope guards { ratelimitly zone=a guard=h guard=h; ratelimitly group=bab guard=g guard=h; }
        scope alone  { ratelimitly guard=g; }
        scope parent {
            ratelimitly zone=a; ratelimitly_label "tier=$arg_tier"; ratelimitly_report t;
            scope child { scope grandchild { ratelimitly_report u; } }
            scope own   { ratelimitly zone=b; ratelimitly_label $arg_tier; }
            scope quiet { ratelimitly_report off; }
            scope free  { ratelimitly off; }
        }
    ]]
    local TABLE = [[
        zones = {
            a = { bucket = "a", rate = "1r/s" }, b = { bucket = "b", rate = "2r/s" },
            c = { bucket = "c", rate = "3r/s" }, mark = { bucket = "mark", rate = "6r/s" },
        },
        trackers = { t = { service = "t", max_samples = 1 }, u = { service = "u", max_samples = 2 } },
        guards = { g = { tracker = "t", threshold = "1ms" }, h = { tracker = "u", threshold = "2ms" } },
        groups = { bab = { "b", "a", "b" } },
        scopes = {
            mark = { rules = { { zone = "mark" } } },
            group = { rules = { { zone = "c" }, { group = "bab" }, { zone = "c" } } },
            guards = { rules = { { zone = "a", guards = { "h", "h" } }, { group = "bab", guards = { "g", "h" } } } },
            alone = { rules = { { guards = { "g" } } } },
            parent = { rules = { { zone = "a" } }, label = "tier=$arg_tier", report = "t" },
            child = { inherits = "parent" },
            grandchild = { inherits = "child", report = "u" },
            own = { inherits = "parent", rules = { { zone = "b" } }, label = "$arg_tier" },
            quiet = { inherits = "parent", report = false },
            free = { inherits = "parent", rules = {} },
        },
    ]]

    for _, spelling in ipairs({ "file", "table" }) do
        it("of a " .. spelling .. " becomes one request, in rule order, with what it inherits", function()
            local site = trace.start({ directives = FILE })
            if spelling == "table" then
                site.nginx:reload({ init = "rl.configure {" .. world.reach_fields(site.responder) .. TABLE .. "}" })
            end
            for path, expected in pairs({
                ["/group"] = "200 allowed: c b a b c",
                ["/guards"] = "200 allowed: a b a b h g",
                ["/alone"] = "200 allowed: g",
                ["/parent?tier=gold"] = "200 allowed: a [tier=gold]; report t",
                ["/child"] = "200 allowed: a [tier=]; report t",
                ["/grandchild"] = "200 allowed: a [tier=]; report u",
                ["/own?tier=x"] = "200 allowed: b [x]; report t",
                ["/own"] = "200 allowed: b; report t",
                ["/quiet"] = "200 allowed: a [tier=]",
                ["/free"] = "200 -: report t",
            }) do
                assert.same({ path, expected }, { path, (site:get(path)) })
            end
        end)
    end

    it("sends as many resources as a datagram holds", function()
        local site = trace.start({ directives = ("scope most { %s }"):format(("ratelimitly zone=a;"):rep(39)) })
        site.nginx:await_log("the official clients refuse more than 16")
        assert.equal("200 allowed:" .. (" a"):rep(39), (site:get("/most")))
    end)
end)

describe("a tracker", function()
    after_each(world.clean_up)

    -- The tracker's block in the guard and in the report of one request.
    local function blocks(protocol, settings)
        local responder = world.responder({ protocol = protocol })
        local nginx = world.nginx({
            directives = world.reach(responder) .. ([[
                ratelimitly_tracker t service=inventory-backend %s;
                ratelimitly_guard g tracker=t "threshold=1m 250ms";
                scope api { ratelimitly guard=g; ratelimitly_report t; }
            ]]):format(settings),
        })
        assert.equal("200 allowed", nginx:result("/api"))
        local guard, sample = responder:received("request")[1].guards[1], responder:received("report", 1)[1].samples[1]
        assert.same({ 60250, 0, true }, { guard.threshold_ms, guard.latency_ms, sample.observed_ms >= 1 })
        guard.threshold_ms, guard.latency_ms, sample.observed_ms = nil, nil, nil
        assert.same(guard, sample)
        return guard
    end

    for _, case in ipairs({
        { vector = 1, "has its published ID in protocol 1", "buffer_size=32" },
        { vector = 1, "takes the key's quota as its buffer_size in protocol 1", "" },
        { vector = 3, "has its published ID in protocol 2", "" },
    }) do
        it(case[1], function()
            local vector = VECTORS.tracker_ids[case.vector]
            local expected = { id = vector.id_hex, ttl_ms = 10000, max_samples = 100, min_sample_threshold = 5 }
            expected.buffer_size = vector.buffer_size
            assert.same(expected, blocks(vector.protocol, "ttl=10 max_samples=100 min_sample_threshold=5 " .. case[2]))
        end)
    end

    it("has rl-nginx's defaults", function()
        local block = blocks(1, "")
        assert.same(
            { 30000, 128, 32, 8 },
            { block.ttl_ms, block.max_samples, block.buffer_size, block.min_sample_threshold }
        )
    end)

    it("speaks protocol 1 unless told", function()
        local responder = world.responder({ protocol = 1 })
        local nginx = world.nginx({
            directives = world.reach(responder):gsub("ratelimitly_protocol 1;", "")
                .. [[
                ratelimitly_tracker t service=inventory-backend ttl=10s max_samples=100 min_sample_threshold=5;
                scope api { ratelimitly_report t; }
            ]],
        })
        assert.equal("200 -", nginx:result("/api"))
        assert.equal(VECTORS.tracker_ids[1].id_hex, responder:received("report", 1)[1].samples[1].id)
    end)
end)

describe("a template", function()
    after_each(world.clean_up)

    it("keeps every byte, and takes captures and names in any case", function()
        local responder = world.responder()
        local nginx = world.nginx({
            init = "rl.configure {"
                .. world.reach_fields(responder)
                .. [[
                zones = {
                    address = { bucket = "ip=$binary_remote_addr", rate = "5r/m" },
                    literal = { bucket = "ip=\127\0\0\1", rate = "5r/m" },
                    captures = { bucket = "$2$1", rate = "$30r/s" },
                    names = { bucket = "${Head}$arg_absent$9o${ARG_tail}", rate = "100r/${arg_unit}" },
                    text = { bucket = "z\195\179$http_x_rest", rate = "1r/h" },
                },
                groups = { all = { "address", "literal", "captures", "names", "text" } },
                trackers = {
                    t = { service = "$bytes", ttl = "4294967295ms", max_samples = 2^32 - 1, min_sample_threshold = 0 },
                },
                guards = { g = { tracker = "t", threshold = "$3" } },
                scopes = {
                    api = { rules = { { group = "all", guards = { "g" } } }, label = "\0$bytes\0", report = "t" },
                },
            }]],
            server = [[
                location ~ ^/(out)/(?<head>check)/(\d+)$ {
                    set $bytes "";
                    access_by_lua_block { ngx.var.bytes = "a\0b" rl.access("api") }
                    empty_gif;
                }
            ]],
        })
        local headers = { ["X-Rest"] = "\197\130\196\135|\230\157\177\228\186\172" }
        assert.equal("200 allowed", nginx:result("/out/check/10?tail=ut&unit=s", headers))
        local request = responder:received("request")[1]
        for i, vector in ipairs({ 3, 3, 2, 2, 4 }) do
            assert.same({ i, VECTORS.bucket_ids[vector].id_hex }, { i, request.resources[i].id })
        end
        local guard, tracker_id = request.guards[1], VECTORS.tracker_ids[4].id_hex
        assert.same({ tracker_id, 10000, "\0a\0b\0" }, { guard.id, guard.threshold_ms, request.label })
        assert.equal(tracker_id, responder:received("report", 1)[1].samples[1].id)
    end)

    for fail, status in pairs({ open = 200, close = 429 }) do
        it("that renders to an unusable value never reaches the wire, under fail " .. fail, function()
            local site = trace.start({
                directives = "ratelimitly_fail " .. fail .. [[;
                    ratelimitly_zone bucket bucket=$http_value rate=2r/s;
                    ratelimitly_zone rate bucket=b rate=$http_value;
                    ratelimitly_tracker service service=$http_value;
                    ratelimitly_guard service tracker=service threshold=1ms;
                    ratelimitly_guard threshold tracker=t threshold=$http_value;
                    scope bucket    { ratelimitly zone=a; ratelimitly zone=bucket; }
                    scope rate      { ratelimitly zone=a; ratelimitly zone=rate; }
                    scope service   { ratelimitly zone=a guard=service; }
                    scope threshold { ratelimitly zone=a guard=threshold; }
                    scope label     { ratelimitly zone=a; ratelimitly_label $http_value; }
                ]],
            })
            site.nginx:allow_log("ratelimitly: invalid")
            local others = fail == "open" and "a" or ""
            local function x(size)
                return ("x"):rep(size)
            end
            for scope, values in pairs({
                bucket = { "", x(1025), good = x(1024), wire = "a b" },
                rate = { "", "2r/d", "1.5r/s", "4294967296r/s", "2r/1194h", good = "2r/1193h", wire = "a b" },
                service = { "", x(1025), good = x(1024), wire = "a g" },
                threshold = { "", "0", "-1ms", "1.5s", "1y", "4294967296ms", good = "1ms", wire = "a g" },
                label = { x(257), good = x(256), wire = "a [" .. x(256) .. "]" },
            }) do
                for _, value in ipairs(values) do
                    local line = site:get("/" .. scope, { Value = value })
                    assert.same({ scope, value, status .. " invalid: " .. others }, { scope, value, line })
                end
                assert.equal("200 allowed: " .. values.wire, (site:get("/" .. scope, { Value = values.good })))
            end
        end)
    end

    it("tells once of a variable with no value, unless a request may well lack it", function()
        local site = trace.start({
            directives = [[
                ratelimitly_zone z rate=1r/s
                    "bucket=x$remote_adr$http_a$cookie_a$arg_a$args$query_string$content_type$content_length$is_args$9";
                scope api { ratelimitly zone=z; }
            ]],
        })
        assert.same({ ["200 allowed"] = 3 }, (site.nginx:tally("/api", 3)))
        site.nginx:await_log("%[error%].* the variable $remote_adr has no value")
        assert.equal(1, #site.nginx:log_lines("has no value"))
    end)
end)
