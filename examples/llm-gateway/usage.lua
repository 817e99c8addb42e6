-- Counts the tokens of one response of a chat API as it passes: a JSON document, or a stream of
-- events. It knows the usage as OpenAI's and Anthropic's APIs state it.
--
-- The text is parsed, not searched, because a response may echo the client's own words.

local json = require("cjson.safe")

-- A larger document or event is not kept, and so states nothing.
local MOST_BYTES = 16 * 2 ^ 20
local PARTS = {
    "input_tokens",
    "output_tokens",
    "prompt_tokens",
    "completion_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
}

local Usage = {}
Usage.__index = Usage

function Usage.new()
    return setmetatable({ stated = {}, pieces = {}, bytes = 0 }, Usage)
end

local function member(object, name)
    return type(object) == "table" and object[name] or nil
end

function Usage:keep(piece)
    self.bytes = self.bytes + #piece
    if self.bytes <= MOST_BYTES then
        table.insert(self.pieces, piece)
    end
end

-- Reads what has been kept: a whole document, or one line of a stream.
function Usage:read()
    local text = table.concat(self.pieces)
    self.pieces, self.bytes = {}, 0
    if self.is_stream then
        text = text:match("^data:(.*)") or ""
    end
    -- cjson refuses half of a surrogate pair, which a model can well write.
    local object = text:find('"usage"', 1, true) and json.decode((text:gsub("\\u[dD]", "\\u0")))
    local usage = member(member(object, "response"), "usage")
        or member(member(object, "message"), "usage")
        or member(object, "usage")
    -- A stream may state its input first and its output last.
    for name, count in pairs(type(usage) == "table" and usage or {}) do
        self.stated[name] = tonumber(count) or self.stated[name]
    end
end

function Usage:feed(chunk, is_last)
    if self.is_stream == nil and chunk:find("%S") then
        self.is_stream = not chunk:find("^%s*{")
    end
    if self.is_stream then
        for piece, line_end in chunk:gmatch("([^\r\n]*)([\r\n]*)") do
            self:keep(piece)
            if line_end ~= "" then
                self:read()
            end
        end
    else
        self:keep(chunk)
    end
    if is_last then
        self:read()
    end
end

-- The tokens that the response has stated so far, or nil.
function Usage:total()
    local sum
    for _, name in ipairs(PARTS) do
        sum = self.stated[name] and (sum or 0) + self.stated[name] or sum
    end
    return self.stated.total_tokens or sum
end

return Usage
