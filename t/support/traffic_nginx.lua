-- Runs inside the nginx of support/traffic.lua: a backend with a pool and a queue, and clients that do not wait
-- for each other.

local semaphore = require("ngx.semaphore")

-- Far more than any client waits for, and fewer than nginx has connections.
local LONGEST_QUEUE = 4000

local _M = {}

local plan, began, pool = {}, 0, nil

local function now()
    ngx.update_time()
    return ngx.now()
end

-- A value is a number, or `{ usual, other, from, until }`.
local function at_present(value)
    if type(value) == "number" then
        return value
    end
    local time = now() - began
    return time >= value[3] and time < value[4] and value[2] or value[1]
end

local function service_time()
    local normal = math.sqrt(-2 * math.log(1 - math.random())) * math.cos(2 * math.pi * math.random())
    return at_present(plan.service) * math.exp(plan.spread * normal - plan.spread ^ 2 / 2)
end

-- It works on for a client that has left. ?cheap skips the pool, ?big has a long body and ?stream an endless one.
function _M.serve()
    ngx.req.read_body()
    local args = ngx.req.get_uri_args()
    if pool:count() < -LONGEST_QUEUE then
        ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE)
    elseif not args.cheap then
        local own = pool
        assert(own:wait(3600))
        ngx.sleep(math.max(math.floor(1000 * service_time() + 0.5), 1) / 1000)
        own:post(1)
    end
    if args.stream then
        ngx.say("data")
        ngx.flush(true)
        ngx.sleep(3600)
    end
    local body = args.big and ("x"):rep(2 ^ 20) or "ok"
    ngx.header["Content-Length"] = #body
    ngx.print(body)
end

local function send(socket, clients)
    local method = clients.upload and "POST" or "GET"
    local length = clients.upload and "Content-Length: 2\r\n" or ""
    socket:send(("%s %s HTTP/1.0\r\nHost: localhost\r\n%s\r\n"):format(method, clients.path, length))
    for _ = 1, clients.upload and (clients.stalls and 1 or 2) or 0 do
        ngx.sleep(clients.upload / 2)
        socket:send("x")
    end
end

local function ask(clients, tally)
    local socket = ngx.socket.tcp()
    assert(socket:connect("127.0.0.1", plan.ports[math.random(#plan.ports)]))
    local start = now()
    send(socket, clients)
    socket:settimeout(1000 * (clients.patience or plan.patience))
    local line = socket:receive()
    if tally and line and line:find("^HTTP/1.1 200") then
        table.insert(tally, now() - start)
    elseif tally and line then
        tally.refused = tally.refused + 1
    end
    if clients.stays then
        ngx.sleep(clients.stays)
    end
    if line and not clients.path:find("stream") then
        socket:receive("*a")
    end
    socket:close()
end

local function offer(clients, tally)
    local threads, due = {}, began
    while true do
        due = due - math.log(1 - math.random()) / at_present(clients.rate)
        if due > began + plan.seconds then
            break
        end
        local pause = due - now()
        if pause >= 0.001 then
            ngx.sleep(pause)
        end
        local is_counted = due >= began + plan.from
        tally.offered = tally.offered + (is_counted and 1 or 0)
        table.insert(threads, ngx.thread.spawn(ask, clients, is_counted and tally))
    end
    for _, thread in ipairs(threads) do
        assert(ngx.thread.wait(thread))
    end
end

-- Prints a line for each kind of clients.
function _M.run(path)
    plan = dofile(path)
    math.randomseed(1)
    began, pool = now(), assert(semaphore.new(plan.pool))
    local threads, tallies = {}, {}
    for i, clients in ipairs(plan.clients) do
        tallies[i] = { offered = 0, refused = 0 }
        threads[i] = ngx.thread.spawn(offer, clients, tallies[i])
    end
    for i, tally in ipairs(tallies) do
        assert(ngx.thread.wait(threads[i]))
        table.sort(tally)
        ngx.say(tally.offered, " ", #tally, " ", tally.refused, " ", tally[math.ceil(0.99 * #tally)] or -1)
    end
end

return _M
