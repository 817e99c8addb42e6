---@meta
-- Kong's plugin development kit, which has no annotations of its own.

---@type table
kong = {}
