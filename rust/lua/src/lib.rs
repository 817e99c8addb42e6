//! `resty.ratelimitly.core`: the only code that knows mlua. `lua/types/core.lua` declares its API.
//!
//! Faults come back as `nil, "text"`: an mlua error is userdata, which ngx_lua cannot log.
//!
//! A Lua value held in Rust takes one of about 8,000 reference slots, so long lists are built in
//! Lua, an element at a time.

/// A Lua table with these named fields, as a `Result`.
macro_rules! table {
    ($lua:expr, { $($key:ident: $value:expr),* $(,)? }) => {{
        let table = $lua.create_table()?;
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

use crate::client::ClientHandle;
use crate::config::ConfigHandle;
use crate::export::Exporter;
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

    let exporter = Exporter { lua, table: &core, value: worker.clone() };
    exporter.define("decision", |worker, lua, ticket| {
        worker.answer(ticket, |plan| client::decision(lua, plan))
    })?;
    exporter.define("figures", |worker, lua, ticket| {
        worker.answer(ticket, |plan| client::figures(lua, plan))
    })?;

    let shared = worker.clone();
    let configure = move |lua: &Lua, (source, prefix, charge): (Value, BString, Function)| {
        Ok(match convert::config(source, convert::path(&prefix)) {
            Ok(config) => Ok(ConfigHandle::new(lua, config, charge, shared.clone())?.export(lua)?),
            Err(problem) => Err(problem.to_string()),
        })
    };
    core.set("configure", lua.create_function(configure)?)?;

    let connect = move |_: &Lua, (settings, prefix): (Value, BString)| {
        Ok(ClientHandle::new(settings, convert::path(&prefix), worker.clone())
            .map_err(|problem| problem.to_string()))
    };
    core.set("connect", lua.create_function(connect)?)?;
    Ok(core)
}
