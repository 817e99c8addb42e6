local faults = require("support.faults")
local system = require("support.system")
local world = require("support.world")

-- From t/vectors.json: 100 buckets, and a horizon of 300 ms.
local SMALL_KEY =
    "rl-cookie1jggqqqqqqqqqqqqpqgpsgpgxquyqjzstpsxsurcszyfpx9q4zct3sxg6rvwp68slvsqqqqqrqqqqqpcqqqqryqqqqqkqzqqqg0axlc"

local function key_id(key)
    return system.run("RATELIMITLY_AUTH_KEY=" .. key .. " ratelimitly key"):match("key_id +(%d+)")
end

local function datagrams(server, key)
    return server:metric(('datagrams_total{key_id="%s"}'):format(key_id(key)))
end

describe("the local server", function()
    after_each(world.clean_up)

    it("loses no decision and no count in the manual's rotation of a key, under load", function()
        local old, new = world.keygen(), world.keygen()
        local server = world.server({ key = old, next_key = old })
        local reach = world.reach(server):gsub("auth_key %S+", "auth_key_file api.key;")
        local nginx = faults.nginx(reach, { workers = 2, files = { ["api.key"] = old } })
        assert.equal("200 allowed", nginx:result("/one"))
        local load = world.spawn("wrk -t1 -c16 -d600s " .. nginx:url("/many"))
        local function await_load(key)
            local before = datagrams(server, key)
            system.await("load", function()
                return datagrams(server, key) > before + 1000
            end)
        end
        local function give_server(file, ids)
            system.write(server.dir .. "/" .. file, new)
            server.process:signal("HUP")
            server:await_log("keys: now taking the IDs " .. table.concat(ids, ", "))
        end

        await_load(old)
        give_server("next.key", { key_id(old), key_id(new) })
        await_load(old)
        system.write(nginx.dir .. "/api.key", new)
        system.run("ratelimitly doctor " .. nginx.dir .. "/ratelimitly.conf")
        nginx:reload({ files = { ["api.key"] = new } })
        give_server("api.key", { key_id(new), key_id(new) })
        await_load(new)
        load:stop()

        assert.equal("429 limited", nginx:result("/one"))
        assert.is_nil(nginx:metric('ratelimitly_requests_total{scope="many",outcome="unavailable"}'))
        assert.equal(0, server:metric('drops_total{reason="key"}'))
        assert.is_nil(datagrams(server, old))
    end)

    it("keeps all its keys while any file is bad, and says so without showing it", function()
        local server = world.server({ next_key = world.keygen() })
        local nginx = faults.nginx(world.reach(server))
        system.write(server.dir .. "/api.key", world.keygen())
        system.write(server.dir .. "/next.key", server.next_key:sub(1, -2))
        server.process:signal("HUP")
        assert.not_matches(server.next_key:sub(20, 40), server:await_log("keys: keeping the old ones: .*next.key.*"))
        assert.equal(1, server:metric("keys_stale"))
        assert.equal("200 allowed", nginx:result("/one"))

        system.write(server.dir .. "/next.key", "\239\187\191" .. server.key .. "\r\n")
        server.process:signal("HUP")
        server:await_log("keys: now taking")
        assert.equal(0, server:metric("keys_stale"))
        assert.equal("429 limited", nginx:result("/one"))
    end)

    it("goes on when SIGHUP finds a pipe as a key file", function()
        local server = world.server()
        system.run(("cd %s && rm api.key && mkfifo api.key"):format(server.dir))
        server.process:signal("HUP")
        server:await_log("keys: keeping the old ones: [^\n]*api.key: only a regular file can be read again")
        assert.equal(1, server:metric("keys_stale"))
        assert.equal("200 allowed", faults.nginx(world.reach(server)):result("/one"))
    end)

    it("can be stopped while it waits for a key from a pipe", function()
        local pipe = world.dir() .. "/api.key"
        system.run("mkfifo " .. pipe)
        local process = world.spawn("ratelimitly serve --listen 127.0.0.1:0 --key-file " .. pipe)
        -- This returns once the server has opened the other end.
        local writer = assert(io.open(pipe, "w"))
        process:signal("TERM")
        system.await("the server to end", function()
            return not process:alive()
        end, 10)
        writer:close()
    end)

    it("escapes the control characters of a path in all that it prints", function()
        local dir = world.dir() .. "/\27[2J\7\nforged"
        local quoted = system.quote(dir)
        system.run("mkdir " .. quoted)
        system.write(dir .. "/api.key", world.keys.aes)
        local command = "ratelimitly serve --listen 127.0.0.1:0 --key-file %s/api.key --state %s/state"
        local process = world.spawn(command:format(quoted, quoted))
        system.await("the server", function()
            return process:output():find("listening")
        end)
        os.remove(dir .. "/api.key")
        process:signal("HUP")
        system.await("the key's line", function()
            return process:output():find("keeping the old ones")
        end)
        os.remove(dir .. "/state")
        process:stop()
        local output = process:output() .. system.try(command:format(quoted, quoted))
        assert.not_matches("[\27\7]", output)
        assert.equal(4, select(2, output:gsub("\\x1b%[2J\\x07\\nforged", "")))
    end)

    it("counts its decisions and what it holds, as Prometheus text", function()
        local server = world.server({ state = true })
        faults.nginx(world.reach(server)):tally("/one", 3)
        for series, value in pairs({
            ['decisions_total{outcome="granted"}'] = 1,
            ['decisions_total{outcome="limited"}'] = 2,
            ['decisions_total{outcome="full"}'] = 0,
            ['held{kind="buckets"}'] = 1,
            ['held{kind="trackers"}'] = 0,
            ["save_failures_total"] = 0,
        }) do
            assert.equal(value, server:metric(series), series)
        end
        local quota = system.run("ratelimitly key --key-file " .. server.dir .. "/api.key"):match("buckets_max +(%d+)")
        assert.equal(math.min(quota, 2 ^ 20), server:metric('bound{kind="buckets"}'))
        assert.equal("", system.run("promtool check metrics <" .. system.write(server.dir .. "/text", server:scrape())))
        assert.same({ 200, 404 }, { server:get("/healthz").status, server:get("/").status })
    end)

    it("tells a wrong key, a wrong clock and junk apart, in a line each", function()
        local server = world.server()
        local quick = "single_round unit=50ms"
        local stranger =
            faults.nginx(world.reach({ key = world.keygen(), protocol = 2, address = server.address }, quick))
        local early = faults.nginx(world.reach(server, quick), { env = system.fake_clock("FAKETIME=+10m") })
        stranger:allow_log("ratelimitly: timeout"):tally("/one", 3)
        early:allow_log("ratelimitly: timeout"):tally("/one", 2)
        faults.flood(server.port, { "junk" }, 50)
        for reason, count in pairs({ key = 3, clock = 2, malformed = 50 }) do
            server:await_log(reason .. ": datagrams [^\n]* were dropped %(%d+, the latest from 127.0.0.1%)")
            system.await(count .. " drops", function()
                return server:metric(('drops_total{reason="%s"}'):format(reason)) == count
            end)
        end
        assert.equal(3, select(2, server.process:output():gsub("dropped", "")))
    end)

    it("serves newcomers when its table is full, keeps a spent bucket, and says what it forgot", function()
        local server = world.server({ key = SMALL_KEY })
        local nginx = faults.nginx(world.reach(server, "single_round unit=300ms") .. [[
            ratelimitly_zone noisy bucket=$arg_id rate=3r/2h;
            scope noisy { ratelimitly zone=noisy; }
        ]])
        assert.same({ ["200 allowed"] = 3, ["429 limited"] = 1 }, (nginx:tally("/noisy?id=spent", 4)))
        local flood = nginx:tally(function(i)
            return "/noisy?id=" .. i
        end, 300)
        assert.same({ ["200 allowed"] = 300 }, flood)
        assert.equal("429 limited", nginx:result("/noisy?id=spent"))
        assert.equal(201, server:metric("evictions_total"))
        server:await_log("full: the least used buckets were forgotten")
    end)
end)
