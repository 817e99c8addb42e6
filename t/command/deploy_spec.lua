local faults = require("support.faults")
local system = require("support.system")
local unix = require("socket.unix")
local world = require("support.world")

local SHARE = system.prefix .. "/share/ratelimitly/"

-- The unit, with its paths in `dir`.
local function unit_in(dir)
    local paths = { ["/usr/local"] = system.prefix, ["/etc/ratelimitly"] = dir, ["/var/lib/ratelimitly"] = dir }
    local unit = system.read(SHARE .. "ratelimitly.service")
    for path, replacement in pairs(paths) do
        unit = unit:gsub(path, function()
            return replacement
        end)
    end
    return system.write(dir .. "/ratelimitly.service", unit), unit
end

describe("the systemd unit", function()
    after_each(world.clean_up)

    it("passes systemd's own checks, of syntax and of exposure", function()
        local file = unit_in(world.dir())
        assert.not_matches("ratelimitly", system.run("systemd-analyze verify " .. file))
        assert.matches("exposure level", system.run("systemd-analyze security --offline=true --threshold=15 " .. file))
    end)

    it("never gives up starting the server", function()
        local _, unit = unit_in(world.dir())
        assert.matches("\nStartLimitIntervalSec=0\n.*%[Service%].*\nRestart=on%-failure\n", unit)
    end)

    it("counts as started once its command serves, and not if it cannot listen", function()
        local dir, address = world.dir(), "127.0.0.1:" .. system.free_port()
        local _, unit = unit_in(dir)
        system.write(dir .. "/api.key", world.keys.aes)
        system.write(dir .. "/next.key", world.keys.aes)
        local systemd = assert(unix.dgram())
        assert(systemd:bind(dir .. "/notify"))
        local command = ("env NOTIFY_SOCKET=%s/notify "):format(dir)
            .. unit:gsub("\\\n", ""):match("ExecStart=(.-)\n"):gsub("%${%u+}", address)
        world.spawn(command)
        systemd:settimeout(10)
        assert.equal("READY=1\n", systemd:receive())
        assert.matches("\nType=notify\n", unit)
        assert.matches("cannot listen", (system.try("timeout 20 " .. command)))
        systemd:settimeout(0)
        assert.is_nil((systemd:receive()))
        systemd:close()
        local nginx = faults.nginx(world.reach({ key = world.keys.aes, protocol = 2, address = address }))
        assert.same({ "200 allowed", "429 limited" }, { nginx:result("/one"), nginx:result("/one") })
    end)
end)

describe("the containers' files", function()
    after_each(world.clean_up)

    it("hold commands and a configuration that limit requests together, outside any container", function()
        local dir, port, store_port = world.dir(), system.free_port(), system.free_port()
        local function read(name)
            return system.read("deploy/containers/" .. name)
        end
        local env = ("RATELIMITLY_AUTH_KEY=%s RATELIMITLY_STORE_PASSWORD=secret"):format(world.keys.aes)
        system.write(dir .. "/api.key", world.keys.aes)
        system.write(dir .. "/store-password", "secret\n")
        local script = read("compose.yaml"):match("%- |\n(.-END\n.-END\n)"):gsub("  +", ""):gsub("%$%$", "$")
        script = script:gsub("valkey%-server", os.getenv("STORE_SERVER") or "redis-server")
        script = script:gsub("END\n", ("END\nbind 127.0.0.1\nport %d\n"):format(store_port), 1)
        world.spawn(("env -C %s %s sh -c %s"):format(dir, env, system.quote(script)))

        local records = {}
        for i, file in ipairs({ "compose.yaml", "kubernetes.yaml" }) do
            local ip, arguments = "127.0.0." .. i, read(file):match('%[("serve".-)%]'):gsub(",%s+", " ")
            arguments =
                arguments:gsub("0.0.0.0:708.", ip .. ":" .. port):gsub("valkey:6379", "127.0.0.1:" .. store_port)
            local server = world.spawn(("env %s ratelimitly %s"):format(env, arguments:gsub("/secrets", dir)))
            system.await("the copy of " .. file, function()
                return server:output():find("store: its ID is")
            end)
            assert.not_matches("store: the store", server:output())
            records[i] = "host-record=ratelimitly.test," .. ip
        end
        local dns = world.dns({ extra = table.concat(records, "\n") })
        local nginx = world.nginx({
            env = env,
            conf = read("nginx.conf")
                :gsub("/usr/local/openresty/nginx/conf", "{{dir}}")
                :gsub("error_log stderr", "pid nginx.pid; error_log error.log")
                :gsub("listen 8080;", "listen 127.0.0.1:{{port}};")
                :gsub("access_log off;", "%0 {{temp_paths}}"),
            directives = read("ratelimitly.conf"):gsub("ratelimitly:7080", "ratelimitly.test:" .. port)
                .. ("ratelimitly_dns_resolver %s; ratelimitly_policy standard unit=600ms;"):format(dns.address),
        })
        nginx:allow_log("ratelimitly: limited")
        for i = 1, 6 do
            assert.equal(i <= 5 and 200 or 429, nginx:get("/").status)
        end
        local doctor = ("env %s ratelimitly doctor %s/nginx.conf"):format(env, nginx.dir)
        assert.matches("2 addresses share the counts", system.run(doctor))
    end)
end)

describe("the alert rules", function()
    after_each(world.clean_up)

    it("fire for each fault, and for nothing else", function()
        assert.matches("SUCCESS", system.run("promtool test rules t/command/alerts.yml"))
    end)

    it("name only metrics that are served", function()
        local server = world.server({ state = true })
        local served = server:scrape()
            .. world.server({ store = world.redis().flag }):scrape()
            .. faults.nginx(world.reach(server)):scrape().body
        local names = 0
        for name in system.read(SHARE .. "alerts.yml"):gmatch("ratelimitly_[%l_]+") do
            assert.matches("# TYPE " .. name .. " ", served)
            names = names + 1
        end
        assert.is_true(names >= 10)
    end)
end)
