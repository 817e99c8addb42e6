local decode_key = require("support.decode_key")
local faults = require("support.faults")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

describe("a key's secret", function()
    after_each(world.clean_up)

    local function assert_hidden(key, text)
        local secret = decode_key(key).secret:sub(9, 16)
        local hex, decimal = ("%02x"):rep(8):format(secret:byte(1, 8)), table.concat({ secret:byte(1, 8) }, ", ")
        for _, piece in ipairs({ key:sub(30, 40), key:sub(-30, -20), secret, hex, decimal }) do
            assert.is_nil(text:find(piece, 1, true), text)
        end
    end

    for _, auth in ipairs({ "aes", "cookie" }) do
        it("is in no debug line, error or page, under " .. auth, function()
            local server = world.server({ key = world.keygen(auth) })
            local dns = world.dns({ servers = { server }, ttl = 1 })
            local reach = world.reach(server, "standard unit=200ms", dns) .. "ratelimitly_debug on;"
            local nginx = faults.nginx(reach, { log_level = "info" }):allow_log("ratelimitly: ")
            nginx:await_result("/one", "429 limited")
            nginx:get("/user?rate=x")
            server:stop()
            dns:publish({})
            assert.equal("503 unavailable", nginx:result("/one"))
            nginx:await_log("ratelimitly: debug: replayed")
            nginx:await_log("ratelimitly: dns")
            local pages = nginx:get("/status").body .. nginx:get("/metrics").body
            assert_hidden(server.key, nginx:log() .. pages .. server.process:output())
        end)
    end

    it("is in no message about a mistyped or misplaced key", function()
        local key = world.keygen("aes")
        local wrong = key:sub(1, 49) .. (key:sub(50, 50) == "q" and "p" or "q") .. key:sub(51)
        for _, options in ipairs({
            { directives = "ratelimitly_auth_key " .. wrong .. ";" },
            { directives = "ratelimitly_auth_key " .. key:sub(1, 49) .. "-" .. key:sub(51) .. ";" },
            { directives = "ratelimitly_auth_key_file api.key;", files = { ["api.key"] = wrong } },
            { directives = "ratelimitly_auth_key_file " .. key .. ";" },
            { directives = "ratelimitly_auth_key; " .. key .. ";" },
            { directives = "ratelimitly_fail " .. key .. ";" },
            { init = ("rl.configure { auth_key = %q }"):format(wrong) },
            { init = ("rl.configure { [%q] = true }"):format(key) },
            { init = ("rl.configure(%q)"):format(key) },
            { init = ('assert(require("resty.ratelimitly.client").new { auth_key = %q })'):format(wrong) },
        }) do
            local log = world.nginx_refusal(options)
            assert.matches("init_by_lua", log)
            assert_hidden(key, log)
        end
    end)

    it("leaves the heap when a client that read an AES key from a file is closed", function()
        local server = world.server({ key = world.keygen("aes") })
        -- A process that has not changed its user lets its parent read its memory.
        local nginx = faults.nginx(world.reach(world.server()), {
            main = "master_process off;",
            files = { ["api.key"] = server.key },
        })
        local function on_heap(bytes)
            local proc = "/proc/" .. nginx.process.pid
            local from, to = system.read(proc .. "/maps"):match("\n(%x+)%-(%x+) [^\n]*%[heap%]")
            local memory = assert(io.open(proc .. "/mem", "rb"))
            memory:seek("set", tonumber("0x" .. from))
            local heap = memory:read(tonumber("0x" .. to) - tonumber("0x" .. from))
            memory:close()
            return heap:find(bytes, 1, true) ~= nil
        end
        local open = [[
            local client = assert(require("resty.ratelimitly.client").new { %s })
            package.loaded.client = client
            return tostring(assert(client:check { resources = { { bucket = "b", rate = "1r/s" } } }).allowed)
        ]]
        local fields = world.reach_fields(server):gsub('auth_key = "[^"]+"', 'auth_key_file = "api.key"')
        assert.is_true(inspect.run(nginx, open:format(fields)))
        -- The allocator overwrites the first half of what is freed.
        local secret = decode_key(server.key).secret:sub(17)
        assert.same({ true, false }, { on_heap(secret), on_heap(server.key:sub(40, 70)) })
        inspect.run(nginx, "package.loaded.client:close() return 0")
        system.await("the secret to be wiped", function()
            return not on_heap(secret)
        end)
    end)
end)
