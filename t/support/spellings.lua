-- Runs a spec once for each spelling of the configuration. The spec gives it as a table, which is
-- handed to `configure` as it is or written out as directives.

local pretty = require("pl.pretty")
local tablex = require("pl.tablex")
local world = require("support.world")

local DEFINITIONS = { "zone", "tracker", "guard" }

local function word(value, name)
    local text = value == true and "on" or value == false and "off" or tostring(value)
    return '"' .. (name and name .. "=" or "") .. text:gsub('["\\]', "\\%0") .. '"'
end

local function words(fields, name)
    local list = {}
    for key, value in tablex.sort(fields) do
        if key == "guards" then
            table.insert(list, words(value, "guard"))
        elseif key == "kind" then
            table.insert(list, 1, word(value))
        else
            table.insert(list, word(value, type(key) == "string" and key or name))
        end
    end
    return table.concat(list, " ")
end

-- The top level, or the scope of that name.
local function block(config, scope)
    local settings, lines = tablex.copy(scope and config.scopes[scope] or config), {}
    local function take(name)
        local value = settings[name] or {}
        settings[name] = nil
        return tablex.sort(value)
    end
    for _, kind in ipairs(DEFINITIONS) do
        for name, fields in take(kind .. "s") do
            table.insert(lines, ("ratelimitly_%s %s %s;"):format(kind, word(name), words(fields)))
        end
    end
    for name, zones in take("groups") do
        table.insert(lines, ("ratelimitly_group %s %s;"):format(word(name), words(zones, "zone")))
    end
    for _, rule in take("rules") do
        table.insert(lines, ("ratelimitly %s;"):format(words(rule)))
    end
    settings.scopes, settings.inherits = nil, nil
    for name, value in tablex.sort(settings) do
        table.insert(lines, ("ratelimitly_%s %s;"):format(name, type(value) == "table" and words(value) or word(value)))
    end
    for name, child in tablex.sort(config.scopes) do
        if child.inherits == scope then
            table.insert(lines, ("scope %s {\n%s\n}"):format(word(name), block(config, name)))
        end
    end
    return table.concat(lines, "\n")
end

local SPELLINGS = {
    file = function(config)
        return { directives = block(config) }
    end,
    table = function(config)
        local files = { ["config.lua"] = "return " .. pretty.write(config) }
        return { files = files, init = 'rl.configure(dofile("{{dir}}/config.lua"))' }
    end,
}

local _M = {}

-- A scope whose rules are these zones, with other `settings`.
function _M.scope(zones, settings)
    local rules = tablex.imap(function(zone)
        return { zone = zone }
    end, zones)
    return tablex.update({ rules = rules }, settings or {})
end

-- Like busted's `it`. The spec gets `start(peer, config, options)`, which starts an nginx that reaches
-- the peer patiently unless `config` says otherwise; `options` are those of `world.nginx`.
function _M.it(name, spec)
    for spelling, spell in tablex.sort(SPELLINGS) do
        require("busted").it(("%s (%s)"):format(name, spelling), function()
            spec(function(peer, config, options)
                local reach = { auth_key = peer.key, protocol = peer.protocol }
                reach.server = not config.dns_srv and peer.address or nil
                reach.policy = { kind = "standard", unit = "600ms" }
                local nginx = world.nginx(tablex.update(spell(tablex.update(reach, config)), options or {}))
                return nginx:allow_log("ratelimitly: limited", "ratelimitly: shed")
            end)
        end)
    end
end

return _M
