local system = require("support.system")
local world = require("support.world")

local NAME = "lua-resty-ratelimitly"
local VERSION = system.read("Cargo.toml"):match('\nversion = "(.-)"')
-- The builds from source are to show that nothing is missing, so they need not be optimized.
local QUICK_BUILD = "CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_TARGET_DIR="

describe("a package, installed into an empty tree,", function()
    local scratch

    lazy_setup(function()
        scratch = system.run("mktemp -d"):match("%S+")
        system.run(("make rock ROCKS=%s/rocks"):format(scratch))
    end)

    lazy_teardown(function()
        system.run("rm -rf " .. scratch)
    end)

    after_each(world.clean_up)

    local function installs_and_limits(package, env)
        local tree = world.dir()
        local install = "cd %s && %s luarocks --lua-version 5.1 --tree %s install %s"
        system.run(install:format(tree, env or QUICK_BUILD .. scratch .. "/target", tree, package))
        assert.equal("ratelimitly " .. VERSION .. "\n", system.run(tree .. "/bin/ratelimitly --version"))
        for _, plugin in ipairs({ "kong/plugins/ratelimitly/handler.lua", "apisix/plugins/ratelimitly.lua" }) do
            assert.equal(system.read("lua/" .. plugin), system.read(tree .. "/share/lua/5.1/" .. plugin))
        end

        local rock_dir = system.run(("luarocks --lua-version 5.1 --tree %s show --rock-dir %s"):format(tree, NAME))
        local nginx = world.nginx({
            env = "RATELIMITLY_PREFIX=" .. tree,
            snippet = ("include %s/conf/ratelimitly-http.conf;"):format(rock_dir:match("%S+")),
            directives = world.reach(world.server())
                .. "ratelimitly_zone all bucket=all rate=2r/h; scope api { ratelimitly zone=all; }",
            server = [[
                location /api { access_by_lua_block { rl.access("api") } content_by_lua_block { ngx.say("ok") } }
                location /about { content_by_lua_block { ngx.print(rl._VERSION, debug.getinfo(rl.access).source) } }
            ]],
        })
        nginx:allow_log("ratelimitly: limited")
        assert.same({ ["200 allowed"] = 2, ["429 limited"] = 1 }, (nginx:tally("/api", 3)))
        assert.equal(VERSION .. "@" .. tree .. "/share/lua/5.1/resty/ratelimitly.lua", nginx:get("/about").body)
    end

    it("limits requests: the binary rock, with no Rust to be found", function()
        local broken = world.dir()
        system.run(("ln -s /bin/false %s/cargo && ln -s /bin/false %s/rustc"):format(broken, broken))
        installs_and_limits(
            ("%s/rocks/%s-%s-1.linux-*.rock"):format(scratch, NAME, VERSION),
            "PATH=" .. broken .. ":$PATH"
        )
    end)

    it("needs no glibc past 2.17: the binary rock", function()
        local dir = world.dir()
        system.run(("unzip -q %s/rocks/*.linux-*.rock -d %s"):format(scratch, dir))
        for _, file in ipairs({ "lib/resty/ratelimitly/core.so", "bin/ratelimitly" }) do
            local newest = 0
            for version in system.run(("readelf --version-info %s/%s"):format(dir, file)):gmatch("GLIBC_([%w._]+)") do
                newest = math.max(newest, (assert(tonumber(version:match("^2%.(%d+)")), version)))
            end
            assert.is_true(newest > 0 and newest <= 17, file .. " needs glibc 2." .. newest)
        end
    end)

    it("is in the format that LuaRocks 2 reads", function()
        for _, rock in ipairs({ "src", "linux-*" }) do
            local rockspec = system.run(("unzip -p %s/rocks/*.%s.rock '*.rockspec'"):format(scratch, rock))
            assert.equal("1.0", rockspec:match('rockspec_format = "(.-)"'))
        end
    end)

    it("limits requests: the source rock #compiles", function()
        installs_and_limits(("%s/rocks/%s-%s-1.src.rock"):format(scratch, NAME, VERSION))
    end)

    it("names a missing compiler, and runs no package manager: the source rock", function()
        local dir = world.dir()
        system.run(
            ("cd %s && mkdir bin && ln -s /usr/bin/* bin && rm -f bin/cc bin/cargo bin/apt* bin/sudo"):format(dir)
        )
        for _, name in ipairs({ "apt-get", "sudo", "cargo" }) do
            system.run("chmod +x " .. system.write(dir .. "/bin/" .. name, "#!/bin/sh\ntouch " .. dir .. "/ran\n"))
        end
        local install =
            "cd %s && PATH=$PWD/bin luarocks --lua-dir /usr --lua-version 5.1 --tree tree install %s/rocks/*.src.rock"
        local output, code = system.try(install:format(dir, scratch))
        assert.matches("A C compiler is needed", output)
        assert.same({ 1 }, { code, system.read(dir .. "/ran") })
    end)

    it("limits requests: the development rockspec, from a git URL #compiles", function()
        local dir = world.dir()
        local repository = ("%s/%s-%s"):format(dir, NAME, VERSION)
        system.run(("tar -xzf %s/rocks/*.tar.gz -C %s"):format(scratch, dir))
        local commit = "git -c user.name=test -c user.email=test@localhost commit -qm test"
        system.run(("cd %s && git init -q && git add . && %s"):format(repository, commit))
        system.run(("make rockspec GIT_URL=file://%s ROCKS=%s"):format(repository, dir))
        installs_and_limits(("%s/%s-scm-1.rockspec"):format(dir, NAME))
    end)
end)
