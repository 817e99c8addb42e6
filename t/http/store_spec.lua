local fleets = require("support.fleet")
local system = require("support.system")
local world = require("support.world")

local PASSWORD = "s3cret pass/word"
local ZONES = ([[
    ratelimitly_zone api bucket=api rate=10r/100h;
    ratelimitly_zone plan bucket=plan quota=100 period=month period_start=%s cost=10 final_cost=$arg_used refund=on;
    ratelimitly_zone login bucket=login rate=2r/100h ban=1h;
    ratelimitly_zone other bucket=other rate=10r/100h;
]]):format(os.date("!%Y-%m-%d", os.time() - 86400))

-- The output of a `serve` that must not start.
local function refusal(flags, env)
    local command = "timeout 20 env RATELIMITLY_AUTH_KEY=%s %s ratelimitly serve --listen 127.0.0.1:0 %s"
    local output, code = system.try(command:format(world.keys.aes, env or "", flags))
    assert(code == 1 or code == 2, output)
    return output
end

local function doctor(servers)
    local peer = { key = world.keys.aes, protocol = 2, address = servers }
    return system.try("ratelimitly doctor " .. system.write(world.dir() .. "/limits.conf", world.reach(peer)))
end

-- Uses each kind of record.
local function use(fleet)
    assert.equal(4, fleet:admitted("/api", 4))
    assert.equal(3, fleet:admitted("/plan?used=7", 3))
    fleet:await_used("--zone plan", 21)
    fleet:run("grant --zone plan --tokens 9")
    assert.equal(2, fleet:admitted("/login", 4))
    fleet:run("override --zone other --rate 3r/100h --for 2h --note café")
    assert.equal(1, fleet:admitted("/other", 1))
end

local function check_what_is_left(fleet)
    assert.equal(6, fleet:admitted("/api", 12))
    assert.matches("^used      21\nremaining 88\n", fleet:run("peek --zone plan"))
    assert.matches("ban +for [15][h9]", fleet:run("peek --zone login"))
    assert.equal(2, fleet:admitted("/other", 8))
    local listing = fleet:run("overrides")
    assert.matches("%x+  ban", listing)
    assert.matches("%x+  rate 3r/100h for [12]h[^\n]*: café", listing)
end

describe("a store", function()
    after_each(world.clean_up)

    it("keeps buckets, quotas, bans and overrides, and the copies keep nothing", function()
        local fleet = fleets.start(ZONES, { store = world.redis().flag })
        use(fleet)
        for _, copy in ipairs(fleet.copies) do
            copy:stop()
        end
        fleet.copies[2]:start()
        check_what_is_left(fleet)
    end)

    it("shares trackers, and counts a report once though every copy is sent it", function()
        local fleet = fleets
            .start(
                [[
                ratelimitly_tracker backend service=b min_sample_threshold=3;
                ratelimitly_guard fast tracker=backend threshold=50ms shed=all;
                scope slow { ratelimitly guard=fast; ratelimitly_report backend; }
            ]],
                { store = world.redis().flag }
            )
            :allow_log("ratelimitly: shed")
        for i = 1, 3 do
            assert.equal("200 allowed", fleet.hosts[1]:result("/slow?ms=100"), i)
            system.sleep(0.1)
        end
        assert.matches("shed", fleet.hosts[2]:result("/slow?ms=100"))
    end)

    it("is given a state file with every count whole, once", function()
        local old, redis = fleets.start(ZONES), world.redis()
        use(old)
        local import = ("ratelimitly import %s %s"):format(old.server.state, redis.flag)
        assert.matches("another server is using it", (system.try(import)))
        old.server:stop()
        assert.matches("keeps nothing on disk.*: 1 quotas, 1 overrides and 3 buckets\n", system.run(import))
        assert.matches("keys=(%d+),expires=%1,", redis:call("info keyspace"))
        check_what_is_left(fleets.start(ZONES, { store = redis.flag }))
        assert.matches("nothing was copied, because .* already counts 4 of these", (system.try(import)))
    end)

    it("forgets a flood of bans that have ended, and lists the rest", function()
        local redis = world.redis()
        local fleet = fleets.start(ZONES, { store = redis.flag })
        assert.equal(2, fleet:admitted("/login", 4))
        local flood = "for i = 1, 30000 do local id = ('%032x'):format(i) "
            .. "redis.call('zadd', KEYS[1], 0, id) redis.call('zadd', KEYS[2], 1, id) end"
        redis:call(("eval %s 2 {ratelimitly}:listed {ratelimitly}:ends"):format(system.quote(flood)))
        assert.matches("^%x+  ban[^\n]*\n$", fleet:run("overrides"))
        assert.equal("1\n", redis:call("zcard {ratelimitly}:listed"))
        fleet:run("reset --zone login")
        assert.equal("0\n", redis:call("exists {ratelimitly}:listed {ratelimitly}:ends"))
    end)

    it("is refused in a newer format, and left as it is", function()
        local redis = world.redis()
        redis:call("set {ratelimitly}:format '2 what comes'")
        assert.matches("has version 2 of our format, and this release reads version 1", refusal(redis.flag))
        assert.matches("has no such database", refusal(redis.flag .. "/99"))
        assert.same({ "1\n", "2 what comes\n" }, { redis:call("dbsize"), redis:call("get {ratelimitly}:format") })
        redis:call("hset {hashed}:format version 2")
        world.server({ store = redis.flag .. " --store-prefix hashed" }):await_log("nothing is decided.*WRONGTYPE")
        assert.equal("2\n", redis:call("hget {hashed}:format version"))
    end)

    it("may come after its server, and is told of when it is full or has lost its counts", function()
        local port = system.free_port()
        local fleet = fleets.start(ZONES, { store = "--store redis://127.0.0.1:" .. port })
        fleet.server:await_log("store: nothing is decided, because 127.0.0.1:%d+ cannot be reached")
        assert.equal(503, fleet.server:get("/healthz").status)
        local redis = world.redis({ port = port, conf = "requirepass late", login = "--no-auth-warning -a late" })
        fleet.server:await_log("store: nothing is decided, because [^\n]* needs a password")
        redis:call("config set requirepass ''")
        redis.options.login = nil
        fleet.server:await_log("store: its ID is %x+")
        assert.equal(3, fleet:admitted("/api", 3))
        redis:call("config set maxmemory 1")
        fleet.server:await_log("is full; raise its maxmemory")
        redis:call("config set maxmemory 0")
        assert.equal(7, fleet:admitted("/api", 12))
        redis:call("flushall")
        fleet.server:await_log("store: it has lost its counts")
    end)

    it("is reached over TLS by a user with a password, which shows nowhere", function()
        local dir, port = world.dir(), system.free_port()
        local request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        system.run(("cd %s && %s -subj /CN=ca -keyout ca.key -out ca.pem"):format(dir, request))
        system.run(
            ("cd %s && %s -subj /CN=store -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key "):format(dir, request)
                .. "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        )
        -- The manual's own rule.
        local rule = ('limiter on ">%s" '):format(PASSWORD)
            .. system.read("docs/high-availability.md"):match("\nuser limiter on >%S+ ([^\n]+)")
        local conf = "tls-port %d\ntls-cert-file %s/cert.pem\ntls-key-file %s/key.pem\ntls-auth-clients no\n"
        world.redis({ conf = conf:format(port, dir, dir) .. "user default off\nuser " .. rule })
        local url, trust = "--store rediss://limiter@127.0.0.1:" .. port, (" --store-ca-file %s/ca.pem"):format(dir)
        local file = system.write(dir .. "/password", "\239\187\191" .. PASSWORD .. "\r\n")
        local fleet = fleets.start(ZONES, { store = url .. trust .. " --store-password-file " .. file })
        use(fleet)
        check_what_is_left(fleet)

        local env = "RATELIMITLY_STORE_PASSWORD=" .. system.quote(PASSWORD)
        local trusting, doubting =
            world.server({ store = url .. trust, env = env }), world.server({ store = url, env = env })
        assert.equal(200, trusting:get("/healthz").status)
        doubting:await_log("nothing is decided, because .*certificate")
        local wrong, missing = refusal(url .. trust, env .. "x"), refusal(url .. trust)
        assert.matches("refuses the user or the password", wrong)
        assert.matches("needs a password", missing)
        local damaged = system.write(dir .. "/damaged.pem", (system.read(dir .. "/ca.pem"):gsub("\nMII", "\nXII")))
        assert.matches("damaged.pem: a certificate is damaged", refusal(url .. " --store-ca-file " .. damaged, env))
        local in_url = refusal(system.quote(("--store=redis://me:%s@127.0.0.1:1"):format(PASSWORD)))
        assert.matches("must hold no password", in_url)
        for _, server in ipairs({ fleet.server, trusting, doubting }) do
            local arguments = system.read("/proc/" .. server.process.pid .. "/cmdline")
            local told = server.process:output() .. server:scrape() .. server:get("/healthz").body
            assert.not_matches("s3cret", told .. arguments .. wrong .. in_url .. doctor(server.address))
        end
    end)

    it("that may lose counts is told of, at the server's start and by doctor", function()
        for conf, warning in pairs({
            [""] = "the store keeps nothing on disk",
            ["save 60 1"] = "the store keeps at most snapshots",
            ["appendonly yes\nmaxmemory 1gb\nmaxmemory-policy volatile-lru"] = "the store may evict keys",
        }) do
            local server = world.server({ store = world.redis({ conf = conf }).flag })
            server:await_log("store: " .. warning)
            assert.matches("\nwarning  server [%d.:]+ " .. warning, (doctor(server.address)))
        end
        local server = world.server({ store = world.redis({ conf = "appendonly yes\nmaxmemory 1gb" }).flag })
        assert.not_matches("warning", (doctor(server.address)))
    end)

    it("whose password has changed, and copies that do not share one, are found by doctor", function()
        local redis = world.redis()
        local first, second = world.server({ store = redis.flag }), world.server({ store = redis.flag })
        local output, code = doctor(first.address .. " " .. second.address)
        assert.matches("copies: 2 addresses share the counts " .. first:await_log("its ID is (%x+)"), output)
        assert.equal(0, code)
        local restored = world.redis()
        restored:call("set {ratelimitly}:format " .. system.quote(redis:call("get {ratelimitly}:format"):sub(1, -2)))
        local other_prefix = redis.flag .. " --store-prefix other"
        for _, apart in ipairs({ { store = other_prefix }, { store = restored.flag }, { state = true } }) do
            output, code = doctor(first.address .. " " .. world.server(apart).address)
            assert.matches("FAULT    copies: they do not share one store", output)
            assert.equal(1, code)
        end
        redis:call("<<EOF\nconfig set requirepass new\nclient kill type normal\nEOF\n")
        first:await_log("needs a password")
        assert.matches(
            "FAULT [^\n]* it decides nothing, because its store .* needs a password",
            (doctor(first.address))
        )
    end)
end)

describe("a list of servers", function()
    after_each(world.clean_up)

    it("may have names, in a table too, and one that is unknown takes no other with it", function()
        local server, dns = world.server(), world.dns({ extra = "host-record=a.test,127.0.0.1" })
        local settings = [[rl.configure({
            auth_key = "%s", protocol = 2, policy = { unit = "600ms" }, dns_resolver = { "%s" },
            server = { "gone.test:1", "a.test:%d", "127.0.0.1:1" },
            zones = { z = { bucket = "z", rate = "2r/h" } }, scopes = { z = { rules = { { zone = "z" } } } },
        })]]
        local nginx = world.nginx({ init = settings:format(server.key, dns.address, server.port) })
        nginx:allow_log("ratelimitly: limited"):await_log("no address for gone.test")
        nginx:allow_log("no address for gone.test")
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 2 }, nginx:tally("/z", 4))
    end)

    it("is refused with embedded in it, with a bad address, or with too many", function()
        for servers, complaint in pairs({
            ["127.0.0.1:1 embedded"] = "cannot list embedded beside a server",
            ["127.0.0.1:1 127.0.0.1"] = "an IP address and a port",
            [("127.0.0.1:1 "):rep(17)] = "must list 1 to 16 servers",
        }) do
            assert.matches(complaint, (doctor(servers)))
        end
    end)
end)
