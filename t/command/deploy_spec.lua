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

describe("the alert rules", function()
    after_each(world.clean_up)

    it("fire for each fault, and for nothing else", function()
        assert.matches("SUCCESS", system.run("promtool test rules t/command/alerts.yml"))
    end)

    it("name only metrics that are served", function()
        local server = world.server({ state = true })
        local served = server:scrape() .. faults.nginx(world.reach(server)):scrape().body
        local names = 0
        for name in system.read(SHARE .. "alerts.yml"):gmatch("ratelimitly_[%l_]+") do
            assert.matches("# TYPE " .. name .. " ", served)
            names = names + 1
        end
        assert.is_true(names >= 10)
    end)
end)
