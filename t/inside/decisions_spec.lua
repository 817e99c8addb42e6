local inside = require("support.inside")
local library = require("resty.ratelimitly.client")

local HASTY = { kind = "single_round", unit = "10ms" }

local function connect(peer, changes)
    return assert(library.new(inside.settings(peer, changes)))
end

local function resource(name, rate, more)
    more = more or {}
    more.name, more.bucket, more.rate = name, inside.fresh_name(), rate
    return more
end

local function summary(decision)
    return { decision.allowed, decision.outcome, decision.zone, decision.retry_after, decision.cause }
end

describe("a decision of the library", function()
    it("names its outcome, the resource with the longest wait, and that wait by refill", function()
        local client = connect("server")
        local request =
            { resources = { resource("hourly", "1r/h"), resource("daily", "1r/24h"), resource("x", "9r/h") } }
        assert.same({ true, "allowed" }, summary(client:check(request)))
        local decision = client:check(request)
        assert.same({ false, "limited", "daily", 86400 }, summary(decision))
        assert.same({ "daily", "hourly" }, decision.denials)

        request = { resources = { resource(nil, "10r/h", { tokens = 10 }) } }
        assert(client:check(request))
        request.resources[1].tokens = 2
        assert.same({ false, "limited", "resources[1]", 720 }, summary(client:check(request)))
    end)

    it("names a guard that sheds, with no wait", function()
        local guard = { service = "a", threshold = "99ms", name = "fast" }
        local decision = connect("responder"):check({ guards = { guard }, label = "usage" })
        assert.same({ false, "shed", "fast" }, summary(decision))
        assert.same({}, decision:headers("ietf"))
    end)

    it("gives headers in both styles, in which a name stays text", function()
        local client = connect("server")
        local request = { resources = { resource('a "b"\r\né', "2r/h", { tokens = 2 }), resource("wide", "10r/10h") } }
        assert.same({
            ["RateLimit-Policy"] = [["a \"b\"%0D%0A%C3%A9";q=2;w=3600, "wide";q=10;w=36000]],
            ["RateLimit"] = [["a \"b\"%0D%0A%C3%A9";r=0;t=1800, "wide";r=9;t=3600]],
        }, client:check(request):headers("ietf"))
        local decision = client:check(request)
        assert.same({
            ["X-RateLimit-Limit"] = "2",
            ["X-RateLimit-Remaining"] = "0",
            ["X-RateLimit-Reset"] = "3600",
            ["Retry-After"] = "3600",
        }, decision:headers("legacy"))
        for _, style in ipairs({ "off", "IETF", false }) do
            assert.error_matches(function()
                decision:headers(style)
            end, 'style must be "ietf" or "legacy"')
        end
    end)

    it("lets a dry run refuse nothing, hold back no other charge, and show in no header", function()
        local client = connect("server")
        local request = { resources = { resource("dry", "1r/h", { dry_run = true }), resource("real", "5r/h") } }
        assert(client:check(request))
        local decision = client:check(request)
        assert.same({ true, "allowed", "dry" }, summary(decision))
        assert.same(
            { ["RateLimit-Policy"] = '"real";q=5;w=3600', RateLimit = '"real";r=3;t=720' },
            decision:headers("ietf")
        )
    end)

    it("admits a burst and one more, refills at the rate, and shows a quota that covers them", function()
        local client, request = connect("server"), { resources = { resource("r", "1r/h", { burst = 3 }) } }
        for _ = 1, 4 do
            assert.is_true(client:check(request).allowed)
        end
        local decision = client:check(request)
        assert.same({ false, "limited", "r", 3600 }, summary(decision))
        assert.equal('"r";q=4;w=14400', decision:headers("ietf")["RateLimit-Policy"])
        request.resources[1].burst = 2000
        assert.matches("resources[1].burst: ", select(2, client:check(request)), 1, true)
    end)

    describe("with no answer", function()
        local function silent(rate)
            return { resources = { resource("r", rate) }, label = "silent" }
        end

        before_each(function()
            inside.allow_log("ratelimitly: timeout")
        end)

        for fail, allowed in pairs({ open = true, close = false }) do
            it("follows fail " .. fail, function()
                local decision = connect("responder", { fail = fail, policy = HASTY }):check(silent("1r/h"))
                assert.same({ allowed, "unavailable", nil, nil, "timeout" }, summary(decision))
                assert.same({}, decision:headers("legacy"))
            end)
        end

        it("holds the limit on this host under fail local, charges included", function()
            local client, request = connect("responder", { fail = "local", policy = HASTY }), silent("5r/h")
            assert.same({ true, "local_allowed", nil, nil, "timeout" }, summary(client:check(request)))
            assert(
                client:charge({ resources = { { bucket = request.resources[1].bucket, rate = "5r/h", tokens = 3 } } })
            )
            assert.is_true(client:check(request).allowed)
            local decision = client:check(request)
            assert.same({ false, "local_limited", "r" }, { unpack(summary(decision), 1, 3) })
            assert.near(720, decision.retry_after, 60)
        end)

        it("gives a final cost to whoever admitted its request, whatever has happened since", function()
            local client = connect("responder", { fail = "local", policy = { kind = "single_round", unit = "300ms" } })
            local by_servers, by_host = resource("a", "5r/h"), resource("b", "5r/h")
            local function outcome(asked, label)
                return client:check({ resources = { asked }, label = label }).outcome
            end
            local function charge(asked)
                assert(client:charge({ resources = { { bucket = asked.bucket, rate = asked.rate, tokens = 4 } } }))
            end
            assert.equal("allowed", outcome(by_servers))
            assert.equal("local_allowed", outcome(by_host, "silent"))
            charge(by_servers)
            assert.equal("allowed", outcome(resource("c", "5r/h")))
            charge(by_host)
            for _ = 1, 2 do
                assert.equal("local_allowed", outcome(by_servers, "silent"))
            end
            assert.equal("local_limited", outcome(by_host, "silent"))

            -- The latest admission counts.
            assert.equal("allowed", outcome(by_servers))
            charge(by_servers)
            assert.equal("local_allowed", outcome(by_servers, "silent"))
        end)

        it("still returns an error for a bad value, and for a closed client", function()
            local client = connect("responder", { fail = "open" })
            assert.matches("is not a rate", select(2, client:check(silent("fast"))))
            client:close()
            assert.same({ nil, "closed" }, { client:check(silent("1r/h")) })
        end)
    end)
end)

describe("the library's settings", function()
    it("take ngx.null as unset, and a key with white space around it", function()
        local settings = inside.settings("server")
        settings.auth_key = " \t" .. settings.auth_key .. "\r\n"
        settings.auth_key_file, settings.fail, settings.bind = ngx.null, ngx.null, ngx.null
        settings.policy = { unit = "600ms", kind = ngx.null, replays = ngx.null }
        assert.is_true(assert(library.new(settings)):check({ resources = { resource("r", "1r/h") } }).allowed)
        assert.equal(ngx.null, settings.policy.kind)
    end)
end)
