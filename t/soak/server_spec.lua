local ffi = require("ffi")
local inspect = require("support.inspect")
local socket = require("socket")
local system = require("support.system")
local world = require("support.world")

local BUCKETS = 2 ^ 20
local KEY = world.keygen("cookie")

-- The bytes that a key spells in Bech32.
local function payload(key)
    local bits, count, bytes = 0, 0, {}
    for letter in key:match("1(.*)"):gmatch(".") do
        bits, count = bits * 32 + ("qpzry9x8gf2tvdw0s3jn54khce6mua7l"):find(letter) - 1, count + 5
        if count >= 8 then
            count = count - 8
            table.insert(bytes, math.floor(bits / 2 ^ count))
            bits = bits % 2 ^ count
        end
    end
    return string.char(unpack(bytes))
end

local function pack(size, number)
    return ffi.string(ffi.new("uint64_t[1]", number), size)
end

local HEAD = pack(2, 0x4C52) .. pack(2, 40) .. payload(KEY):sub(2, 9)
local MIDDLE = pack(4, 0) .. pack(2, 0x4143) .. pack(2, 36) .. payload(KEY):sub(10, 41)
local PDU = pack(2, 0x5452) .. pack(2, 40) .. pack(4, 60) .. pack(2, 0) .. pack(2, 1)
local RATE = pack(4, 3600000 * 1000) .. pack(4, 5) .. pack(4, 1)

-- Asks for a token of one bucket at a time, so that any stall of the server is some request's wait.
local function client(server)
    local udp, sent = assert(socket.udp4()), 0
    assert(udp:setpeername(server.ip, server.port))
    udp:settimeout(5)
    return function(bucket)
        sent = sent + 1
        -- IDs are hashes, so they come in no order.
        local id = pack(4, bucket * 2654435761 % 2 ^ 32) .. pack(4, bucket) .. pack(8, 0)
        local began = system.now()
        udp:send(HEAD .. pack(8, sent) .. pack(8, 0) .. pack(8, began * 1000) .. MIDDLE .. PDU .. id .. RATE)
        local reply = assert(udp:receive())
        return reply:byte(-8), (system.now() - began) * 1000
    end
end

-- `bucket_of` maps each request's number to a bucket. Returns how many found `expected` tokens used.
local function pass(title, ask, expected, bucket_of)
    local found, longest, over, began = 0, 0, 0, system.now()
    for number = 1, BUCKETS do
        local used, ms = ask(bucket_of and bucket_of(number) or number)
        found, longest, over = found + (used == expected and 1 or 0), math.max(longest, ms), over + (ms > 5 and 1 or 0)
    end
    local text = "        %-32s %6d a second, longest stall %.1f ms, %d over 5 ms"
    print(text:format(title, BUCKETS / (system.now() - began), longest, over))
    return found
end

local function print_memory(server)
    print(("        %-32s %d MB"):format("memory", inspect.resident_kb(server.process.pid) / 1000))
end

describe("the local server with 2^20 buckets,", function()
    after_each(world.clean_up)

    it("without --state, forgets none", function()
        local server = world.server({ key = KEY })
        local ask = client(server)
        pass("one bucket, for the noise", ask, 5, function()
            return 1
        end)
        assert.equal(BUCKETS - 1, pass("filling", ask, 1))
        assert.equal(BUCKETS - 1, pass("charging each again", ask, 2))
        print_memory(server)
    end)

    it("with --state, forgets none at TERM, and at most the last second at kill -9", function()
        local server = world.server({ key = KEY, state = true })
        local ask = client(server)
        assert.equal(BUCKETS, pass("filling", ask, 1))
        assert.equal(BUCKETS, pass("charging each again", ask, 2))
        print_memory(server)
        local began = system.now()
        server:stop()
        server:start()
        local size = system.run("du -m " .. server.state):match("%d+")
        print(("        %-32s %.1f s, with a file of %d MB"):format("restart", system.now() - began, size))

        local times = ffi.new("double[?]", BUCKETS + 1)
        assert.equal(
            BUCKETS,
            pass("charging each after that", ask, 3, function(number)
                times[number] = system.now()
                return number
            end)
        )
        server.process:signal("KILL")
        server:stop()
        server:start()
        local kept = pass("charging each after kill -9", ask, 4)
        local lost_s = times[BUCKETS] - times[math.min(kept + 1, BUCKETS)]
        print(("        %-32s the last %.2f s"):format("kill -9 lost", lost_s))
        assert.is_true(lost_s < 1)
    end)
end)
