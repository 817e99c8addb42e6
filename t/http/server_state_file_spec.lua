-- What other programs do to the state file, and what may be found in its place.
local faults = require("support.faults")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

local function charge(server, user, count)
    local results = faults.nginx(world.reach(server)):tally("/user?rate=10&user=" .. user, count)
    assert.same({ ["200 allowed"] = count }, results)
end

local function in_folder(server, command)
    return system.run(("cd %s && %s"):format(server.dir, command))
end

local function stopped_server()
    local server = world.server({ state = true })
    server:stop()
    return server
end

local function refusal(server, limits)
    local output, code = system.try(("%s timeout -k 1 10 %s"):format(limits or "", server:command()))
    assert.equal(1, code, output)
    return output
end

describe("the state file", function()
    after_each(world.clean_up)

    -- A server whose file alone holds ann's count, beside a backup from before that.
    local function restarted_server()
        local server = stopped_server()
        in_folder(server, "cp state backup")
        server:start()
        charge(server, "ann", 3)
        server:stop()
        server:start()
        return server
    end

    local function assert_counts_outlast_a_restart(server)
        server:stop()
        assert.matches("state: every count was written to a new", server.process:output())
        server:start()
        assert.same({ 3, 4 }, { server:used("user=ann", "10r/h"), server:used("user=bob", "10r/h") })
        assert.equal("600\n", in_folder(server, "stat -c %a state"))
    end

    for command, cause in pairs({
        ["cp backup state"] = "wrote over",
        [": > state"] = "wrote over",
        ["mv backup state"] = "removed or replaced",
        ["rm state state.lock"] = "removed or replaced",
        ["ln -s loop loop && ln -sf loop state"] = "Too many levels of symbolic links",
    }) do
        it(("fails to save after `%s`, and loses nothing at TERM"):format(command), function()
            local server = restarted_server()
            in_folder(server, command)
            local theirs = system.read(server.state)
            server:await_log("state: saves failed [^\n]*" .. cause)
            assert.is_true(server:metric("save_failures_total") > 0)
            charge(server, "bob", 4)
            assert_counts_outlast_a_restart(server)
            assert.is_true(system.read(server.state .. ".displaced") == theirs)
        end)
    end

    it("loses nothing at TERM if its folder was removed", function()
        local server, kept = restarted_server(), world.dir()
        charge(server, "bob", 4)
        system.run(("mv %s %s/folder"):format(server.dir, kept))
        server.process:signal("TERM")
        system.await("the server to end", function()
            return not server.process:alive()
        end)
        system.run(("rm %s/folder/state* && cp -a %s/folder/. %s"):format(kept, kept, server.dir))
        assert_counts_outlast_a_restart(server)
    end)

    it("loses nothing at TERM if it was damaged past its header", function()
        local server = restarted_server()
        charge(server, "bob", 4)
        system.await("the save", function()
            return server:metric("save_age_seconds") > 0.6
        end)
        inspect.freeze(server.process.pid)
        local size = #system.read(server.state)
        in_folder(server, ("dd if=/dev/zero of=state bs=4096 seek=1 count=%d conv=notrunc"):format(size / 4096 - 1))
        assert_counts_outlast_a_restart(server)
    end)

    it("is not taken back at TERM from a server that has made it anew", function()
        local first = world.server({ state = true })
        in_folder(first, "rm state state.lock")
        local second = world.server({ state = first.state })
        charge(second, "ann", 3)
        first:stop()
        assert.matches("the last save failed: another server is using it", first.process:output())
        second:stop()
        second:start()
        assert.equal(3, second:used("user=ann", "10r/h"))
    end)

    it("is private, whatever was left at the name under which it is made", function()
        for _, leftover in ipairs({ "install -m 666 note state.new", "ln -s note state.new" }) do
            local server = stopped_server()
            in_folder(server, "rm state && echo kept > note && " .. leftover)
            server:start()
            assert.equal("600 regular file\nkept\n", in_folder(server, "stat -c '%a %F' state && cat note"))
        end
    end)

    it("is refused without being read whole if it is a gigabyte of something else", function()
        local server = stopped_server()
        in_folder(server, "echo junk > state && truncate -s 1G state")
        assert.matches("or no state file", refusal(server, "prlimit --data=200000000"))
    end)

    it("is refused with the true cause if it is in another of redb's formats", function()
        local server = stopped_server()
        local good = system.read(server.state)
        for _, version in ipairs({ "\2", "\4" }) do
            system.write(server.state, good:sub(1, 64) .. version .. good:sub(66, 192) .. version .. good:sub(194))
            assert.matches("another of redb's file formats %([^)]*" .. version:byte() .. "%)", refusal(server))
        end
    end)

    it("is refused at once if it is a pipe or a folder", function()
        for _, make in ipairs({ "mkfifo", "mkdir" }) do
            local server = stopped_server()
            in_folder(server, "rm state && " .. make .. " state")
            assert.matches("it is not a regular file", refusal(server))
        end
    end)
end)
