local decode_key = require("support.decode_key")
local ffi = require("ffi")
local inspect = require("support.inspect")
local socket = require("socket")
local system = require("support.system")
local world = require("support.world")

local BUCKETS, BATCH = 2 ^ 20, 16
local BATCHES = BUCKETS / BATCH
local KEY = world.keygen("cookie")

local function pack(size, number)
    return ffi.string(ffi.new("uint64_t[1]", number), size)
end

local HEAD = pack(2, 0x4C52) .. pack(2, 40) .. decode_key(KEY).id
local MIDDLE = pack(4, 0) .. pack(2, 0x4143) .. pack(2, 36) .. decode_key(KEY).secret
local PDU = pack(2, 0x5452) .. pack(2, 40) .. pack(4, 250) .. pack(2, 0) .. pack(2, 1)
local RATE = pack(4, 3600000 * 1000) .. pack(4, 5) .. pack(4, 1)

local function request(number, bucket, unix_ms)
    -- IDs are hashes, so they come in no order.
    local id = pack(4, bucket * 2654435761 % 2 ^ 32) .. pack(4, bucket) .. pack(8, 0)
    return HEAD .. pack(8, number) .. pack(8, 0) .. pack(8, unix_ms) .. MIDDLE .. PDU .. id .. RATE
end

local sent = 0

-- Asks for a token of each bucket, or as often of the `only` one. One batch is out at a time, so any
-- stall of the server is some batch's wait. Returns when each batch that found `expected` tokens used
-- was answered.
local function pass(title, server, expected, only)
    local udp, batch = assert(socket.udp4()), {}
    assert(udp:setpeername(server.ip, server.port))
    udp:settimeout(5)
    local times, longest, over, began = {}, 0, 0, system.now()
    for first = 0, BUCKETS - 1, BATCH do
        for i = 1, BATCH do
            sent = sent + 1
            batch[i] = request(sent, only or first + i, system.now() * 1000)
        end
        collectgarbage("stop")
        local asked, as_expected = system.now(), true
        for i = 1, BATCH do
            assert(udp:send(batch[i]))
        end
        for _ = 1, BATCH do
            as_expected = assert(udp:receive()):byte(-8) == expected and as_expected
        end
        local ms = (system.now() - asked) * 1000
        collectgarbage("restart")
        longest, over = math.max(longest, ms), over + (ms > 5 and 1 or 0)
        times[#times + 1] = as_expected and system.now() or nil
    end
    udp:close()
    local text = "        %-32s %6d a second, longest stall %.1f ms, %d over 5 ms"
    print(text:format(title, BUCKETS / (system.now() - began), longest, over))
    return times
end

local function peak_kb(server)
    return tonumber(system.read("/proc/" .. server.process.pid .. "/status"):match("VmHWM:%s*(%d+)"))
end

local function assert_start_takes_no_more(server, running_kb)
    print(("        %-32s %d MB"):format("most memory at the start", peak_kb(server) / 1000))
    assert.is_true(peak_kb(server) <= running_kb)
end

local function print_memory(server)
    print(("        %-32s %d MB"):format("memory", inspect.resident_kb(server.process.pid) / 1000))
end

describe("the local server with 2^20 buckets,", function()
    after_each(world.clean_up)

    it("with --state none, forgets none", function()
        pass("one bucket, for the noise", world.server({ key = KEY }), 5, 1)
        local server = world.server({ key = KEY })
        assert.equal(BATCHES, #pass("filling", server, 1))
        assert.equal(BATCHES, #pass("charging each again", server, 2))
        print_memory(server)
    end)

    it("with a state file, forgets none at TERM, and at most the last second at kill -9", function()
        local server = world.server({ key = KEY, state = true })
        assert.equal(BATCHES, #pass("filling", server, 1))
        assert.equal(BATCHES, #pass("charging each again", server, 2))
        print_memory(server)
        local running_kb, began = inspect.resident_kb(server.process.pid), system.now()
        server:stop()
        server:start()
        local size = system.run("du -m " .. server.state):match("%d+")
        print(("        %-32s %.1f s, with a file of %d MB"):format("restart", system.now() - began, size))
        assert_start_takes_no_more(server, running_kb)

        local charged = pass("charging each after that", server, 3)
        server.process:signal("KILL")
        assert.equal(BATCHES, #charged)
        server:stop()
        server:start()
        assert_start_takes_no_more(server, running_kb)
        local kept = #pass("charging each after kill -9", server, 4)
        local lost_s = charged[BATCHES] - charged[math.max(kept, 1)]
        print(("        %-32s the last %.2f s"):format("kill -9 lost", lost_s))
        assert.is_true(lost_s < 1)
    end)
end)
