//! A client of the library for plugin authors.

mod answers;
mod pool;
mod prepared;

use std::path::Path;
use std::rc::Rc;

use mlua::{BString, Function, Lua, Table, UserData, UserDataMethods, Value};
use ratelimitly_common::Cause;
use ratelimitly_config::{Problem, library, parse_duration};
use ratelimitly_decision::{Fail, Plan, Visit};
use ratelimitly_proto::{Resource, Sample};

use crate::desk::Next;
use crate::export::Exporter;
use crate::inquiry::{Purpose, SharedInquiry};
use crate::worker::Worker;
use crate::{convert, describe};
pub use pool::Pool;
use pool::Shared;
use prepared::Prepared;

/// What the library needs to know about a check, beside its plan.
#[derive(Clone)]
pub struct Check {
    /// Of each item.
    names: Rc<[String]>,
    shared: Rc<Shared>,
}

#[derive(Clone)]
struct ClientHandle {
    shared: Rc<Shared>,
    fail: Option<Fail>,
    /// Empty unless it is the connection's first client.
    warnings: Vec<Problem>,
    worker: Rc<Worker>,
}

/// Adds the library's functions to the module.
pub fn export(lua: &Lua, core: &Table, worker: &Rc<Worker>) -> mlua::Result<()> {
    let shared = worker.clone();
    let connect = move |_: &Lua, (settings, prefix): (Value, BString)| {
        Ok(ClientHandle::new(settings, convert::path(&prefix), shared.clone())
            .map_err(|problem| problem.to_string()))
    };
    core.set("connect", lua.create_function(connect)?)?;

    let core = Exporter { lua, table: core, value: worker.clone() };
    core.define("validate", |_, _, (settings, request)| {
        let validate = || library::validate(&convert::value(settings)?, &convert::value(request)?);
        Ok(validate().err().map(|problem| problem.to_string()))
    })?;
    core.define("decision", |worker, lua, (ticket, charge): (_, Function)| {
        answers::decision(lua, &mut worker.inquiry(ticket)?.borrow_mut(), &charge)
    })?;
    core.define("conclude", |worker, lua, (ticket, charge, table): (_, Function, Table)| {
        answers::conclude(lua, &mut worker.inquiry(ticket)?.borrow_mut(), &charge, &table)
    })?;
    core.define("figures", |worker, lua, ticket| {
        worker.answer(ticket, |plan| answers::figures(lua, plan))
    })?;
    core.define("headers", |_, lua, (quotas, style): (Table, BString)| {
        answers::headers(lua, &quotas, &style)
    })?;
    core.define("milliseconds", |_, _, duration: BString| Ok(parse_duration(&duration).ok()))
}

impl ClientHandle {
    fn new(settings: Value, prefix: &Path, worker: Rc<Worker>) -> Result<Self, Problem> {
        let library::Settings { connection, fail, mut warnings } =
            library::read_settings(&convert::value(settings)?, prefix)?;
        let (shared, is_new) =
            worker.pool.borrow_mut().join(connection, &mut worker.desk.borrow_mut());
        if !is_new {
            warnings.clear();
        }
        Ok(Self { shared, fail, warnings, worker })
    }

    /// Returns the names of the plan's items.
    fn read_plan(&self, request: Value, plan: &mut Plan) -> Result<Rc<[String]>, Problem> {
        library::read_plan(&self.shared.connection, &convert::value(request)?, plan).map(Rc::from)
    }

    /// Begins to check an inquiry that has its plan. `usable` is whether answers can come back.
    fn check(&self, inquiry: &SharedInquiry, names: Rc<[String]>, usable: bool) -> Next {
        inquiry.borrow_mut().check = Some(Check { names, shared: self.shared.clone() });
        // With no policy, nothing is granted without a decision, so leased tokens go back.
        let fail = self.fail.unwrap_or(Fail::Close);
        inquiry.borrow_mut().visit = Visit { fail, ..Visit::default() };
        inquiry.borrow_mut().plan.stop_if_refused(fail);
        self.ask(inquiry, Purpose::Decide, usable)
    }

    fn peek(&self, inquiry: &SharedInquiry, request: Value, usable: bool) -> Result<Next, Problem> {
        let request = convert::value(request)?;
        library::read_looks(&request, &mut inquiry.borrow_mut().plan)?;
        Ok(self.ask(inquiry, Purpose::Peek, usable))
    }

    fn ask(&self, inquiry: &SharedInquiry, purpose: Purpose, usable: bool) -> Next {
        let channel = usable.then(|| self.shared.channel());
        self.worker.desk.borrow_mut().ask(channel, inquiry, purpose)
    }

    /// Owes every resource, or none. Returns those that the host's own counts are to take instead,
    /// if they are what decides for now.
    fn charge(&self, request: Value) -> Result<Vec<Resource>, Problem> {
        let mut plan = Plan::default();
        library::read_resources(&convert::value(request)?, &mut plan)?;
        let charges = plan.items.iter().filter_map(|item| Some((item.resource()?, item.mode)));
        // A bucket that never refills could never pay.
        let charges = charges.filter(|(resource, _)| resource.rate.limit > 0);
        let quotas = &self.shared.connection.key.quotas;
        if !charges.clone().all(|(resource, _)| quotas.allows_window(resource.rate.window_ms)) {
            return Err(Cause::OverQuota.into());
        }
        if self.fail == Some(Fail::Local) && self.shared.counts_locally.get() {
            return Ok(charges.map(|(resource, _)| resource).collect());
        }
        let desk = &mut *self.worker.desk.borrow_mut();
        charges.for_each(|(resource, mode)| desk.owe(self.shared.channel(), resource, mode));
        Ok(Vec::new())
    }

    fn report(&self, tracker: Value, milliseconds: f64) -> Result<bool, Problem> {
        let tracker = library::read_tracker(&self.shared.connection, &convert::value(tracker)?)?;
        let sample = Sample { tracker, observed_ms: convert::observed_ms(milliseconds) };
        self.worker.desk.borrow_mut().hub.report(&self.shared.channel().link, sample);
        Ok(true)
    }
}

impl UserData for ClientHandle {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("describe", |lua, this, ()| {
            describe::connection(lua, &this.shared.connection, 1, &this.warnings)
        });
        methods.add_method("start", |_, this, ()| {
            this.worker.desk.borrow_mut().hub.start(&this.shared.channel().link);
            Ok(())
        });
        methods.add_method("health", |lua, this, ()| describe::health(lua, this.shared.channel()));
        methods.add_method("check", |lua, this, (ticket, request, usable)| {
            let inquiry = this.worker.inquiry(ticket)?;
            let names = this.read_plan(request, &mut inquiry.borrow_mut().plan);
            describe::result(lua, names.map(|names| step(this.check(&inquiry, names, usable))))
        });
        methods.add_method("prepare", |lua, this, request| {
            match Prepared::new(this.clone(), request) {
                Ok(prepared) => prepared.export(lua).map(Ok),
                Err(problem) => describe::result(lua, Err(problem)),
            }
        });
        methods.add_method("peek", |lua, this, (ticket, request, usable)| {
            let next = this.peek(&this.worker.inquiry(ticket)?, request, usable);
            describe::result(lua, next.map(step))
        });
        methods.add_method("charge", |lua, this, request| {
            let describe =
                |local: Resource| describe::charge(lua, local.id, local.rate, local.tokens);
            match this.charge(request) {
                Ok(local) => describe::list(lua, local, describe).map(Ok),
                Err(problem) => describe::result(lua, Err(problem)),
            }
        });
        methods.add_method("report", |lua, this, (tracker, ms)| {
            describe::result(lua, this.report(tracker, ms))
        });
        // Destroying the userdata lets go of the connection now, not at some later collection.
        methods.add_function("close", |_, this: mlua::AnyUserData| this.destroy());
    }
}

fn step(next: Next) -> &'static str {
    match next {
        Next::Conclude => "conclude",
        Next::FlushAndConclude => "flush",
        Next::Wait => "wait",
    }
}
