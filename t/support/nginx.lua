-- A real nginx, running the installed copy of the project.

local cjson = require("cjson")
local http = require("support.http")
local system = require("support.system")

local TEMPLATE = [[
worker_processes {{workers}};
worker_rlimit_nofile 4096;
pid nginx.pid;
error_log error.log {{log_level}};
{{main}}
events { worker_connections 2048; }
http {
    access_log off;
    keepalive_requests 100000000;
    root {{dir}};
    {{temp_paths}}
    {{snippet}}
    init_by_lua_block {
        rl = require("resty.ratelimitly")
        {{init}}
    }
    init_worker_by_lua_block { {{init_worker}} }
    log_by_lua_block { rl.log() }
    {{http}}
    server {
        listen 127.0.0.1:{{port}} {{listen}};
        listen 127.0.0.1:{{h2_port}} http2 {{listen}};
        {{headers}}
        location = /metrics { access_by_lua_block { return } content_by_lua_block { rl.metrics() } }
        location = /status { access_by_lua_block { return } content_by_lua_block { rl.status() } }
        location = /top { access_by_lua_block { return } content_by_lua_block { rl.top() } }
        {{server}}
    }
}
]]

-- /NAME and all below it are served under the scope NAME.
local BY_NAME = [[
    location ~ ^/(?<scope>\w+) {
        access_by_lua_block { rl.access(ngx.var.scope) }
        content_by_lua_block { ngx.print("ok") }
    }
]]

local DEFAULTS = {
    workers = 1,
    log_level = "warn",
    main = "",
    snippet = "include ratelimitly-http.conf;",
    init = 'rl.configure("ratelimitly.conf")',
    init_worker = "rl.init_worker()",
    http = "",
    -- Spreads connections over the workers.
    listen = "reuseport",
    headers = [[
        add_header X-Outcome $ratelimitly_outcome always;
        add_header X-Verdict $ratelimitly_verdict always;
        add_header X-Worker $pid always;
    ]],
    server = BY_NAME,
}

-- Lines that say nothing about this project.
local HARMLESS = { 'the "listen ... http2" directive is deprecated', "setrlimit%(RLIMIT_NOFILE" }

local Nginx = {}
Nginx.__index = Nginx

local _M = { BY_NAME = BY_NAME, methods = Nginx }

-- Writes the files and starts nothing. Options, each a template that may use {{dir}}, {{port}},
-- {{h2_port}} and the members of `values`:
--   directives   the text of ratelimitly.conf
--   files        other files, by name
--   conf         a whole nginx.conf; or else any of the parts in DEFAULTS
-- `env` is put before the command.
function _M.new(dir, options)
    local self = setmetatable({ dir = dir, options = {}, expected = { unpack(HARMLESS) } }, Nginx)
    self.port, self.h2_port = options.port or system.free_port(), system.free_port()
    system.write(
        dir .. "/ratelimitly-http.conf",
        system.read(system.prefix .. "/share/ratelimitly/ratelimitly-http.conf")
    )
    self:configure(options)
    return self
end

-- Rewrites the files with some options changed.
function Nginx:configure(changes)
    local options = self.options
    for name, value in pairs(changes) do
        options[name] = value
    end
    local values = setmetatable(
        { dir = self.dir, port = self.port, h2_port = self.h2_port },
        { __index = options.values }
    )
    local parts = setmetatable({}, { __index = values })
    for name, default in pairs(DEFAULTS) do
        parts[name] = system.fill(tostring(options[name] or default), values)
    end
    system.write(self.dir .. "/nginx.conf", system.fill(options.conf or TEMPLATE, options.conf and values or parts))
    if options.directives then
        system.write(self.dir .. "/ratelimitly.conf", system.fill(options.directives, values))
    end
    for name, text in pairs(options.files or {}) do
        system.write(self.dir .. "/" .. name, system.fill(text, values))
    end
end

-- Returns true once it serves, or false if it has exited.
function Nginx:try_start(prefix)
    local env = ("RATELIMITLY_PREFIX=%s %s"):format(system.quote(prefix), self.options.env or "")
    local command = ("env %s scripts/nginx -p %s -c nginx.conf -e error.log"):format(env, self.dir)
    self.process = system.spawn(command, self.dir .. "/error.log")
    return "up"
        == system.await("nginx to start", function()
            -- The pid file comes after init_by_lua and after the sockets are listening.
            local up = (system.read(self.dir .. "/nginx.pid") or "") ~= ""
            return up and "up" or not self.process:alive()
        end)
end

function Nginx:url(path)
    return "http://127.0.0.1:" .. self.port .. path
end

function Nginx:connect(from)
    return assert(http.connect(self.port, from))
end

-- One request on a connection of its own. The response also has `outcome` and `verdict`.
function Nginx:get(path, headers, from)
    local connection = self:connect(from)
    local response = connection:get(path, headers)
    connection:close()
    response.outcome, response.verdict = response.headers["x-outcome"], response.headers["x-verdict"]
    return response
end

-- One request, summed up as "429 limited".
function Nginx:result(path, headers, from)
    return http.result(self:get(path, headers, from))
end

-- Sends `count` requests over several connections at once; `path` may be a function of their number.
-- Returns how often each result came, and how many requests each worker served.
function Nginx:tally(path, count, connections)
    local pool, results, workers = {}, {}, {}
    for i = 1, connections or 1 do
        pool[i] = self:connect()
    end
    for sent = 0, count - 1, #pool do
        local round = math.min(#pool, count - sent)
        for i = 1, round do
            pool[i]:send(type(path) == "function" and path(sent + i) or path)
        end
        for i = 1, round do
            local response = pool[i]:receive()
            local result = http.result(response)
            local worker = response.headers["x-worker"] or "unknown"
            results[result], workers[worker] = (results[result] or 0) + 1, (workers[worker] or 0) + 1
        end
    end
    for _, connection in ipairs(pool) do
        connection:close()
    end
    return results, workers
end

-- Repeats a request until it has the given result.
function Nginx:await_result(path, result, seconds)
    system.await(path .. " to give " .. result, function()
        return self:result(path) == result
    end, seconds)
end

function Nginx:scrape(page)
    return self:get("/" .. (page or "metrics"))
end

-- Each zone's busiest buckets, as "ip=127.0.0.1 REQUESTS REFUSED"; and the JSON's own lists.
function Nginx:top()
    local zones, lines = cjson.decode(self:scrape("top").body).zones, {}
    for name, list in pairs(zones) do
        lines[name] = {}
        for i, busy in ipairs(list) do
            lines[name][i] = ("%s %d %d"):format(busy.bucket, busy.requests, busy.refused)
        end
    end
    return lines, zones
end

-- The value of one series of the metrics, or nil.
function Nginx:metric(series)
    return http.metric(self:scrape().body, series)
end

function Nginx:await_metric(series, value)
    system.await(series .. " to be " .. value, function()
        return self:metric(series) == value
    end)
end

-- The pids of the master's children, draining workers included.
function Nginx:workers()
    local pids = {}
    for _, pid in ipairs(system.children(self.process.pid)) do
        pids[#pids + 1] = system.alive(pid) and pid or nil
    end
    return pids
end

-- Reloads, with some options changed, and waits until the old workers are gone.
function Nginx:reload(changes)
    self:configure(changes or {})
    self:get("/status")
    local old = self:workers()
    self.process:signal("HUP")
    system.await_exit(old)
end

function Nginx:log()
    return system.read(self.dir .. "/error.log") or ""
end

-- The log's lines that match a Lua pattern.
function Nginx:log_lines(pattern)
    local lines = {}
    for line in self:log():gmatch("[^\n]+") do
        lines[#lines + 1] = line:find(pattern) and line or nil
    end
    return lines
end

-- Lets lines that match these Lua patterns pass the check at the end of the spec.
function Nginx:allow_log(...)
    for _, pattern in ipairs({ ... }) do
        table.insert(self.expected, pattern)
    end
    return self
end

-- Waits for a line that matches, allows it, and returns it.
function Nginx:await_log(pattern, seconds)
    self:allow_log(pattern)
    local found, line = pcall(system.await, "a log line", function()
        return self:log_lines(pattern)[1]
    end, seconds)
    return assert(found and line, ("no line matches %s in:\n%s"):format(pattern, self:log()))
end

-- Stops nginx, and fails if it logged a warning or worse that the spec did not expect.
function Nginx:stop()
    if self.process then
        self.process:stop()
    end
    for line in self:log():gmatch("[^\n]+") do
        local level = line:match("^%S+ %S+ %[(%a+)%]") or line:match("^nginx: %[(%a+)%]") or line:match("panicked")
        local expected = not level or level == "info" or level == "notice" or level == "debug"
        for _, pattern in ipairs(self.expected) do
            expected = expected or line:find(pattern)
        end
        assert(expected, "unexpected in the error log: " .. line)
    end
end

return _M
