//! `resty.ratelimitly.core`: the only code that knows mlua. `lua/types/core.lua` declares its API.
//!
//! Faults come back as `nil, "text"`: an mlua error is userdata, which ngx_lua cannot log.
//!
//! A Lua value held in Rust takes one of about 8,000 reference slots, so long lists are built in
//! Lua, an element at a time.

/// A Lua table with these named fields, as a `Result`.
macro_rules! table {
    ($lua:expr, { $($key:ident: $value:expr),* $(,)? }) => {{
        let table = $lua.create_table_with_capacity(0, [$(stringify!($key)),*].len())?;
        $(table.raw_set(stringify!($key), $value)?;)*
        mlua::Result::Ok(table)
    }};
}

mod convert;
mod decisions;
mod describe;
mod export;
mod library;
mod scopes;
mod worker;

use mlua::{Lua, Result, Table};

use crate::export::Exporter;

// Rust aborts when memory runs out, so a protected call around each of Lua's allocations buys nothing.
#[mlua::lua_module(name = "resty_ratelimitly_core", skip_memory_check, skip_memory_check)]
fn core(lua: &Lua) -> Result<Table> {
    let table = describe::constants(lua)?;
    // The worker is owned by the VM, not by a static: the library outlives a reload, and the VM does not.
    let core = Exporter { lua, table: &table, value: Default::default() };
    worker::export(&core)?;
    library::export(&core)?;
    scopes::export(&core)?;
    Ok(table)
}
