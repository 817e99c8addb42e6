-- Takes a key apart, with no help from the code under test.
local BECH32 = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"

-- Returns the bytes of the `id` and of the `secret`, for a key of format 1 or 2.
return function(key)
    local bytes, bits, count = {}, 0, 0
    for letter in key:match("1(%w+)$"):gmatch(".") do
        bits, count = bits * 32 + BECH32:find(letter) - 1, count + 5
        if count >= 8 then
            count = count - 8
            table.insert(bytes, math.floor(bits / 2 ^ count))
            bits = bits % 2 ^ count
        end
    end
    local payload = string.char(unpack(bytes))
    return { id = payload:sub(2, 9), secret = payload:sub(10, 41) }
end
