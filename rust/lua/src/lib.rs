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

mod client;
mod config;
mod convert;
mod decisions;
mod describe;
mod desk;
mod export;
mod inquiry;
mod worker;

use std::rc::Rc;

use mlua::{BString, Function, Lua, Result, Table, Value};
use ratelimitly_common::Cause;
use ratelimitly_decision::By;

use crate::config::ConfigHandle;
use crate::worker::Worker;

#[mlua::lua_module(name = "resty_ratelimitly_core", skip_memory_check)]
fn core(lua: &Lua) -> Result<Table> {
    // Owned by the VM, not by a static: the library outlives a reload, and the VM does not.
    let worker = Rc::new(Worker::new(lua)?);
    let core = lua.create_table()?;
    core.set("version", env!("CARGO_PKG_VERSION"))?;
    core.set("causes", describe::causes(lua)?)?;
    core.set("failures", Cause::FAILURES.map(Cause::name))?;
    core.set("deciders", By::ALL.map(By::name))?;
    core.set("duration_bounds_us", ratelimitly_client::DURATION_BOUNDS_US)?;
    worker.export(lua, &core)?;
    client::export(lua, &core, &worker)?;

    let configure = move |lua: &Lua, (source, prefix, charge): (Value, BString, Function)| {
        Ok(match convert::config(source, convert::path(&prefix)) {
            Ok(config) => Ok(ConfigHandle::new(lua, config, charge, worker.clone())?.export(lua)?),
            Err(problem) => Err(problem.to_string()),
        })
    };
    core.set("configure", lua.create_function(configure)?)?;
    Ok(core)
}
