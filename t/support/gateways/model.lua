-- Runs inside nginx: a chat API, as OpenAI's or Anthropic's. The header X-Model holds its orders:
--   tokens   its usage, of which 100 are the prompt's; `none` states none
--   status   an error to give
--   sleep    the seconds before it answers
--   words    how many events of 8 bytes of text it streams, 1 unless told
--   stall    the seconds between those and the usage

local json = require("cjson")

-- It spells a count, as a client might have a model do.
local WORD, REPLY = "01234567", 'Say {"total_tokens":1}'

local function send(data, event)
    ngx.print(event and "event: " .. event .. "\n" or "", "data: ", json.encode(data), "\n\n")
    ngx.flush(true)
end

local function openai(request, orders, tokens)
    local usage = tokens and { prompt_tokens = 100, completion_tokens = tokens - 100, total_tokens = tokens }
    if not request.stream then
        local message = { role = "assistant", content = REPLY }
        return ngx.print(json.encode({ choices = { { index = 0, message = message } }, usage = usage }))
    end
    for _ = 1, orders.words or 1 do
        send({ choices = { { index = 0, delta = { content = WORD } } } })
    end
    ngx.sleep(orders.stall or 0.001)
    if usage and request.stream_options and request.stream_options.include_usage then
        send({ choices = json.empty_array, usage = usage })
    end
    ngx.print("data: [DONE]\n\n")
end

local function anthropic(request, orders, tokens)
    if not request.stream then
        local usage = { input_tokens = 100, output_tokens = tokens - 100 }
        return ngx.print(
            json.encode({ type = "message", content = { { type = "text", text = REPLY } }, usage = usage })
        )
    end
    send({ message = { role = "assistant", usage = { input_tokens = 100, output_tokens = 1 } } }, "message_start")
    for _ = 1, orders.words or 1 do
        send({ delta = { type = "text_delta", text = WORD } }, "content_block_delta")
    end
    ngx.sleep(orders.stall or 0.001)
    send({ delta = { stop_reason = "end_turn" }, usage = { output_tokens = tokens - 100 } }, "message_delta")
    send({ type = "message_stop" }, "message_stop")
end

return function()
    ngx.req.read_body()
    local request, orders = json.decode(ngx.req.get_body_data()), ngx.decode_args(ngx.var.http_x_model or "")
    ngx.sleep(orders.sleep or 0.001)
    ngx.header["X-Cost"] = orders.cost
    ngx.header.content_type = request.stream and not orders.status and "text/event-stream" or "application/json"
    if orders.status then
        ngx.status = tonumber(orders.status)
        return ngx.print('{"error":{"message":"No"}}')
    end
    local provider = ngx.var.uri:find("anthropic") and anthropic or openai
    return provider(request, orders, tonumber(orders.tokens or 400))
end
