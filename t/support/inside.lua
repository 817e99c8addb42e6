-- For the specs that run inside nginx: what t/run_inside.lua has started, and ways into a request.

local surroundings = require("support.surroundings")

local _M = { dir = surroundings.dir, dns = surroundings.dns, keys = surroundings.keys }

-- Connection settings that reach a peer, with `changes` laid over them; `ngx.null` removes one.
-- The peers: "server"; "other", which has another key and protocol 1; and "responder".
function _M.settings(peer, changes)
    local settings = {}
    for _, layer in ipairs({ surroundings[peer], changes }) do
        for name, value in pairs(layer) do
            settings[name] = value
            if value == ngx.null then
                settings[name] = nil
            end
        end
    end
    return settings
end

-- Like `settings`, for finding "server" through DNS.
function _M.discovery(name)
    return _M.settings(
        "server",
        { server = ngx.null, dns_srv = name or _M.dns.name, dns_resolver = { _M.dns.address } }
    )
end

local names = 0

-- A bucket or service that no other spec has used.
function _M.fresh_name()
    names = names + 1
    return "name " .. names
end

function _M.await(what, condition)
    local give_up = ngx.now() + 20
    while not condition() do
        assert(ngx.now() < give_up, "gave up waiting for " .. what)
        ngx.sleep(0.005)
    end
end

-- Lets lines that match a Lua pattern pass the check of the error log at the end of the run.
function _M.allow_log(pattern)
    local file = assert(io.open(_M.dir .. "/allowed", "a"))
    file:write(pattern, "\n")
    file:close()
end

local job

-- Every phase of the runner's server calls this.
function _M.visit()
    if job and job.phase == ngx.get_phase() and not job.results then
        job.results = { pcall(job.work) }
    end
end

-- Runs `work` in one phase of a real request, and returns its two results or raises its error.
function _M.during(phase, work, path)
    job = { phase = phase, work = work }
    local tcp = ngx.socket.tcp()
    tcp:settimeout(300000)
    assert(tcp:connect("127.0.0.1", surroundings.port))
    assert(tcp:send("GET " .. (path or "/") .. " HTTP/1.0\r\n\r\n"))
    assert(tcp:receive("*a"))
    tcp:close()
    local results = assert(job.results, "the request had no such phase")
    job = nil
    if not results[1] then
        error(results[2], 0)
    end
    return results[2], results[3]
end

return _M
