-- Runs a file of Lua as `access_by_lua_file` and its like do, for a handler that has more to run.

---@type table<string, function>
local chunks = {}

---@param path string a relative one starts at nginx's prefix
return function(path)
    if not chunks[path] then
        chunks[path] = assert(loadfile(path:find("^/") and path or ngx.config.prefix() .. path))
    end
    chunks[path]()
end
