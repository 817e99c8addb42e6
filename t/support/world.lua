-- Starts things for a spec, and stops them after it. In a spec file:
--   local world = require("support.world")
--   after_each(world.clean_up)

local nginx = require("support.nginx")
local peers = require("support.peers")
local system = require("support.system")

local _M = {}

-- Synthetic keys of t/vectors.json, all with the ID 4242 and a 2 s horizon.
_M.keys = {
    aes = "rl-aes1qxfpqqqqqqqqqqqqqypqxpq9qcrsszg2pvxq6rs0zqg3yyc5z5tpwxqergd3c8g7ragtzsh79fgqa4",
    -- A buffer of 32.
    cookie = "rl-cookie1qxfpqqqqqqqqqqqqqypqxpq9qcrsszg2pvxq6rs0zqg3yyc5z5tpwxqergd3c8g7ragtzsh74flhe0",
    -- Windows of at most a minute.
    minute = "rl-aes1q2fpqqqqqqqqqqqqqypqxpq9qcrsszg2pvxq6rs0zqg3yyc5z5tpwxqergd3c8g7ragtzs3ksucg8n",
}

-- Takes the place of a server.
_M.embedded = { address = "embedded" }

function _M.keygen(auth)
    return system.run("ratelimitly keygen --auth " .. (auth or "aes")):match("rl%-%w+")
end

local started, dirs = {}, {}

-- Has `thing:stop()` called after the spec.
function _M.own(thing)
    table.insert(started, thing)
    return thing
end

-- A fresh folder that nginx's workers may read.
function _M.dir()
    table.insert(dirs, system.run("dir=$(mktemp -d) && chmod 755 $dir && printf %s $dir"))
    return dirs[#dirs]
end

local function with_key(options, key)
    return setmetatable({ key = options and options.key or key }, { __index = options })
end

function _M.server(options)
    return _M.own(peers.server(_M.dir(), with_key(options, _M.keys.aes)))
end

function _M.responder(options)
    return _M.own(peers.responder(_M.dir(), with_key(options, _M.keys.cookie)))
end

function _M.relay(peer, round_trip_ms, kind)
    return _M.own(peers.relay(_M.dir(), peer, round_trip_ms, kind))
end

function _M.redis(options)
    return _M.own(peers.redis(_M.dir(), options or {}))
end

function _M.dns(options)
    return _M.own(peers.dns(_M.dir(), options or {}))
end

-- A command in the background, with its output at `:output()`.
function _M.spawn(command)
    return _M.own(system.spawn(command, _M.dir() .. "/output"))
end

-- The directives that reach a server or responder, directly or through `dns`. The policy is
-- patient unless told, so that a busy machine causes no timeouts.
function _M.reach(peer, policy, dns)
    if peer == _M.embedded then
        return "ratelimitly_server embedded;\n"
    end
    local route = dns and ("ratelimitly_dns_srv %s; ratelimitly_dns_resolver %s;"):format(dns.name, dns.address)
        or ("ratelimitly_server %s;"):format(peer.address)
    local text = "ratelimitly_auth_key %s; ratelimitly_protocol %d; ratelimitly_policy %s; %s\n"
    return text:format(peer.key, peer.protocol, policy or "standard unit=600ms", route)
end

-- Like `reach`, as the fields of a table.
function _M.reach_fields(peer)
    if peer == _M.embedded then
        return 'server = "embedded",'
    end
    local text = 'auth_key = "%s", protocol = %d, policy = { unit = "600ms" }, server = "%s",'
    return text:format(peer.key, peer.protocol, peer.address)
end

-- A copy of the installed project. A worker may load modules itself, and under root it is `nobody`,
-- who may not read the checkout.
function _M.readable_prefix()
    local prefix = _M.dir()
    system.run(("cd %s && cp -r lib share %s && chmod -R a+rX %s"):format(system.quote(system.prefix), prefix, prefix))
    return prefix
end

-- Starts nginx; support/nginx.lua lists the options.
function _M.nginx(options)
    local instance = _M.own(nginx.new(options.dir or _M.dir(), options))
    assert(instance:try_start(_M.readable_prefix()), instance:log())
    return instance
end

-- Returns the log of an nginx that must refuse to start.
function _M.nginx_refusal(options)
    local instance = _M.own(nginx.new(_M.dir(), options)):allow_log(".")
    assert(not instance:try_start(system.prefix), "nginx started")
    return instance:log()
end

-- Stops everything, newest first, and then raises the first fault that came up.
function _M.clean_up()
    local fault
    while #started > 0 do
        local thing = table.remove(started)
        local stopped, err = pcall(thing.stop, thing)
        fault = fault or not stopped and err
    end
    while #dirs > 0 do
        system.run("rm -rf " .. system.quote(table.remove(dirs)))
    end
    if fault then
        error(fault, 0)
    end
end

return _M
