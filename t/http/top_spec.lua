local cjson = require("cjson")
local system = require("support.system")
local terminal = require("support.terminal")
local world = require("support.world")

local SECRET = "sk-live-4f9a1c77e0b2"
local ZONES = [[
    ratelimitly_zone per_ip  bucket=ip=$ratelimitly_client rate=5r/100h;
    ratelimitly_zone per_key bucket=key=$arg_key rate=1000r/100h;
    ratelimitly_zone named   bucket=user=$http_x_user rate=2r/100h show=on;
    ratelimitly_zone binary  bucket=b: key=$binary_remote_addr rate=1r/100h dry_run=on;
    scope api   { ratelimitly zone=per_ip; ratelimitly zone=per_key; }
    scope twice { ratelimitly zone=per_key; ratelimitly zone=per_key; ratelimitly zone=binary; }
    scope named { ratelimitly zone=named; }
]]

local function start(peer, more)
    local options = more or {}
    options.workers, options.directives = 2, world.reach(peer or world.embedded) .. ZONES
    return world.nginx(options):allow_log("ratelimitly: limited")
end

local function send(nginx, count, path, headers, from)
    for _ = 1, count do
        nginx:get(path, headers, from)
    end
end

describe("top()", function()
    after_each(world.clean_up)

    for name, peer in pairs({ embedded = function() end, ["a server"] = world.server }) do
        it("names who is refused under " .. name .. ", through a reload, by IDs that override takes", function()
            local nginx = start(peer())
            send(nginx, 30, "/api?key=" .. SECRET, nil, "127.0.0.2")
            nginx:reload()
            send(nginx, 7, "/api?key=" .. SECRET, nil, "127.0.0.3")
            send(nginx, 2, "/api?key=other", nil, "127.0.0.4")
            local lines, lists = nginx:top()
            assert.same({
                per_ip = { "ip=127.0.0.2 30 25", "ip=127.0.0.3 7 2", "ip=127.0.0.4 2 0" },
                per_key = { "key=*** 37 0", "key=*** 2 0" },
            }, lines)
            local block = "ratelimitly override %s/nginx.conf --id %s --block --for 1h"
            system.run(block:format(nginx.dir, lists.per_key[1].id))
            assert.equal(429, nginx:get("/api?key=" .. SECRET, nil, "127.0.0.5").status)
            assert.equal(200, nginx:get("/api?key=other", nil, "127.0.0.5").status)
        end)
    end

    it("counts a request once for a zone, whatever names it again, and a dry run's refusals too", function()
        local nginx = start(nil, {
            server = [[
                location /a { access_by_lua_block { rl.access("twice") } try_files /none /b?$args; }
                location /b { access_by_lua_block { rl.access("twice") } empty_gif; }
            ]],
        })
        assert.same({ ["200 allowed"] = 3 }, nginx:tally("/a?key=1", 3))
        assert.same({ per_key = { "key=*** 3 0" }, binary = { "b:127.0.0.1 3 2" } }, (nginx:top()))
    end)

    it("keeps a credential out of host memory, unless its zone says to show it", function()
        local nginx = start()
        local function memory_has(text)
            local find = "find /proc/%d/fd -lname '*memfd:ratelimitly*' -exec grep -acF %s {} +"
            return tonumber((system.try(find:format(nginx.process.pid, text)))) > 0
        end
        send(nginx, 3, "/api?key=" .. SECRET)
        assert.same({ true, false }, { memory_has("ip=127.0.0.1"), memory_has(SECRET:sub(1, 7)) })
        send(nginx, 1, "/named", { ["X-User"] = SECRET })
        assert.is_true(memory_has(SECRET))
    end)

    it("lists the library's resources that have a name, with no configuration", function()
        local nginx = world.nginx({
            init = 'client = assert(require("resty.ratelimitly.client").new({ server = "embedded" }))',
            init_worker = "",
            server = [[location /api { content_by_lua_block {
                client:check({ resources = {
                    { name = "tenant", bucket = "t:" .. ngx.var.arg_key, rate = "1r/h" },
                    { name = "shown", bucket = "plan:gold", rate = "9r/h", show = true },
                    { name = "ip", bucket = "ip:" .. ngx.var.remote_addr, rate = "9r/h" },
                    { bucket = "nameless", rate = "9r/h" },
                } })
                client:peek({ resources = { { name = "tenant", bucket = "t:x", rate = "1r/h" } } })
            } }]],
        })
        send(nginx, 3, "/api?key=" .. SECRET)
        assert.same(
            { tenant = { "*** 3 2" }, shown = { "plan:gold 3 0" }, ip = { "***:127.0.0.1 3 0" } },
            (nginx:top())
        )
    end)
end)

describe("the command top", function()
    after_each(world.clean_up)

    it("merges this host and another, and names one that does not answer, without its password", function()
        local server = world.server()
        local here, there = start(server), start(server)
        send(here, 4, "/api?key=1")
        send(there, 4, "/api?key=1")
        send(there, 20, "/api?key=2", nil, "127.0.0.2")
        local command = ("ratelimitly top %s/nginx.conf %s "):format(here.dir, there:url("/top"))
        local per_ip = cjson.decode(system.run(command .. "--json")).zones.per_ip
        assert.same({ 2, "ip=127.0.0.1", 8, 3 }, { #per_ip, per_ip[2].bucket, per_ip[2].requests, per_ip[2].refused })

        local dead = ("127.0.0.1:%d/top"):format(system.free_port())
        local output, code = system.try(("%s http://me:s3cret@%s %s"):format(command, dead, here:url("/metrics")))
        assert.equal(1, code)
        assert.matches(dead .. " does not answer: .*refused.*/metrics does not answer: .* is not top", output)
        assert.matches("\nzone per_ip\n +[%d.]+ +20 +15  " .. per_ip[1].id .. " ip=127.0.0.2\n", output)
        assert.not_matches("s3cret", output)
    end)

    it("prints a client's bytes, and another host's, as text", function()
        local nginx = start(nil, {
            server = require("support.nginx").BY_NAME .. [[
                location = /forged { return 200 '{"zones":{"\\u001b[2J":[
                    {"bucket":"\\u009b\\n","id":"\\u0007","requests":1,"refused":0,"per_second":1}]}}'; }
            ]],
        })
        send(nginx, 1, "/named", { ["X-User"] = "\27]0;x\7\255é" .. ("y"):rep(200) })
        for _, flags in ipairs({ "", "--json" }) do
            local output =
                system.run(("ratelimitly top %s %s %s"):format(flags, nginx:url("/top"), nginx:url("/forged")))
            assert.not_matches("[\1-\9\11-\31\155\255]", output)
            assert.matches("user=\\+x1B%]0;x\\+x07\\+xFFéy+%.%.%.", output)
        end
    end)

    it("follows the traffic on a terminal, sorts by refusals, and leaves the terminal as it was", function()
        local nginx, other = start(), start()
        local screen = terminal(("ratelimitly top %s/nginx.conf %s"):format(nginx.dir, other:url("/top")))
        screen:await("2 of 2 hosts, by requests.*no zone has had a request")
        send(nginx, 5, "/api?key=1", nil, "127.0.0.2")
        send(other, 5, "/api?key=1", nil, "127.0.0.2")
        send(nginx, 8, "/api?key=1", nil, "127.0.0.3")
        screen:await("zone per_ip\n +[%d.]+ +10 +0  %x+ ip=127.0.0.2\n +[%d.]+ +8 +3  %x+ ip=127.0.0.3\n")
        screen:press("r")
        screen:await("by refusals.*ip=127.0.0.3\n.*ip=127.0.0.2\n")
        other:stop()
        screen:await("1 of 2 hosts.*/top does not answer")
        screen:press("q")
        assert.not_matches("per_ip", screen:await("ended with 0.* icanon"))
    end)

    it("shows a whole address in 80 columns, marks what it cuts, and ends with its terminal", function()
        local nginx = start()
        send(nginx, 1, "/api", nil, "127.168.100.217")
        send(nginx, 1, "/named", { ["X-User"] = ("x"):rep(30) })
        -- Someone is editing the limits.
        nginx:configure({ directives = "ratelimitly_zone" })
        local command = "sh -c 'echo $$ >%s/top.pid; exec ratelimitly top %s/nginx.conf'"
        local screen = terminal(command:format(nginx.dir, nginx.dir))
        screen:await(" user=x+…\n.* ip=127.168.100.217\n")
        screen:stop()
        system.await_exit({ tonumber(system.read(nginx.dir .. "/top.pid")) })
    end)
end)
