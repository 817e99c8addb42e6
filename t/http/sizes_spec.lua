-- Every limit of docs/configuration.md loads in nginx at its stated size.

local faults = require("support.faults")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

local ZONE = "ratelimitly_zone z bucket=b rate=1r/h;"
local API = "scope api { ratelimitly zone=z; }"

local function repeated(count, text)
    local parts = {}
    for i = 1, count do
        parts[i] = text:gsub("#", i)
    end
    return table.concat(parts)
end

local function assert_limits(nginx, path)
    nginx:allow_log("ratelimitly: limited")
    assert.same({ ["200 allowed"] = 1, ["429 limited"] = 1 }, (nginx:tally(path or "/api", 2)))
end

describe("nginx loads a file with", function()
    after_each(world.clean_up)

    -- Each is given the directives that it must start with, and returns the file and any others.
    for name, write in pairs({
        ["16 MiB"] = function(head)
            return head .. API .. ("#"):rep(16 * 2 ^ 20 - #head - #API)
        end,
        ["500,000 words and variables"] = function(head)
            local used = select(2, (head .. API):gsub("[^%s;{}]+", ""))
            -- A zone is four words and a variable. A group makes up the rest.
            local zones = math.floor((500000 - used - 3) / 5)
            local group = "ratelimitly_group g" .. (" zone=z"):rep(500000 - used - 5 * zones - 2) .. ";"
            return head .. API .. repeated(zones, "ratelimitly_zone z# bucket=$v# rate=1r/s;") .. group
        end,
        ["a word and a key file of 4,096 bytes"] = function(head)
            local key = head:match("rl%-%w+")
            head = head:gsub("auth_key %S+", "auth_key_file api.key;")
            return head .. API .. ("scope %s {}"):format(("s"):rep(4096)),
                { ["api.key"] = key .. (" "):rep(4096 - #key) }
        end,
        ["10,000 includes"] = function(head)
            return head .. API .. ("include empty;"):rep(10000), { empty = "" }
        end,
        ["blocks 64 deep"] = function(head)
            return head .. repeated(63, "scope s# {") .. API .. ("}"):rep(63)
        end,
        ["16,384 scopes, each with a zone, a guard and a tracker of its own"] = function(head)
            local each = [[
                ratelimitly_zone z# bucket=$arg_z# rate=1r/s;
                ratelimitly_tracker t# service=$arg_t#;
                ratelimitly_guard g# tracker=t# threshold=1s;
                scope s# { ratelimitly zone=z# guard=g#; ratelimitly_report t#; }
            ]]
            return head .. repeated(16383, each) .. API
        end,
        ["256 zones in a scope, and 10,000 warnings"] = function(head)
            local big = "ratelimitly_group g" .. (" zone=z"):rep(256) .. ";"
            return head .. API .. big .. repeated(10000, "scope s# { ratelimitly group=g; }")
        end,
    }) do
        it(name, function()
            local directives, files = write(world.reach(world.server()) .. ZONE)
            local nginx = world.nginx({ directives = directives, files = files })
            assert_limits(nginx:allow_log("too large for a datagram"))
        end)
    end
end)

describe("nginx loads a table with", function()
    after_each(world.clean_up)

    it("16,384 scopes and as many zones, guards, trackers and groups, and inheritance 64 deep", function()
        local init = [[
            local config = { %s zones = {}, trackers = {}, guards = {}, groups = {}, scopes = {} }
            for i = 1, 16384 do
                config.zones["z" .. i] = { bucket = i .. "$arg_z" .. i, rate = "1r/h" }
                config.trackers["t" .. i] = { service = "s" }
                config.guards["g" .. i] = { tracker = "t" .. i, threshold = "1s" }
                config.groups["all" .. i] = { "z" .. i }
                config.scopes["s" .. i] = { rules = { { group = "all" .. i, guards = { "g" .. i } } } }
            end
            for i = 2, 64 do
                config.scopes["s" .. i] = { inherits = "s" .. i - 1 }
            end
            config.groups.long = {}
            for i = 1, 16384 do
                config.groups.long[i] = "z1"
            end
            rl.configure(config)
        ]]
        local nginx = world.nginx({ init = init:format(world.reach_fields(world.server())) })
        assert_limits(nginx, "/s16384")
        assert_limits(nginx, "/s64")
    end)
end)

describe("a request", function()
    after_each(world.clean_up)

    it("with 16 zones, 16 guards and a label that does not fit is sent without the label", function()
        local responder = world.responder({ script = "reply { deficits = { 1 } }" })
        local nginx = world.nginx({
            directives = world.reach(responder)
                .. "ratelimitly_invalid deny; ratelimitly_tracker t service=s;"
                .. repeated(16, "ratelimitly_zone z# bucket=# rate=1r/h; ratelimitly_guard g# tracker=t threshold=#s;")
                .. ("scope api { ratelimitly_label $http_x_label; %s }"):format(
                    repeated(16, "ratelimitly zone=z# guard=g#;")
                ),
        })
        nginx:allow_log("ratelimitly: limited")
        assert.equal("429 limited", nginx:result("/api", { ["X-Label"] = "short" }))
        assert.equal("429 limited", nginx:result("/api", { ["X-Label"] = ("x"):rep(200) }))
        local requests = responder:received("request", 2)
        assert.same({ "short" }, { requests[1].label, requests[2].label })
    end)
end)

describe("the counters of 7,900 scopes with long names and three outcomes each", function()
    after_each(world.clean_up)

    local NAME = ("n"):rep(57)
    local VISIT = [[
        for i = 1000, 8899 do
            for _, rate in ipairs({ i, i, "x" }) do
                ngx.var.ratelimitly, ngx.var.rate = "-", rate
                rl.check("%s" .. i)
            end
        end
        return 0
    ]]

    local function visit_all(snippet)
        local scopes = { "ratelimitly_zone z bucket=b rate=${rate}r/1000h cost=$rate;" }
        for i = 1000, 8899 do
            table.insert(scopes, ("scope %s%d { ratelimitly zone=z; }"):format(NAME, i))
        end
        local reach = world.reach(world.server({ key = world.keygen() }))
        local nginx = faults.nginx(reach .. table.concat(scopes), { server = 'set $rate "";', snippet = snippet })
        inspect.run(nginx:allow_log("ratelimitly: invalid"), VISIT:format(NAME))
        return nginx, select(2, nginx:get("/metrics").body:gsub("\nratelimitly_requests_total{", ""))
    end

    it("all fit", function()
        assert.equal(3 * 7900, select(2, visit_all()))
    end)

    it("evict none from a smaller memory, and the log says what to enlarge", function()
        local snippet = system.read("nginx-conf/ratelimitly-http.conf"):gsub("ratelimitly %d+m", "ratelimitly 4m")
        local nginx, series = visit_all(snippet)
        assert.is_true(series < 3 * 7900)
        nginx:await_log("ratelimitly: metrics: .*raise ratelimitly_memory")
        assert.equal(1, nginx:metric(('ratelimitly_requests_total{scope="%s1000",outcome="allowed"}'):format(NAME)))
    end)
end)
