-- Loads the Rust core, and refuses one of another version.

-- `make install` fills this in from Cargo.toml.
local VERSION = "@VERSION@"

local core = require("resty.ratelimitly.core")

-- A reload reads these Lua files afresh, but the master keeps the library that it loaded first.
if core.version ~= VERSION then
    local message = "ratelimitly: the Lua files are version %s but the loaded core is %s; "
        .. "after an upgrade nginx needs a restart or a binary upgrade, not a reload"
    error(message:format(VERSION, core.version), 0)
end

return core
