//! The functions with which Lua works the worker's sessions.

use std::cell::RefCell;
use std::time::Instant;

use mlua::{Result, Table, Value};
use ratelimitly_config::parse_duration;
use ratelimitly_worker::{OneVm, Worker};

use crate::export::Exporter;
use crate::{describe, host_counts};

pub fn export(core: &Exporter<Worker>) -> Result<()> {
    let (born, vm) = (Instant::now(), RefCell::new(OneVm::default()));
    core.define("is_only_vm", move |_, _, in_stream| Ok(vm.borrow_mut().take(in_stream)))?;
    core.define("clock", move |_, _, ()| Ok(born.elapsed().as_secs_f64()))?;
    core.define(
        "milliseconds",
        |_, _, duration: mlua::BString| Ok(parse_duration(&duration).ok()),
    )?;
    core.define("json", |_, _, value: Value| {
        serde_json::to_string(&value.to_serializable().sort_keys(true))
            .map_err(mlua::Error::external)
    })?;
    core.define("set_host_counts", |_, lua, module: Table| {
        lua.set_named_registry_value(host_counts::MODULE, module)
    })?;

    core.define("start", |worker, _, (session, known, is_counted): (_, String, _)| {
        worker.start(session, &known, is_counted);
        Ok(())
    })?;
    core.define("close", |worker, _, ()| {
        worker.close();
        Ok(())
    })?;
    core.define("health", |worker, lua, ()| {
        describe::list(lua, worker.sessions(), |session| describe::health(lua, session))
    })?;

    core.define("doorbell", |worker, lua, ()| match worker.transport.install_doorbell() {
        Ok((port, password)) => table!(lua, { port: port, password: password }).map(Ok),
        Err(error) => Ok(Err(error.to_string())),
    })?;
    core.define("ring", |worker, _, ()| {
        worker.transport.ring();
        Ok(())
    })?;
    core.define("turn", |worker, _, ready: Table| {
        let (mut count, mut listed) = (0, Ok(()));
        let is_due = worker.turn(|check| {
            count += 1;
            listed = std::mem::replace(&mut listed, Ok(())).and(ready.raw_seti(count, check));
        });
        listed.map(|()| (count, is_due))
    })?;
    core.define("maintain", |worker, lua, ()| {
        let is_alive = worker.maintain();
        let notices = worker.transport.take_notices();
        Ok((describe::list(lua, notices, |notice| describe::notice(lua, notice))?, is_alive))
    })
}
