-- Runs `ratelimitly translate` on an rl-nginx configuration, and nginx on what it wrote.

local nginx = require("support.nginx")
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

local TEMPLATE = [[
load_module modules/ngx_http_ratelimitly_module.so;
pid nginx.pid;
error_log error.log warn;
events {}
http {
    access_log off;
    root {{old}};
    {{temp_paths}}
    add_header X-Verdict $ratelimitly_verdict always;
    {{connection}}
    ratelimitly_policy standard unit=600ms;
    ratelimitly_fail close;
    ratelimitly_zone a bucket=a rate=1r/s;
    ratelimitly_zone b bucket=b rate=2r/s;
    ratelimitly_zone c bucket=c rate=3r/s;
    ratelimitly_tracker t service=t ttl=1s;
    ratelimitly_tracker u service=u ttl=2s;
    ratelimitly_guard g tracker=t threshold=7ms;
    {{http}}
    server {
        listen 127.0.0.1:{{port}};
        {{server}}
    }
}
]]

local Translation = {}
Translation.__index = Translation

local _M = {}

function _M.assert_has(text, part)
    assert(text:find(part, 1, true), ("%q is not in:\n%s"):format(part, text))
end

-- Options: the parts `http`, `server` and `connection`, or a whole `conf`; `files`, by their path
-- from the input's folder, and symbolic `links` likewise;
-- `protocol` and `key`, for the responder; `flags`; `out`. Texts may use
-- {{old}}, {{port}}, {{h2_port}}, {{key}}, {{dns}} and {{ok}}, a content handler.
-- The result has `output`, `code`, `seconds`, and the folders `old` and `out`.
function _M.run(options)
    local base = world.dir()
    local self = setmetatable({ base = base, old = base .. "/old", port = system.free_port() }, Translation)
    self.dns_port, self.h2_port, self.protocol = system.free_port(), system.free_port(), options.protocol
    local values = {
        old = self.old,
        port = self.port,
        h2_port = self.h2_port,
        key = options.key or world.keys.cookie,
        dns = "127.0.0.1:" .. self.dns_port,
        ok = 'content_by_lua_block { ngx.print("ok") }',
    }
    local connection = "ratelimitly_auth_key {{key}}; ratelimitly_dns_srv rl.test; resolver {{dns}} valid=30s;"
    for name, default in pairs({ http = "", server = "", connection = connection }) do
        values[name] = system.fill(options[name] or default, values)
    end
    local files = { ["nginx.conf"] = options.conf or TEMPLATE }
    for name, text in pairs(options.files or {}) do
        files[name] = text
    end
    for name, text in pairs(files) do
        local path = self.old .. "/" .. name
        system.run("mkdir -p " .. system.quote(path:match("(.*)/")))
        system.write(path, system.fill(text, values))
    end

    for name, target in pairs(options.links or {}) do
        local path = self.old .. "/" .. name
        system.run(("mkdir -p %s && ln -s %s %s"):format(path:match("(.*)/"), system.fill(target, values), path))
    end

    -- A name that needs escaping in Lua.
    local out = options.out or 'new "} é'
    self.out = base .. "/" .. out
    local before = self:snapshot()
    local command = "cd %s && ratelimitly translate old/nginx.conf --out %s %s"
    local began = system.now()
    self.output, self.code = system.try(command:format(base, system.quote(out), options.flags or ""))
    self.seconds = system.now() - began
    assert(self:snapshot(self.code == 0 and out) == before, "more changed than a new output:\n" .. self.output)
    assert(not self.output:find(values.key:sub(-30), 1, true), "a message shows the key")
    return self
end

local STOCK = [[
pid nginx.pid;
error_log error.log warn;
events { worker_connections 512; }
http {
    log_format limits '$request_uri $status $limit_req_status $request_time';
    access_log access.log limits;
    root {{old}};
    {{temp_paths}}
    {{http}}
    server {
        listen 127.0.0.1:{{port}};
        {{server}}
    }
}
]]

-- Like `run`, for a configuration that uses limit_req. `peer` is a server or `world.embedded`; without
-- it none is asked.
function _M.run_stock(options, peer)
    peer = peer or { key = world.keys.aes, address = "127.0.0.1:1" }
    options = tablex.deepcopy(options)
    options.conf, options.key, options.files = options.conf or STOCK, peer.key, options.files or {}
    options.files.secret = peer.key
    local flags = peer.key and " --key-file old/secret --server " .. peer.address or ""
    options.flags = options.flags or "--limit-req" .. flags
    local self = _M.run(options)
    if self.code == 0 then
        -- A busy machine must cause no timeouts.
        system.write(
            self.out .. "/ratelimitly.conf",
            self:read("ratelimitly.conf") .. "ratelimitly_policy standard unit=600ms;"
        )
    end
    return self
end

-- Starts the input as it is, on a port of its own.
function Translation:start_input()
    local conf = system.read(self.old .. "/nginx.conf"):gsub("127.0.0.1:" .. self.port, "127.0.0.1:{{port}}")
    return world.nginx({ conf = conf:gsub("127.0.0.1:" .. self.h2_port, "127.0.0.1:{{h2_port}}") })
end

-- Every name and checksum below the base folder, but for the folder `except`.
function Translation:snapshot(except)
    local prune = except and ("-samefile %s -prune -o"):format(system.quote(except)) or ""
    return system.run(("cd %s && find . %s -type f -exec cksum {} + -o -print | sort"):format(self.base, prune))
end

function Translation:read(name)
    return system.read(self.out .. "/" .. name)
end

-- The line of the input's nginx.conf on which `text` first stands, as messages give it.
function Translation:place(text)
    local conf = system.read(self.old .. "/nginx.conf")
    local before = conf:sub(1, (assert(conf:find(text, 1, true), text)))
    return "old/nginx.conf:" .. select(2, before:gsub("\n", "")) + 1
end

-- `case` has the text on whose line the message points, then a part of the message.
function Translation:assert_finding(code, level, case)
    assert(self.code == code, self.output)
    local start = ("%s: %s"):format(level, case[1] and self:place(case[1]) .. ":" or "")
    local at = assert(self.output:find(start, 1, true), start .. " is not in:\n" .. self.output)
    _M.assert_has(self.output:match("[^\n]*", at), case[2])
end

-- Starts a responder, its DNS, and nginx.
function Translation:start()
    assert(self.code == 0, self.output)
    self.responder = world.responder({ protocol = self.protocol })
    world.dns({ port = self.dns_port, servers = { self.responder } })
    return self:start_nginx()
end

-- Its prefix is not the output's folder.
function Translation:start_nginx()
    local prefix = world.dir()
    self.nginx = world.own(nginx.new(prefix, { port = self.port }))
    self.nginx.h2_port = self.h2_port
    os.remove(prefix .. "/ratelimitly-http.conf")
    local command = "env RATELIMITLY_PREFIX=%s scripts/nginx -p %s -c %s -e error.log"
    command = command:format(world.readable_prefix(), prefix, system.quote(self.out .. "/nginx.conf"))
    local process = system.spawn(command, prefix .. "/error.log")
    self.nginx.process = process
    system.await("nginx to start", function()
        assert(process:alive(), process:output())
        return (system.read(prefix .. "/nginx.pid") or "") ~= ""
    end)
    return self
end

-- Makes a request, and sums up its status and what it asked the responder, as "200 [a b g 'label']".
-- Zones are known by their rate.
function Translation:ask(path, headers)
    local seen = {}
    for _, request in ipairs(self.responder:received("request")) do
        seen[request.id] = true
    end
    local summary = { self.nginx:get(path, headers).status }
    for _, request in ipairs(self.responder:received("request")) do
        if not seen[request.id] then
            local words = {}
            for _, resource in ipairs(request.resources) do
                table.insert(words, ({ "a", "b", "c" })[resource.rate] or resource.id)
            end
            for _, guard in ipairs(request.guards) do
                table.insert(words, guard.threshold_ms == 7 and "g" or "?")
            end
            words[#words + 1] = request.label and "'" .. request.label .. "'"
            summary[#summary + 1], seen[request.id] = "[" .. table.concat(words, " ") .. "]", true
        end
    end
    return table.concat(summary, " ")
end

-- The trackers of the reports so far, known by their ttl, once there are `count`.
function Translation:reports(count)
    local names = {}
    for i, report in ipairs(self.responder:received("report", count)) do
        names[i] = ({ [1000] = "t", [2000] = "u" })[report.samples[1].ttl_ms]
    end
    return table.concat(names, " ")
end

return _M
