//! The functions with which Lua works the worker's sessions and its host memory.

use std::cell::RefCell;
use std::time::Instant;

use mlua::{BString, Result, Table};
use ratelimitly_host::Moment;
use ratelimitly_worker::{OneVm, Series, Worker};

use crate::describe;
use crate::export::Exporter;

pub fn export(core: &Exporter<Worker>) -> Result<()> {
    let (born, vm) = (Instant::now(), RefCell::new(OneVm::default()));
    core.define("is_only_vm", move |_, _, in_stream| Ok(vm.borrow_mut().take(in_stream)))?;
    core.define("clock", move |_, _, ()| Ok(born.elapsed().as_secs_f64()))?;

    core.define("map_memory", |worker, _, size: Option<usize>| {
        Ok(worker.memory.map(size).err().map(|error| error.to_string()))
    })?;
    core.define("adopt_memory", |worker, _, (address, size)| {
        Ok(worker.memory.adopt(address, size).err().map(|error| error.to_string()))
    })?;
    core.define("has_shared_memory", |worker, _, ()| Ok(worker.memory.is_shared()))?;

    core.define("start", |worker, _, (session, is_counted)| {
        worker.start(session, is_counted);
        Ok(())
    })?;
    core.define("close", |worker, _, ()| Ok(worker.close()))?;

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
    core.define("maintain", |worker, lua, number| {
        let is_alive = worker.maintain();
        worker.publish(number);
        let notices = worker.transport.take_notices();
        let notices = describe::list(lua, notices, |notice| describe::notice(lua, notice))?;
        Ok((notices, describe::lines(lua, worker.memory_problems())?, is_alive))
    })?;
    export_metrics(core)
}

fn export_metrics(core: &Exporter<Worker>) -> Result<()> {
    core.define(
        "count_request",
        |worker, _, (scope, outcome, cause): (BString, String, Option<String>)| {
            worker.count(Series::Requests { scope: &scope.to_string(), outcome: &outcome }, 1);
            cause.inspect(|cause| worker.count(Series::Failures { cause }, 1));
            Ok(())
        },
    )?;
    core.define("count_denial", |worker, _, (zone, enforced): (String, bool)| {
        worker.count(Series::Denials { zone: &zone, enforced }, 1);
        Ok(())
    })?;
    core.define("count_unusable_final_cost", |worker, _, zone: String| {
        worker.count(Series::UnusableFinalCosts { zone: &zone }, 1);
        Ok(())
    })?;
    core.define("metrics", |worker, _, (number, workers)| {
        worker.publish(number);
        Ok(worker.metrics(workers))
    })?;
    core.define("top", |worker, _, ()| {
        let busiest = worker.memory.host().memory().busiest(Moment::now());
        serde_json::to_string(&busiest).map_err(mlua::Error::external)
    })?;
    core.define("status", |worker, _, (number, workers)| {
        worker.publish(number);
        Ok(describe::status(&worker.health(workers)))
    })
}
