local cjson = require("cjson")
local system = require("support.system")
local terminal = require("support.terminal")
local world = require("support.world")

-- 2027-01-31T23:59:00Z
local START = 1801439940
local PER_IP = "ratelimitly_zone z bucket=ip=$ratelimitly_client rate=10r/m; scope api { ratelimitly zone=z; }"

local function combined(address, second, path)
    local line = '%s - - [%s] "GET %s HTTP/1.1" 200 2 "-" "curl/8"\n'
    return line:format(address, os.date("!%d/%b/%Y:%H:%M:%S +0000", START + second), path or "/")
end

local dir

-- Writes the files, and returns the command's output and its code. It has no key and no server.
local function try(zones, files, arguments)
    system.write(dir .. "/limits.conf", "ratelimitly_auth_key_file none;" .. zones)
    for name, text in pairs(files) do
        system.write(dir .. "/" .. name, text)
    end
    return system.try(("cd %s && ratelimitly replay limits.conf --scope api %s"):format(dir, arguments))
end

local function replay(zones, files, arguments)
    local output, code = try(zones, files, "--json " .. arguments)
    assert(code == 0, output)
    return cjson.decode(output)
end

local function refusal(...)
    local output, code = try(...)
    assert.equal(1, code, output)
    return output
end

describe("replay", function()
    before_each(function()
        dir = world.dir()
    end)
    after_each(world.clean_up)

    it("finds the refusals that a real nginx logged, within 1%", function()
        local format = '$remote_addr $msec $request_time "$request" $status $sent_http_x_tokens'
        local nginx = world.nginx({
            workers = 2,
            directives = world.reach(world.embedded) .. [[
                ratelimitly_zone user   bucket=u=$arg_user rate=20r/s burst=10;
                ratelimitly_zone tokens bucket=t=$arg_team rate=300r/s final_cost=$sent_http_x_tokens;
                scope api { ratelimitly zone=user; ratelimitly zone=tokens; }
            ]],
            http = ("log_format timed '%s';"):format(format),
            server = [[location /api {
                access_log access.log timed;
                access_by_lua_block { rl.access("api") }
                content_by_lua_block { ngx.sleep(0.02) ngx.header.x_tokens = ngx.var.arg_n ngx.print("ok") }
            }]],
        })
        local load = [[
            function delay() return math.random(0, 20) end
            function request()
                local user = math.floor(30 * math.random() ^ 3)
                return wrk.format("GET", ("/api?user=%d&team=%d&n=%d"):format(user, user % 3, math.random(9)))
            end
        ]]
        system.run(("wrk -t1 -c40 -d3s -s %s %s"):format(system.write(dir .. "/load.lua", load), nginx:url("/")))
        nginx:allow_log("ratelimitly: limited").process:signal("QUIT")
        nginx.process:wait()
        local _, refused = system.read(nginx.dir .. "/access.log"):gsub('" 429 ', "")
        local command = "cd %s && ratelimitly replay nginx.conf --scope api --format timed --json access.log"
        local report = cjson.decode(system.run(command:format(nginx.dir)))
        assert.is_true(report.zones.user.refused > 100 and report.zones.tokens.refused > 100)
        assert.near(refused, report.refused, refused / 100)
    end)

    it("tells the worst clients, and the least rates, at which a second replay refuses as promised", function()
        local log = combined("10.0.0.1", 0):rep(40) .. combined("2001:db8::1", 9):rep(12) .. combined("2001:db8::2", 9)
        for i = 1, 998 do
            log = log .. combined(("10.1.%d.%d"):format(i / 250, i % 250), 20):rep(i <= 9 and 4 or 1)
        end
        local zone = replay(PER_IP, { log = log }, "log").zones.z
        assert.same({ 33, 1000, 2 }, { zone.refused, zone.clients, zone.clients_refused })
        assert.same({ "ip=10.0.0.1", "ip=2001:db8::/64" }, { zone.worst[1].bucket, zone.worst[2].bucket })
        assert.same({ ["99%"] = "4r/m", ["99.9%"] = "13r/m", ["100%"] = "40r/m" }, zone.least)
        for rate, clients in pairs({ [3] = 11, [4] = 2, [12] = 2, [13] = 1, [39] = 1, [40] = 0 }) do
            assert.equal(clients, replay(PER_IP:gsub("10r", rate .. "r"), {}, "log").zones.z.clients_refused)
        end
        assert.matches("refuses 33 of 1,078 requests %(3.1%%%), from 2 of 1,000 clients", (try(PER_IP, {}, "log")))
    end)

    it("gives one result for a log that is whole, or rotated, gzipped, split between hosts and out of order", function()
        local whole, parts = {}, { {}, {}, {}, {} }
        local function line(i)
            return ("10.0.0.%d %.3f\n"):format(i % 7 * (i % 3), START + i * 0.013)
        end
        for i = 1, 250000 do
            whole[i] = line(i)
            table.insert(parts[(i > 240000 and 1 or 3) + i % 2], line(i + (i - 1) % 20 * -2 + 19))
        end
        local files, format = { whole = table.concat(whole) }, "--format '$remote_addr $msec' "
        for i, name in ipairs({ "a", "b", "a.1", "b.1" }) do
            files[name] = table.concat(parts[i])
        end
        local expected = replay(PER_IP, files, format .. "whole")
        assert.is_true(expected.refused > 200000)
        system.run(("cd %s && gzip a.1 b.1"):format(dir))
        assert.same(expected, replay(PER_IP, {}, format .. "a a.1.gz b - <b.1.gz"))
        system.run(("cd %s && (tail -n 220000 whole; head -n 30000 whole) >newest-first"):format(dir))
        assert.matches("give each log as an argument", refusal(PER_IP, {}, format .. "newest-first"))
    end)

    it("spreads each log's requests of a second evenly over it, and says so", function()
        local zones, log = PER_IP:gsub("10r/m", "10r/s burst=0"), ""
        for second = 1, 5 do
            log = log .. combined("10.0.0.1", second):rep(10)
        end
        local report = replay(zones, { a = log, b = log:gsub("10.0.0.1", "10.0.0.2") }, "a b")
        assert.same({ 0, "10r/s" }, { report.refused, report.zones.z.least["100%"] })
        assert.matches("spread evenly", report.notes[1])
    end)

    it(
        "reads one client from nginx's escapes, JSON lines, a file as Windows saves it, and derived variables",
        function()
            local zones = 'ratelimitly_zone z "bucket=$user|$uri|$arg_k" key=$binary_remote_addr rate=1r/h show=on;'
                .. "scope api { ratelimitly zone=z; }"
            local plain = combined("10.0.0.1", 0, "/a/..//b%20c?x=1&k=2"):gsub("curl/8", [[\x22\xC3\xA9\x5C]])
            local report = replay(zones, {
                plain = plain,
                windows = "\239\187\191" .. plain:gsub("\n", ' "more"\r\n') .. plain:gsub("\n", ""),
                json = '{"time":"2027-02-01T00:59:00+01:00","remote_addr":"10.0.0.1","n":{"a":[1]},'
                    .. [["request_uri":"\/b c?k=2","http_user_agent":"\"\u00e9\\"}]],
            }, "--var 'user=$http_user_agent' plain windows json")
            assert.same({ 4, 3, 0, 1 }, { report.requests, report.refused, report.skipped, report.zones.z.clients })
            assert.equal([["é\\|/b c|210.0.0.1]], report.zones.z.worst[1].bucket)
        end
    )

    it("picks requests by their path", function()
        local log = combined("10.0.0.1", 0, "/api/a"):rep(12) .. combined("10.0.0.1", 0, "/css?/api/"):rep(5)
        local report = replay(PER_IP, { log = log }, "--match ^/api/ log")
        assert.same({ 12, 5, 2 }, { report.requests, report.unmatched, report.refused })
        assert.matches("none of the 17 requests", refusal(PER_IP, {}, "--match ^/v2 log"))

        -- The other lines still show how close together these came.
        log = combined("10.0.0.1", 0, "/login"):rep(5) .. combined("10.0.0.2", 0):rep(495)
        assert.equal(4, replay(PER_IP:gsub("10r/m", "5r/s burst=0"), { log = log }, "--match ^/login log").refused)
    end)

    it("decides a long request at its start, in a busy log too", function()
        local lines = {}
        for i = 1, 240000 do
            lines[i] = ("10.0.0.1 %.3f 0.001\n"):format(START + i / 2000)
        end
        for i = 1, 22 do
            lines[230000 + i] = ("10.0.0.2 %d.000 %.1f\n"):format(START + 115, 115 - i * 6 / 2)
        end
        local files, zones = { log = table.concat(lines) }, PER_IP:gsub("10r/m", "20r/m burst=0")
        assert.equal(1, replay(zones, files, "--format '$remote_addr $msec $request_time' log").zones.z.clients_refused)
    end)

    it("gives each client's need in its own window, where plans differ", function()
        local log = combined("10.0.0.1", 0, "/?plan=10r/s") .. combined("10.0.0.2", 9, "/?plan=2r/h"):rep(5)
        local zone = replay(PER_IP:gsub("10r/m", "$arg_plan"), { log = log }, "log").zones.z
        assert.same({ "5r/h", "1r/s", cjson.null }, { zone.worst[1].least, zone.worst[2].least, zone.least["99%"] })
    end)

    it("follows the log's calendar, charges final costs when requests end, and leaves guards out", function()
        local zones = [[
            ratelimitly_zone month bucket=m quota=100 period=month cost=40 final_cost=$used refund=on dry_run=on;
            ratelimitly_tracker t service=s;
            ratelimitly_guard fast tracker=t threshold=1ms;
            scope api { ratelimitly zone=month guard=fast; ratelimitly_report t; ratelimitly_dry_run on; }
        ]]
        -- Each ends at a second, has lasted so long, and has used so much. February begins at 60.
        local log = ""
        for _, it in ipairs({ "5 5 10", "5 4 10", "5 3 10", "9 1 70", "59 1 1", "62 1 90", "64 1 1" }) do
            log = log .. ("%d.000 %s 0.1, 0.2 %s\n"):format(START + it:match("%d+"), it:match("%d+ (%d+) (%d+)"))
        end
        local report = replay(zones, { log = log }, "--format '$msec $request_time $upstream_response_time $used' log")
        assert.same({ 3, "140/month" }, { report.refused, report.zones.month.least["100%"] })
        assert.matches('Guards are left out %("fast"%)', report.notes[1])
    end)

    it("counts and samples the lines that do not parse, and names what stops it", function()
        local good = combined("10.0.0.1", 0)
        local report = replay(PER_IP, { log = good .. "\n" .. ("junk?key=s3cret\n"):rep(8) .. good:sub(1, 50) }, "log")
        assert.same({ 1, 9, 5 }, { report.requests, report.skipped, #report.skipped_samples })
        assert.matches('^log:3: no " %- " follows $remote_addr.*"junk%?key=%*%*%*"$', report.skipped_samples[1])

        local function stopped_by(log, zones)
            return refusal(zones or PER_IP, { log = log }, "log")
        end
        assert.matches('no line parses as combined.*log:1: no " %[" follows $remote_user', stopped_by("a - b c\n"))
        assert.matches("$remote_addr is not an address", stopped_by("Jan 31 23:59:00 web1 nginx: " .. good))
        assert.matches("no line parses as JSON lines.*column 9", stopped_by('{"msec":}\n'))
        assert.matches("has no $tenant; .* %-%-var tenant=VALUE", stopped_by(good, PER_IP:gsub("ip=", "$tenant")))
        assert.matches("has none of $msec", stopped_by('{"remote_addr":"10.0.0.1"}\n'))
        assert.matches("the logs are empty", stopped_by(""))
        assert.matches("UTF%-16", stopped_by("\255\254" .. good:gsub(".", "%0\0")))
        assert.matches("CR alone", stopped_by((good:rep(2):gsub("\n", "\r"))))
        system.run(("cd %s && seq 99999 | gzip | head -c 99999 >cut.gz"):format(dir))
        assert.matches("cut.gz, after line %d+: ", refusal(PER_IP, {}, "cut.gz"))
        assert.matches("given twice", refusal(PER_IP, { log = good }, "log ./log"))
        assert.matches("names one of the logs", (try(PER_IP, {}, "log --html log")))
    end)

    it("keeps a log's text as text, and its credentials out, in every report", function()
        local zones = [[
            ratelimitly_zone agent bucket=$http_user_agent rate=1r/h show=on;
            ratelimitly_zone key bucket=key=$arg_key rate=1r/h;
            scope api { ratelimitly zone=agent; ratelimitly zone=key; }
        ]]
        local line = combined("10.0.0.1", 0, "/?key=s3cret"):gsub("curl/8", [[<img src=x>\x22\x1B[2J\xC2\x9B]])
        local files = { log = line:rep(2) .. "<script>\27[2J\n" }
        local text, json = try(zones, files, "log --html page.html"), try(zones, files, "log --json")
        local page = system.read(dir .. "/page.html")
        for _, output in ipairs({ text, json, page }) do
            assert.matches("img src=x.*key=%*%*%*", output)
            assert.not_matches("[\27\155]", output)
            assert.not_matches("s3cret", output)
        end
        assert.same({ 4, nil, nil }, { select(2, page:gsub("<svg", "")), page:find("<img"), (page:find("<script")) })
        assert.matches("key=s3cret", (try(zones, files, "log --show")))
    end)

    it("shows its progress on a terminal, and then the report alone", function()
        try(PER_IP, { log = combined("10.0.0.1", 0):rep(2000) }, "log")
        local feed = "(cat log; until [ -e go ]; do sleep 0.1; cat log; done)"
        local screen = terminal(("cd %s && %s | ratelimitly replay limits.conf --scope api"):format(dir, feed))
        screen:await("[%d.]+ [KM]iB")
        system.write(dir .. "/go", "")
        assert.not_matches("iB", screen:await("would have refused.*ended with 0"))
    end)
end)
