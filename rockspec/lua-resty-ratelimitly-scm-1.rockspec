-- Debian 11 and Ubuntu 20.04 have LuaRocks 2.4, which reads no later format.
rockspec_format = "1.0"
package = "lua-resty-ratelimitly"
version = "scm-1"

-- `luarocks make` builds the checkout it is run in. For `luarocks install`, `make rockspec` writes a source here.
source = {
    url = "git+file://.",
}

description = {
    summary = "Fleet-wide rate limits and load shedding for OpenResty, decided by RateLimitly over UDP",
    license = "MIT",
}

supported_platforms = { "linux" }

-- LuaJIT and lua-resty-core come with OpenResty, where LuaRocks cannot see them.
dependencies = {
    "lua == 5.1",
}

build = {
    type = "make",
    build_pass = false,
    install_variables = {
        LUADIR = "$(LUADIR)",
        LIBDIR = "$(LIBDIR)",
        BINDIR = "$(BINDIR)",
        CONFDIR = "$(CONFDIR)",
    },
    copy_directories = {},
}
