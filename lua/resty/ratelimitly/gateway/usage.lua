-- The tokens that a language model's response says it used, read as the response passes.
--
-- Every provider states them as members of some JSON, whole or in a stream's events, so their names
-- are all that differs. A model's own words cannot pass for one, because their quotes are escaped.
-- The arguments of its tools are not, so they are passed over.

local gmatch = ngx.re.gmatch

-- By OpenAI, Anthropic and Cohere, Gemini, Bedrock, and Ollama.
local KINDS = {
    prompt_tokens = "input",
    completion_tokens = "output",
    total_tokens = "total",
    input_tokens = "input",
    output_tokens = "output",
    promptTokenCount = "input",
    candidatesTokenCount = "output",
    totalTokenCount = "total",
    inputTokens = "input",
    outputTokens = "output",
    totalTokens = "total",
    prompt_eval_count = "input",
    eval_count = "output",
}

-- The depth is bounded, because recursion would let a response overflow PCRE's stack and so hide its usage.
local OBJECT = "(*FAIL)"
for _ = 1, 8 do
    OBJECT = [[\{(?:[^{}"]++|"(?:[^"\\]++|\\.)*+"|]] .. OBJECT .. [[)*+\}]]
end
local ARGUMENTS = [["(?:input|args|arguments)"\s*:\s*]] .. OBJECT
local COUNT = ARGUMENTS .. [[(*SKIP)(*FAIL)|"(\w+(?:okens|ount))"\s*:\s*(\d+)]]
local TEXT = [["(?:text|content|delta|arguments|partial_json|thinking|reasoning|reasoning_content)"]]
    .. [[\s*:\s*"((?:[^"\\]++|\\.)*+)"]]
-- An image, a sound or a file in a request. Its tokens have nothing to do with its bytes.
local ATTACHMENT = [["(?:url|image_url|data|file_data|bytes)"\s*:\s*"([^"\s]++)"]]

local BYTES_IN_A_TOKEN = 4
-- Of a longer line, only enough to hold a count is kept for the next chunk.
local LONGEST_LINE, LONGEST_COUNT = 65536, 64

---@class ratelimitly.gateway.Usage
---@field private stated { input: integer?, output: integer?, total: integer? } the most of each, as streams repeat them
---@field private text_bytes integer
---@field private rest string of a line that has not ended
local Usage = {}
Usage.__index = Usage

---@param json string
---@param pattern string
---@return integer bytes that it captures
local function bytes_in(json, pattern)
    local bytes = 0
    for match in assert(gmatch(json, pattern, "jo")) do
        bytes = bytes + #match[1]
    end
    return bytes
end

---@return ratelimitly.gateway.Usage
function Usage.new()
    return setmetatable({ stated = {}, text_bytes = 0, rest = "" }, Usage)
end

---@private
---@param json string
function Usage:scan(json)
    for match in assert(gmatch(json, COUNT, "jo")) do
        local kind, count = KINDS[match[1]], tonumber(match[2])
        -- Some providers say 0 until they know.
        if kind and count > (self.stated[kind] or 0) then
            self.stated[kind] = count
        end
    end
    self.text_bytes = self.text_bytes + bytes_in(json, TEXT)
end

---@param chunk string the next bytes of the response
function Usage:read(chunk)
    local bytes = self.rest .. chunk
    local line_end = chunk:match("^.*()\n")
    if line_end then
        self.rest = chunk:sub(line_end + 1)
        self:scan(bytes:sub(1, #bytes - #self.rest))
    elseif #bytes > LONGEST_LINE then
        self.rest = bytes:sub(-LONGEST_COUNT)
        self:scan(bytes)
    else
        self.rest = bytes
    end
end

---Call it when no more will come.
---@param is_whole boolean whether the response reached its end. Counts with no total may be only its first.
---@return integer? tokens absent if it has not stated them
function Usage:total(is_whole)
    self:read("\n")
    local stated = self.stated
    if stated.total or is_whole and next(stated) then
        return math.max(stated.total or 0, (stated.input or 0) + (stated.output or 0))
    end
end

---For a stream that has no `total`, which its client can bring about.
---@param request string its JSON
---@return integer tokens
function Usage:estimate(request)
    local input = self.stated.input or math.ceil((#request - bytes_in(request, ATTACHMENT)) / BYTES_IN_A_TOKEN)
    return input + math.max(self.stated.output or 0, math.ceil(self.text_bytes / BYTES_IN_A_TOKEN))
end

return Usage
