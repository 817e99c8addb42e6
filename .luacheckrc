std = "ngx_lua"
max_line_length = 120
include_files =
    { "lua/**/*.lua", "t/**/*.lua", "examples/**/*.lua", "rust/**/*.lua", "rockspec/*.rockspec", ".luacheckrc" }

files["lua/types"] = { unused = false, unused_args = false, globals = { "kong" } }
files["lua/kong"] = { globals = { "kong" } }
files["rust"] = { std = "lua51", read_globals = { "ARGV", "KEYS", "redis", "struct" } }
files["t"] = { std = "ngx_lua+busted" }
