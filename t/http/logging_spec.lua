local faults = require("support.faults")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

describe("the error log", function()
    after_each(world.clean_up)

    -- How many events the lines of a cause stand for.
    local function accounted(nginx, cause)
        local total = 0
        for _, line in ipairs(nginx:log_lines("ratelimitly: " .. cause .. ": ")) do
            total = total + (line:find(": recovered") and 0 or 1) + (line:match("(%d+) more suppressed") or 0)
        end
        return total
    end

    local function await_account(nginx, cause, total)
        local is_fault = cause ~= "limited" and cause ~= "invalid"
        system.await(("%d of %s to be logged"):format(total, cause), function()
            nginx:get("/many")
            local lines = nginx:log_lines("ratelimitly: " .. cause .. ": ")
            return accounted(nginx, cause) == total and (not is_fault or lines[#lines]:find(": recovered"))
        end)
    end

    it("gets a few lines for 10,000 denials, invalid values and timeouts, which account for all", function()
        local server = world.server()
        local nginx = faults.nginx(world.reach(server, "single_round unit=600ms"))
        nginx:allow_log("ratelimitly: invalid", "ratelimitly: timeout")
        assert.equal("200 allowed", nginx:result("/one"))
        system.run(faults.h2load(nginx, "/one", 10000, 100))
        system.run(faults.h2load(nginx, "/user?rate=x", 10000, 100))
        inspect.freeze(server.process.pid)
        system.run(faults.h2load(nginx, "/many", 10000, 5000))
        server.process:signal("CONT")
        nginx:await_result("/many", "200 allowed")

        for cause, series in pairs({
            limited = 'ratelimitly_requests_total{scope="one",outcome="limited"}',
            invalid = 'ratelimitly_requests_total{scope="user",outcome="invalid"}',
            timeout = 'ratelimitly_failures_total{cause="timeout"}',
        }) do
            assert.near(10000, nginx:metric(series), 500)
            await_account(nginx, cause, nginx:metric(series))
        end
        assert.is_true(#nginx:log_lines("ratelimitly: ") <= 15, nginx:log())
    end)

    it("tells of a relapse that came too soon for a line of its own", function()
        local responder = world.responder()
        local nginx = faults.nginx(world.reach(responder)):allow_log("ratelimitly: mismatch")
        for _, total in ipairs({ 1, 2 }) do
            responder:script("reply { resources = {} }")
            nginx:get("/many")
            responder:script("reply()")
            await_account(nginx, "mismatch", total)
        end
    end)

    it("shows refusals, unusable values and a misspelt variable at nginx's default level", function()
        local scope = "ratelimitly_zone typo bucket=b$remote_adr rate=1r/h; scope typo { ratelimitly zone=typo; }"
        local nginx = faults.nginx(world.reach(world.server()) .. scope, { log_level = "" })
        nginx:tally("/typo", 2)
        nginx:get("/user?rate=x")
        for _, line in ipairs({ "limited: a request was over", "invalid: the rate", "the variable $remote_adr" }) do
            nginx:await_log("%[error%].*ratelimitly: " .. line:gsub("%$", "%%$"))
        end
    end)

    it("says nothing of a variable that exists and has no value", function()
        local names = "$ssl_client_s_dn$upstream_response_length$unmatched$http_absent$args"
        local scope = "ratelimitly_zone z bucket=b%s rate=9r/h; scope z { ratelimitly zone=z; }"
        local nginx = faults.nginx(world.reach(world.server()) .. scope:format(names), {
            server = "location ~ ^/elsewhere/(?<unmatched>.+) { return 204; }",
        })
        assert.same({ ["200 allowed"] = 2 }, (nginx:tally("/z", 2)))
        assert.same({}, nginx:log_lines("the variable"))
    end)

    it("tells of no recovery from a refusal", function()
        local nginx = faults.nginx(world.reach(world.server()))
        nginx:tally("/one", 5)
        await_account(nginx, "limited", 4)
        assert.same({}, nginx:log_lines("recovered"))
    end)

    it("says once that clients on a unix socket share a bucket, unless realip names them", function()
        local scope = "ratelimitly_zone ip bucket=$ratelimitly_client rate=1r/h; scope ip { ratelimitly zone=ip; }"
        local nginx = faults.nginx(world.reach(world.server()) .. scope, {
            server = "listen unix:{{dir}}/http.sock; set_real_ip_from unix:;",
        })
        local curl = "curl --noproxy '*' -s --unix-socket " .. nginx.dir .. "/http.sock http://localhost/ip "
        system.run(curl .. "-H 'X-Real-IP: 192.0.2.1'")
        assert.same({}, nginx:log_lines("unix socket"))
        system.run(curl .. ";" .. curl)
        nginx:await_log("%[error%].*unix socket have no address.*set_real_ip_from unix:")
        assert.equal(1, #nginx:log_lines("unix socket"))
    end)

    it("gets nothing from an idle worker", function()
        local server = world.server()
        local dns = world.dns({ servers = { server }, ttl = 1 })
        local nginx = faults.nginx(world.reach(server, nil, dns), { log_level = "info" })
        system.await("three look-ups", function()
            return dns:queries() >= 3
        end)
        assert.same({}, nginx:log_lines("lua"))
        assert.same({}, nginx:log_lines("ratelimitly"))
    end)

    it("gets a request's bytes escaped", function()
        local scope = "ratelimitly_zone raw bucket=b rate=$raw; scope raw { ratelimitly zone=raw; }"
        local nginx = faults.nginx(world.reach(world.server()) .. scope, {
            server = [[
                location = /raw {
                    set $raw "";
                    rewrite_by_lua_block { ngx.var.raw = "\nforged\27[0m\0\255\"" }
                    access_by_lua_block { rl.access("raw") }
                }
            ]],
        })
        assert.equal("429 invalid", nginx:result("/raw"))
        assert.matches([[\nforged\x1b[0m\x00\xff\"]], nginx:await_log("ratelimitly: invalid"), 1, true)
        assert.is_nil(nginx:log():find("[^\n -~]"))
    end)

    it("says which client has a fault, which has recovered and which was closed", function()
        local server = world.server()
        local mended, broken = world.dns(), world.dns()
        local nginx = faults.nginx(world.reach(server)):allow_log("ratelimitly: dns")
        local connect = [[
            local settings = { auth_key = "%s", dns_srv = "rl.test", dns_resolver = { "%s" } }
            package.loaded.client = assert(require("resty.ratelimitly.client").new(settings))
            package.loaded[settings] = package.loaded.client
            package.loaded.client:check { resources = { { bucket = "b", rate = "1r/s" } } }
            return 0
        ]]
        for _, dns in ipairs({ mended, broken }) do
            inspect.run(nginx, connect:format(server.key, dns.address))
            nginx:await_log("dns: .*no SRV record.*, for key 4242 at rl.test through %[" .. dns.address)
        end
        mended:publish({ servers = { server } })
        nginx:await_log("dns: recovered .*" .. mended.address)
        inspect.run(nginx, "package.loaded.client:close() return 0")
        nginx:await_log("dns: ended, because its client was closed .*" .. broken.address)
        assert.equal(1, #nginx:log_lines("dns: recovered"))
    end)

    it("does not end a fault when another client of the same key and servers is closed", function()
        local server, dns = world.server(), world.dns()
        local nginx = faults.nginx(world.reach(server, nil, dns))
        nginx:await_log("ratelimitly: dns: .*no SRV record")
        local visit = [[
            local settings = { auth_key = "%s", dns_srv = "rl.test", dns_resolver = { "%s" } }
            local client = assert(require("resty.ratelimitly.client").new(settings))
            client:check { resources = { { bucket = "b", rate = "1r/s" } } }
            client:close()
            return 0
        ]]
        inspect.run(nginx, visit:format(server.key, dns.address))
        dns:publish({ servers = { server } })
        nginx:await_log("ratelimitly: dns: recovered")
        assert.same({}, nginx:log_lines("dns: ended"))
    end)

    it("tells when guards are answered again after signs of the wrong protocol", function()
        local responder = world.responder({ script = "reply { guards = {} }" })
        local nginx = faults.nginx(world.reach(responder) .. [[
            ratelimitly_tracker t service=s;
            ratelimitly_guard g tracker=t threshold=1s;
            scope guarded { ratelimitly guard=g; }
        ]])
        nginx:allow_log("ratelimitly: mismatch")
        for _ = 1, 4 do
            nginx:get("/guarded")
            nginx:get("/many")
        end
        nginx:await_log("ratelimitly: protocol: requests with guards")
        responder:script("reply()")
        assert.equal("200 allowed", nginx:result("/guarded"))
        nginx:await_log("ratelimitly: protocol: recovered")
    end)
end)
