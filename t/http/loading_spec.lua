local system = require("support.system")
local world = require("support.world")

local CORE = system.read(system.prefix .. "/lib/lua/5.1/resty/ratelimitly/core.so")
local PROCESSOR_OFFSET, S390 = 18, "\22\0"

describe("a core that cannot be loaded stops nginx with the cause and the way out:", function()
    after_each(world.clean_up)

    local function refusal(core)
        local dir = world.dir()
        system.run("mkdir -p " .. dir .. "/resty/ratelimitly")
        if core then
            system.write(dir .. "/resty/ratelimitly/core.so", core)
        end
        local http = ('lua_package_cpath "%s/?.so";'):format(dir)
        return world.nginx_refusal({ directives = "", http = http })
    end

    it("a missing one", function()
        assert.matches("cannot load the core; add .* to lua_package_cpath.*no file '[^']*core%.so'", refusal(nil))
    end)

    it("one for a newer glibc", function()
        local log = refusal((CORE:gsub("GLIBC_2%.1", "GLIBC_9.1")))
        assert.matches("built for a newer glibc .* install the binary rock.*GLIBC_9%.1", log)
    end)

    it("one whose libgcc is missing", function()
        assert.matches("needs libgcc_s: install", refusal((CORE:gsub("libgcc_s%.so%.1", "libgcc_s.so.9"))))
    end)

    it("one for another processor", function()
        local log = refusal(CORE:sub(1, PROCESSOR_OFFSET) .. S390 .. CORE:sub(PROCESSOR_OFFSET + 3))
        assert.matches("another processor or C library.* build the rock here", log)
    end)
end)
