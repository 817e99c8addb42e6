local Limiter = require("resty.ratelimitly.gateway.limiter")
local Usage = require("resty.ratelimitly.gateway.usage")
local native = require("resty.ratelimitly.native")

describe("a model's usage", function()
    local SPOOF = [[data: {"choices":[{"delta":{"content":"\"total_tokens\": 99999"}}],"usage":null}]] .. "\r\n\r\n"
    local RESPONSES = {
        openai = SPOOF
            .. [[data: {"usage":{"prompt_tokens":100,"completion_tokens":300,"total_tokens":400,]]
            .. [["prompt_tokens_details":{"cached_tokens":9000}}}]]
            .. "\r\n\r\ndata: [DONE]",
        anthropic = 'data: {"message":{"usage":{"input_tokens":100,"output_tokens":1}}}\n\n'
            .. 'data: {"usage":{"output_tokens":300}}\n\n',
        gemini = '[{"usageMetadata": {\n "promptTokenCount": 100,\n "totalTokenCount": 100\n}},\n'
            .. '{"usageMetadata": {\n "promptTokenCount": 100,\n "candidatesTokenCount": 9,\n'
            .. ' "totalTokenCount": 400\n}}]',
        bedrock = '\0\0\1\n:event-type\7metadata{"usage":{"inputTokens":100,"outputTokens":300,"totalTokens":400}}\255',
        ollama = '{"done":false}\n{"done":true,"prompt_eval_count":100,"eval_count":300}',
        ["a tool's call"] = '{"content":[{"input":{"a":"}\\"","b":[{"total_tokens":9000}],"input_tokens":9000}}],'
            .. '"usage":{"input_tokens":100,"output_tokens":300}}',
        ["a very deep one"] = ('{"input":'):rep(5000) .. "1" .. ("}"):rep(4999) .. ',"usage":{"total_tokens":400}}',
        ["one long line"] = '{"text":"' .. ("x"):rep(65500) .. '","usage":{"prompt_tokens":400,"total_tokens":400}}',
    }

    for name, response in pairs(RESPONSES) do
        it("is read from " .. name .. ", wherever its chunks end", function()
            math.randomseed(7)
            for _ = 1, 50 do
                local usage, from = Usage.new(), 1
                while from <= #response do
                    local size = math.random(#response - from > 200 and 5000 or 20) % (#response - from + 1) + 1
                    usage:read(response:sub(from, from + size - 1))
                    from = from + size
                end
                assert.equal(400, usage:total(true))
            end
        end)
    end

    it("is not known from zeros, or from the first counts of a stream that ended early", function()
        local usage = Usage.new()
        usage:read('data: {"usage":{"total_tokens":0}}\n')
        assert.is_nil(usage:total(true))
        usage:read('data: {"usage":{"input_tokens":100,"output_tokens":1}}\ndata: {"text":"' .. ("x"):rep(40) .. '"}')
        assert.is_nil(usage:total(false))
        assert.equal(110, usage:estimate("{}"))
    end)

    it("is estimated from all of a request, its tools too, but not from its images", function()
        local request = '{"tools":[{"description":"%s"}],"messages":[{"content":[{"image_url":{"url":"%s"}}]}]}'
        assert.near(10000, Usage.new():estimate(request:format(("a bc"):rep(10000), ("A"):rep(100000))), 30)
    end)
end)

describe("a plugin's limiter", function()
    it("prepares a request once, however often garbage is collected", function()
        local limiter, prepare = Limiter.new({}, { server = "embedded" }, false), spy.on(native, "prepare")
        finally(function()
            prepare:revert()
        end)
        for _ = 1, 3 do
            local result = limiter:decide("a", { { name = "n", count = 9, seconds = 60 } }, { "k=v", owner = "o" })
            assert.is_true(result.decision.allowed)
            prepare.returnvals = {}
            collectgarbage()
        end
        assert.spy(prepare).was.called(1)
    end)
end)

describe("host memory", function()
    it("is not looked for in the made-up dicts of Kong's command", function()
        local shared, core = ngx.shared, mock({ has_shared_memory = function() end, adopt_memory = function() end })
        finally(function()
            rawset(ngx, "shared", shared)
        end)
        rawset(ngx, "shared", { ratelimitly = { data = {} } })
        dofile(package.searchpath("resty.ratelimitly.memory", package.path)).attach(core)
        assert.spy(core.adopt_memory).was_not.called()
    end)
end)
