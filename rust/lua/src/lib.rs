//! `resty.ratelimitly.core`: the only code that knows mlua. `lua/types/core.lua` declares its API.
//!
//! Faults come back as `nil, "text"`: an mlua error is userdata, which ngx_lua cannot log.

mod convert;
mod describe;
mod gate;
mod library;
mod values;
mod worker;

use std::rc::Rc;

use mlua::{BString, Lua, Result, Table, Value};

use crate::gate::Gate;
use crate::library::LibraryClient;
use crate::worker::Worker;

#[mlua::lua_module(name = "resty_ratelimitly_core", skip_memory_check)]
fn core(lua: &Lua) -> Result<Table> {
    // Owned by the VM, not by a static: the library outlives a reload, and the VM does not.
    let worker = Rc::new(Worker::default());
    let core = lua.create_table()?;
    core.set("version", env!("CARGO_PKG_VERSION"))?;
    core.set("results", worker::result_names())?;
    core.set("failures", ratelimitly_common::Cause::FAILURES.map(ratelimitly_common::Cause::name))?;
    core.set("duration_bounds_us", ratelimitly_client::DURATION_BOUNDS_US)?;
    worker.export(lua, &core)?;

    let shared = worker.clone();
    let configure = move |_: &Lua, (source, prefix): (Value, BString)| {
        Ok(Gate::load(source, convert::path(&prefix), shared.clone())
            .map_err(|problem| problem.to_string()))
    };
    core.set("configure", lua.create_function(configure)?)?;

    let connect = move |_: &Lua, (settings, prefix): (Value, BString)| {
        Ok(LibraryClient::new(settings, convert::path(&prefix), worker.clone())
            .map_err(|problem| problem.to_string()))
    };
    core.set("connect", lua.create_function(connect)?)?;
    Ok(core)
}
