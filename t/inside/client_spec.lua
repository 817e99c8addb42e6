local inside = require("support.inside")
local library = require("resty.ratelimitly.client")

local function connect(peer, changes)
    return assert(library.new(inside.settings(peer, changes)))
end

local function one(bucket, rate, label)
    return { resources = { { bucket = bucket, rate = rate or "1r/h" } }, label = label }
end

local function raised(work, ...)
    local returned, err = pcall(work, ...)
    assert.is_false(returned)
    return err
end

describe("the client library", function()
    it("charges tokens, and returns a denial as a decision", function()
        local client = connect("server")
        local request = { resources = { { bucket = inside.fresh_name(), rate = "5r/h", tokens = 3 } } }
        local quota = { name = "resources[1]", limit = 5, window = 3600, remaining = 2, reset = 2160, refill = 720 }
        quota.denied, quota.dry_run = false, false
        assert.same({
            allowed = true,
            outcome = "allowed",
            resources = { { deficit = 0, used = 3, remaining = 2 } },
            guards = {},
            quotas = { quota },
        }, client:check(request))
        quota.denied = true
        assert.same({
            allowed = false,
            outcome = "limited",
            zone = "resources[1]",
            denials = { "resources[1]" },
            retry_after = 720,
            resources = { { deficit = 1, used = 3, remaining = 2 } },
            guards = {},
            quotas = { quota },
        }, client:check(request))
    end)

    it("returns each resource and guard in request order", function()
        local decision = connect("responder"):check({
            resources = { { bucket = "a", rate = "10r/s" }, { bucket = "b", rate = "20r/m" } },
            guards = { { service = "a", threshold = "100ms" }, { service = "b", threshold = "100ms" } },
            label = "usage",
        })
        local resources = { { deficit = 0, used = 7, remaining = 3 }, { deficit = 2, used = 99, remaining = 0 } }
        assert.same({ false, resources }, { decision.allowed, decision.resources })
        assert.same({ { passed = true, latency_ms = 99 }, { passed = false, latency_ms = 100 } }, decision.guards)
    end)

    it("takes a bucket as bytes, not as a template or a C string", function()
        local client, name = connect("server"), inside.fresh_name()
        for _, allowed in ipairs({ true, false }) do
            for _, tail in ipairs({ "", "\0", "\0\255", "$", "${unclosed", "$remote_addr" }) do
                assert.equal(allowed, client:check(one(name .. tail)).allowed)
            end
        end
    end)

    it("grants a request that asks for nothing, without a server", function()
        local decision = connect("responder"):check({ label = "silent" })
        assert.same({ allowed = true, outcome = "-", resources = {}, guards = {}, quotas = {} }, decision)
    end)

    it("finds its server through DNS", function()
        local name = inside.fresh_name()
        assert.is_true(assert(library.new(inside.discovery())):check(one(name)).allowed)
        assert.is_false(connect("server"):check(one(name)).allowed)
    end)

    it("gives each of many concurrent callers its own decision", function()
        local client, threads = connect("server"), {}
        for i = 1, 100 do
            local request = { resources = { { bucket = inside.fresh_name(), rate = "1000r/h", tokens = i } } }
            threads[i] = ngx.thread.spawn(client.check, client, request)
        end
        for i, thread in ipairs(threads) do
            assert.equal(i, select(2, ngx.thread.wait(thread)).resources[1].used)
        end
    end)

    for _, peer in ipairs({ "server", "other" }) do
        it("trips a guard with a report, under protocol " .. inside.settings(peer).protocol, function()
            local client, service = connect(peer), inside.fresh_name()
            local request = { guards = { { service = service, min_sample_threshold = 1, threshold = "37ms" } } }
            assert.is_true(client:check(request).allowed)
            assert.is_true(client:report({ service = service, min_sample_threshold = 1 }, 36.6))
            inside.await("the guard to fail", function()
                return not client:check(request).allowed
            end)
            assert.same({ { passed = false, latency_ms = 37 } }, client:check(request).guards)
        end)
    end

    describe("returns nil and", function()
        local hasty = { policy = { kind = "single_round", unit = "10ms" } }
        local crowd = { resources = {} }
        for i = 1, 50 do
            crowd.resources[i] = { bucket = "b" .. i, rate = "1r/s" }
        end
        for cause, case in pairs({
            timeout = { inside.settings("responder", hasty), one("a", nil, "silent") },
            mismatch = { inside.settings("responder"), one("a", nil, "mismatch") },
            over_quota = { inside.settings("server", { auth_key = inside.keys.minute }), one("a", "1r/h") },
            too_large = { inside.settings("server"), crowd },
            no_server = { inside.discovery("absent.test"), one("a"), "ratelimitly: dns: " },
        }) do
            it(cause, function()
                if case[3] then
                    inside.allow_log(case[3])
                end
                local client = assert(library.new(case[1]))
                assert.same({ nil, cause }, { client:check(case[2]) })
                client:close()
            end)
        end

        it("breaker, after five timeouts", function()
            local client = connect("responder", { policy = hasty.policy, breaker = true })
            local causes = {}
            inside.await("the breaker", function()
                table.insert(causes, (select(2, client:check(one("a", nil, "silent")))))
                return causes[#causes] == "breaker"
            end)
            assert.equal(("timeout"):rep(5), table.concat(causes, "", 1, 5))
        end)

        it("closed, however often it is closed", function()
            local client = connect("server")
            client:close()
            client:close()
            assert.same({ nil, "closed" }, { client:check(one("a")) })
            assert.same({ nil, "closed" }, { client:report({ service = "a" }, 1) })
        end)

        it("a message, for a value that a database might hold", function()
            local client = connect("server")
            for message, request in pairs({
                ['resources[1].rate: "fast" is not a rate'] = one("a", "fast"),
                ["resources[1].bucket: must be 1 to 1024 bytes"] = one(""),
                ["label: must be 0 to 256 bytes"] = one("a", nil, ("x"):rep(257)),
                ["tokens: must be a whole number"] = { resources = { { bucket = "a", rate = "1r/s", tokens = 1.5 } } },
                ['guards[1].threshold: "soon" is not'] = { guards = { { service = "a", threshold = "soon" } } },
            }) do
                local decision, err = client:check(request)
                assert.is_nil(decision)
                assert.matches(message, err, 1, true)
            end
            for _, milliseconds in ipairs({ -1, 0 / 0 }) do
                assert.matches("^milliseconds: ", select(2, client:report({ service = "a" }, milliseconds)))
            end
            assert.matches("^service: must be 1 to", select(2, client:report({ service = "" }, 1)))
        end)

        it("a message, for settings that it cannot use", function()
            for message, changes in pairs({
                ["needs a key"] = { auth_key = ngx.null },
                ["auth_key: "] = { auth_key = "rl-aes1secret" },
                ['unknown setting "zones"'] = { zones = {} },
                ['fail: "ajar" is not one of'] = { fail = "ajar" },
                ["server: "] = { server = "localhost" },
                ["exceeds the key's"] = { policy = { unit = "1s" } },
            }) do
                local client, err = library.new(inside.settings("server", changes))
                assert.is_nil(client)
                assert.matches(message, err, 1, true)
                assert.not_matches("secret", err)
            end
        end)
    end)

    it("raises on misuse, naming the argument, and goes on working", function()
        local client, fine = connect("server"), { bucket = "a", rate = "1r/s" }
        local cycle, deep = {}, {}
        cycle.resources = cycle
        for _ = 1, 100000 do
            deep = { deep }
        end
        for _, case in ipairs({
            { "request must be a table, not string", "a" },
            { 'unknown setting "resource"', { resource = {} } },
            { "resources: must be a list", { resources = fine } },
            { "resources[1].bucket: must be a string", one(42) },
            { 'resources[1]: "rate" is missing', { resources = { { bucket = "a" } } } },
            { "guards[1].threshold: needs a unit", { guards = { { service = "a", threshold = 100 } } } },
            { "resources[2]: must not be null, or a hole in a list", { resources = { fine, nil, fine } } },
            { "resources: must have only names as keys, or be a list", { resources = { fine, more = fine } } },
            { "resources: must have only names as keys, or be a list", { resources = { [0] = fine, fine } } },
            { "label: must be a boolean, number, string or table", { label = print } },
            { "label: must not be null", { label = ngx.null } },
            { "label: must be a boolean, number, string or table", { label = require("ffi").new("int") } },
            { "recursive table", cycle },
            { "resources[1][1][1][1][1][1][1]: ", { resources = deep } },
        }) do
            assert.matches(case[1], raised(client.check, client, case[2]), 1, true)
        end
        assert.matches("settings must be a table, not nil", raised(library.new))
        assert.matches("milliseconds must be a number", raised(client.report, client, { service = "a" }, "1"))
        assert.matches('"service" is missing', raised(client.report, client, {}, 1))
        assert.is_true(client:check(one(inside.fresh_name())).allowed)
    end)

    local YIELDS = { rewrite = true, access = true, content = true }
    for _, phase in ipairs({ "set", "rewrite", "access", "content", "header_filter", "body_filter", "log" }) do
        local checks = YIELDS[phase] and "checks" or "will not check"
        it(("is made, reports and %s in the %s phase"):format(checks, phase), function()
            local tracker = { service = inside.fresh_name(), min_sample_threshold = 1 }
            local checked, result = inside.during(phase, function()
                local client = connect("server")
                assert(client:report(tracker, 500))
                return pcall(client.check, client, one(inside.fresh_name()))
            end)
            assert.equal(YIELDS[phase] or false, checked)
            assert.truthy(checked and result.allowed or result:find("must yield, which the " .. phase .. " phase"))

            local client = connect("server")
            tracker.threshold = "500ms"
            inside.await("the report", function()
                return not client:check({ guards = { tracker } }).allowed
            end)
        end)
    end
end)
