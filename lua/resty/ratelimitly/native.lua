-- Loads the Rust core, and refuses one of another version.

-- `make install` fills this in from Cargo.toml.
local VERSION = "@VERSION@"

---@param err string what `require` raised
---@return string
local function advice(err)
    if err:find("module 'resty.ratelimitly.core' not found", 1, true) then
        return "add the lib/lua/5.1/?.so of the rock's tree to lua_package_cpath, and let nginx's user read it"
    elseif err:find("libgcc_s", 1, true) then
        return "core.so needs libgcc_s: install your system's package of it"
    elseif err:find("GLIBC_", 1, true) then
        return "core.so was built for a newer glibc than this system's: install the binary rock, or build the rock here"
    end
    return "core.so is damaged, or was built for another processor or C library, as a binary rock is on Alpine: "
        .. "build the rock here, from source"
end

local loaded, module = pcall(require, "resty.ratelimitly.core")
if not loaded then
    error(("ratelimitly: cannot load the core; %s: %s"):format(advice(tostring(module)), module), 0)
end

---@type ratelimitly.core
local core = module

-- A reload reads these Lua files afresh, but the master keeps the library that it loaded first.
if core.version ~= VERSION then
    local message = "ratelimitly: the Lua files are version %s but the loaded core is %s; "
        .. "after an upgrade nginx needs a restart or a binary upgrade, not a reload"
    error(message:format(VERSION, core.version), 0)
end

require("resty.ratelimitly.memory").attach(core)

return core
