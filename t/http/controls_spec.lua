local fleets = require("support.fleet")
local socket = require("socket")
local system = require("support.system")
local world = require("support.world")

local ZONES = [[
    ratelimitly_zone api "bucket=api|$arg_user" rate=10r/100h;
    ratelimitly_zone bytes bucket=bytes rate=100r/100h final_cost=$arg_used;
    ratelimitly_zone address bucket=ip: key=$ratelimitly_client rate=1r/h burst=4;
]]
local ANN = " --zone api --var arg_user=ann"

for where, options in pairs({ embedded = { embedded = true }, ["on a server"] = {} }) do
    describe("a control, " .. where, function()
        after_each(world.clean_up)

        it("reads, resets and tops up one bucket, however that is named", function()
            local fleet = fleets.start(ZONES, options)
            assert.same({ 10, 4 }, { fleet:admitted("/api?user=ann", 12), fleet:admitted("/api?user=bob", 4) })
            local id = assert(fleet:run("peek" .. ANN):match("^used      10\nremaining 0\nid        (%x+)\n$"))
            for _, bucket in ipairs({ ANN, " --id " .. id, " --bucket 'api|ann' --rate 10r/100h" }) do
                assert.matches("^used      0\nremaining 10\n", fleet:run("reset" .. bucket))
                assert.equal(10, fleet:admitted("/api?user=ann", 12))
                assert.matches("\nremaining 25\n", fleet:run("grant --tokens 25" .. bucket))
                assert.equal(25, fleet:admitted("/api?user=ann", 30))
                assert.equal(10, fleet:used(bucket))
            end
            assert.equal(6, fleet:admitted("/api?user=bob", 12))
            assert.equal(3, fleet:admitted("/address", 3))
            assert.equal(3, fleet:used("--zone address --var ratelimitly_client=127.0.0.1"))
        end)

        it("blocks, allows or slows a bucket until it ends, and a lower rate keeps what was used", function()
            local fleet = fleets.start(ZONES, options)
            assert.equal(3, fleet:admitted("/api?user=ann", 3))
            fleet:run("override --block --for 400d" .. ANN)
            assert.is_true(fleet:wait("/api?user=ann") > 40 * 86400)
            fleet:run("override --rate 5r/100h --for 1h" .. ANN)
            local headers = fleet.hosts[1]:get("/api?user=ann").headers
            assert.same(
                { '"api";q=5;w=360000', "1" },
                { headers["ratelimit-policy"], headers["ratelimit"]:match("r=(%d+)") }
            )
            assert.equal(1, fleet:admitted("/api?user=ann", 12))
            fleet:run("override --allow --for 1h" .. ANN)
            assert.equal(40, fleet:admitted("/api?user=ann", 40))
            fleet:run("override --clear" .. ANN)
            assert.equal(5, fleet:admitted("/api?user=ann", 12))

            fleet:run("override --bucket 'api|ann' --rate 10r/100h --rate 30r/100h --for 1h")
            assert.equal(20, fleet:admitted("/api?user=ann", 40))
            fleet:run("override --block --for 1s --zone api --var arg_user=bob")
            fleet.hosts[1]:await_result("/api?user=bob", "200 allowed")
        end)

        it("lifts a debt with the very next request, and takes none of it from the fresh bucket", function()
            local fleet = fleets.start(ZONES, options)
            for control, admitted in pairs({
                reset = 100,
                ["grant --tokens 850"] = 50,
                ["override --allow --for 1h"] = 120,
            }) do
                assert.equal(200, fleet.hosts[1]:get("/bytes?used=900").status)
                fleet:await_used("--zone bytes", options.embedded and 900 or 100)
                assert.equal("429 limited", fleet.hosts[1]:result("/bytes"))
                fleet:run(control .. " --zone bytes")
                assert.equal(200, fleet.hosts[1]:get("/bytes").status, control)
                assert.equal(admitted - 1, fleet:admitted("/bytes", 119), control)
                fleet:run("override --clear --zone bytes")
                fleet:run("reset --zone bytes")
            end
        end)

        it("holds final costs and requests in progress to the override, and not to the zone's own rate", function()
            local zone = "ratelimitly_zone free bucket=free rate=5r/100h cost=0 final_cost=$arg_used;"
            local fleet = fleets.start(ZONES .. zone, options)
            fleet:run("override --zone bytes --allow --for 1h")
            assert.equal(10, fleet:admitted("/bytes?used=5000", 10, 1))
            fleet:run("override --zone bytes --rate 100000r/1193h --for 1h")
            assert.equal(10, fleet:admitted("/bytes?used=5000", 10, 1))
            fleet:await_used("--zone bytes", 50000)
            for _, effect in ipairs({ "--allow", "--rate 50r/100h" }) do
                fleet:run("override --zone free --for 1h " .. effect)
                assert.equal(40, fleet:admitted("/free?used=0&ms=300", 40, 40), effect)
            end
        end)

        it("lists every override, with its note as text", function()
            local fleet = fleets.start(ZONES, options)
            local note = system.quote("ticket 7\n\27[2Jcontrol: forged")
            for user = 1, 5 do
                fleet:run(
                    ("override --zone api --var arg_user=%d --block --for 2h --note %s"):format(user, ("x"):rep(200))
                )
            end
            local output = fleet:run("override --rate 5r/10m --for 90m --note " .. note .. ANN)
            local escaped = [[ticket 7\n\x1b[2Jcontrol: forged]]
            assert.matches("\noverride  rate 5r/10m for 1h 30m: " .. escaped, output, 1, true)
            local listing = fleet:run("overrides")
            assert.equal(6, select(2, listing:gsub("%x+  %a+[^\n]+\n", "")))
            assert.matches(output:match("id +(%x+)") .. "  rate 5r/10m for 1h ", listing, 1, true)
            assert.matches(escaped, listing, 1, true)
            assert.matches("override  block for [12]h", fleet:run("peek --id " .. listing:match("(%x+)  block")))
            if not options.embedded then
                local line = fleet.server:await_log("control: override rate[^\n]+")
                assert.matches("from 127.0.0.1 with key 4242: " .. escaped, line, 1, true)
            end
        end)

        it("names a mistyped zone or a missing variable, and never says that nothing is used", function()
            local fleet = fleets.start(ZONES, options)
            for arguments, complaint in pairs({
                ["peek --zone apl"] = 'there is no zone "apl"; did you mean "api"',
                ["peek --zone api"] = 'a variable is missing; zone "api" needs --var arg_user=VALUE',
                ["reset --zone address"] = "needs --var ratelimitly_client=VALUE",
                ["peek --zone api --var user=ann"] = 'no template has the variable "user"',
                ["peek --zone api --var arg_user="] = '--var "arg_user" is empty',
                ["peek --id " .. ("0f"):rep(16)] = "nothing is counted under this ID",
                ["peek --id 12"] = "must be 32 hexadecimal digits",
                ["grant --tokens 0" .. ANN] = "0 is not in 1..",
                ["override --for 1h" .. ANN] = "give one of --block, --allow, --rate and --clear",
                ["override --block" .. ANN] = "--for <DURATION>",
                ["override --block --for 1h --note " .. ("x"):rep(201) .. ANN] = "at most 200 bytes",
            }) do
                local output, code = fleet:try(arguments)
                assert.matches(complaint, output, 1, true)
                assert.is_true(code > 0)
            end
        end)
    end)
end

describe("a control", function()
    after_each(world.clean_up)

    it("takes effect on hosts that decide by themselves, within the zone's cache or lease", function()
        local fleet = fleets.start([[
            ratelimitly_zone cached bucket=c rate=2r/100h cache=300ms;
            ratelimitly_zone leased bucket=l rate=100000r/s lease=300ms cache=300ms;
            ratelimitly_zone lent bucket=o rate=1000r/s credit=5 cache=300ms;
        ]])
        assert.equal(2, fleet:admitted("/cached", 8))
        fleet:run("reset --zone cached")
        system.sleep(0.3)
        assert.equal(2, fleet:admitted("/cached", 8))
        for _, zone in ipairs({ "leased", "lent" }) do
            assert.equal(200, fleet:admitted("/" .. zone, 200))
            fleet:run("override --block --for 1h --zone " .. zone)
            system.sleep(0.3)
            assert.is_true(fleet:admitted("/" .. zone, 100) <= (zone == "lent" and 10 or 0))
            assert.near(3600, fleet:wait("/" .. zone), 10)
            fleet:run("override --clear --zone " .. zone)
            system.sleep(0.3)
            assert.equal(2, fleet:admitted("/" .. zone, 2), zone)
        end
    end)

    for _, signal in ipairs({ "TERM", "KILL" }) do
        it("does nothing when its datagram or a refund's is replayed, even after " .. signal, function()
            local zone = "ratelimitly_zone z bucket=z quota=100 period=month cost=10 final_cost=$arg_used refund=on;"
            local fleet = fleets.start(zone, { relay = "taped", at = "2028-05-05 12:00Z" })
            assert.equal(1, fleet:admitted("/z?used=10", 1))
            fleet:run("reset --zone z")
            assert.equal(4, fleet:admitted("/z?used=4", 4))
            fleet:await_used("--zone z", 16)
            local before = fleet:run("grant --zone z --tokens 5")
            local tape = fleet.relay.process:output()
            for _ = 1, 2 do
                local udp, count = assert(socket.udp4()), 0
                udp:settimeout(10)
                for line in tape:gmatch("taped (%S+)") do
                    assert(udp:sendto(require("mime").unb64(line), "127.0.0.1", fleet.server.port))
                    count = count + (assert(udp:receive()) and 1)
                end
                assert.is_true(count > 10)
                assert.equal(before, fleet:run("peek --zone z"))
                fleet.server.process:signal(signal)
                fleet.server.process:wait()
                fleet:restart_server()
            end
        end)
    end

    it("reaches embedded counts as root or as nginx's user, and as nobody else", function()
        local fleet = fleets.start(ZONES, { embedded = true })
        assert.equal(4, fleet:admitted("/api?user=ann", 4))
        local nginx, command = fleet.hosts[1], world.dir() .. "/ratelimitly"
        system.run(("cp %s/bin/ratelimitly %s"):format(system.prefix, command))
        local is_root = system.run("id -u") == "0\n"
        local function peek(user, file)
            local become = is_root and "setpriv --clear-groups --reuid=%s --regid=%s"
                or "unshare --map-user=%s --map-group=%s"
            become = user and become:format(user, user) or ""
            return (system.try(("%s %s peek %s/%s %s"):format(become, command, nginx.dir, file, ANN)))
        end
        for _, file in ipairs({ "nginx.conf", "ratelimitly.conf" }) do
            assert.matches("^used      4", peek(nil, file))
            assert.matches("^used      4", peek(is_root and 65534, file))
            assert.matches("only root or nginx's own user", peek(4242, file))
        end
        nginx:stop()
        assert.matches("the counts are in a running nginx", peek(nil, "nginx.conf"))
        assert.matches("none was found that has loaded", peek(nil, "ratelimitly.conf"))
    end)

    it("finds the new memory after a reload that changes its size, before any request", function()
        local text =
            "ratelimitly_server embedded; ratelimitly_zone z bucket=z rate=9r/h; scope z { ratelimitly zone=z; }"
        local nginx = world.nginx({ directives = text, init_worker = "" }):allow_log("its size has changed", "limited")
        assert.equal("200 allowed", nginx:result("/z"))
        nginx:reload({ directives = text .. "ratelimitly_memory 4m;" })
        system.run(("ratelimitly override %s/nginx.conf --zone z --block --for 1h"):format(nginx.dir))
        assert.equal("429 limited", nginx:result("/z"))
    end)

    it("is never sent to a server that discovery found", function()
        local responder = world.responder()
        local reach = world.reach(responder, nil, world.dns({ servers = { responder } }))
        local nginx = world.nginx({
            directives = reach .. "ratelimitly_zone z bucket=z rate=9r/h; scope z { ratelimitly zone=z; }",
            server = 'location / { content_by_lua_block { ngx.print(select(2, rl.reset("z"))) } }',
        })
        assert.matches("the RateLimitly service cannot reset a bucket", nginx:get("/").body)
        for _, command in ipairs({ "reset %s --zone z", "overrides %s", "check %s" }) do
            assert.matches(
                "the RateLimitly service can",
                (system.try("ratelimitly " .. command:format(nginx.dir .. "/nginx.conf")))
            )
        end
        assert.equal("", system.read(responder.dir .. "/received"))
    end)
end)
