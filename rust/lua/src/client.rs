//! A client of the library for plugin authors.

use std::cell::OnceCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use mlua::{Lua, Table, UserData, UserDataMethods, Value};
use ratelimitly_client::ServerList;
use ratelimitly_common::{Cause, Connection};
use ratelimitly_config::{Problem, library};
use ratelimitly_decision::{Fail, Figures, Name, Plan, State, Visit};
use ratelimitly_proto::Sample;

use crate::desk::{Channel, Next};
use crate::inquiry::{Inquiry, Purpose, SharedInquiry};
use crate::worker::Worker;
use crate::{convert, describe};

pub struct ClientHandle {
    connection: Arc<Connection>,
    warnings: Vec<Problem>,
    worker: Rc<Worker>,
    /// Made on first use, which is in a worker.
    channel: OnceCell<Rc<Channel>>,
}

impl ClientHandle {
    pub fn new(settings: Value, prefix: &Path, worker: Rc<Worker>) -> Result<Self, Problem> {
        let mut warnings = Vec::new();
        let connection =
            library::read_connection(&convert::value(settings)?, prefix, &mut warnings)?.into();
        Ok(Self { connection, warnings, worker, channel: OnceCell::new() })
    }

    fn channel(&self) -> &Rc<Channel> {
        self.channel.get_or_init(|| Channel::new(&self.connection, ServerList::default()))
    }

    fn check(&self, inquiry: &SharedInquiry, request: Value) -> Result<Next, Problem> {
        let request = convert::value(request)?;
        {
            let Inquiry { plan, visit, .. } = &mut *inquiry.borrow_mut();
            library::read_plan(&self.connection, &request, plan)?;
            // With no decision nothing is granted, so leased tokens go back.
            *visit = Visit { fail: Fail::Close, ..Visit::default() };
        }
        Ok(self.worker.desk.borrow_mut().ask(Some(self.channel()), inquiry, Purpose::Decide))
    }

    fn peek(&self, inquiry: &SharedInquiry, request: Value) -> Result<Next, Problem> {
        let request = convert::value(request)?;
        library::read_looks(&request, &mut inquiry.borrow_mut().plan)?;
        Ok(self.worker.desk.borrow_mut().ask(Some(self.channel()), inquiry, Purpose::Peek))
    }

    /// Owes every resource or, with the cause, none.
    fn charge(&self, request: Value) -> Result<Option<Cause>, Problem> {
        let mut plan = Plan::default();
        library::read_resources(&convert::value(request)?, &mut plan)?;
        let charges = plan.items.iter().filter_map(|item| Some((item.resource()?, item.mode)));
        let quotas = &self.connection.key.quotas;
        if !charges.clone().all(|(resource, _)| quotas.allows_window(resource.rate.window_ms)) {
            return Ok(Some(Cause::OverQuota));
        }
        let desk = &mut *self.worker.desk.borrow_mut();
        charges.for_each(|(resource, mode)| desk.owe(self.channel(), resource, mode));
        Ok(None)
    }

    fn close(&self) {
        if let Some(channel) = self.channel.get() {
            self.worker.desk.borrow_mut().close(channel);
        }
    }

    fn report(&self, tracker: Value, milliseconds: f64) -> Result<bool, Problem> {
        let tracker = library::read_tracker(&self.connection, &convert::value(tracker)?)?;
        let sample = Sample { tracker, observed_ms: convert::observed_ms(milliseconds) };
        let link = &self.channel().link;
        self.worker.desk.borrow_mut().hub.report(link, sample);
        Ok(true)
    }
}

impl UserData for ClientHandle {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("describe", |lua, this, ()| {
            describe::connection(lua, &this.connection, 1, &this.warnings)
        });
        methods.add_method("check", |lua, this, (ticket, request)| {
            describe::result(lua, this.check(&this.worker.inquiry(ticket)?, request).map(step))
        });
        methods.add_method("peek", |lua, this, (ticket, request)| {
            describe::result(lua, this.peek(&this.worker.inquiry(ticket)?, request).map(step))
        });
        methods.add_method("charge", |lua, this, request| {
            describe::result(lua, this.charge(request).map(|cause| cause.map(Cause::name)))
        });
        methods.add_method("report", |lua, this, (tracker, ms)| {
            describe::result(lua, this.report(tracker, ms))
        });
        // Destroying the userdata drops the key now, rather than at some later collection.
        methods.add_function("close", |_, this: mlua::AnyUserData| {
            this.borrow::<Self>()?.close();
            this.destroy()
        });
    }
}

fn step(next: Next) -> &'static str {
    match next {
        Next::Conclude => "conclude",
        Next::FlushAndConclude => "flush",
        Next::Wait => "wait",
    }
}

/// What `client:peek` returns.
pub fn figures(lua: &Lua, plan: &Plan) -> mlua::Result<Table> {
    let resources = describe::list(
        lua,
        &plan.items,
        |item| table!(lua, { used: item.usage().map(|usage| usage.used), remaining: item.remaining() }),
    )?;
    table!(lua, { resources: resources })
}

/// What `client:check` returns. It needs no handle, because the client may have been closed since.
pub fn decision(lua: &Lua, plan: &Plan) -> mlua::Result<Table> {
    let (resources, guards) = (lua.create_table()?, lua.create_table()?);
    for item in &plan.items {
        match item.figures {
            Some(Figures::Bucket(usage)) => resources.raw_push(table!(lua, {
                deficit: usage.deficit,
                used: usage.used,
                remaining: item.remaining(),
            })?)?,
            Some(Figures::Tracker(guard)) => guards
                .raw_push(table!(lua, { passed: guard.passes(), latency_ms: guard.latency_ms })?)?,
            // Another item was refused from memory, so nothing was asked.
            None if matches!(item.name, Name::Zone(_)) => {
                resources.raw_push(table!(lua, { deficit: 0 })?)?
            }
            None => guards.raw_push(table!(lua, { passed: true })?)?,
        }
    }
    let allowed = plan.enforced().all(|item| matches!(item.state, State::Granted(_)));
    table!(lua, { allowed: allowed, resources: resources, guards: guards })
}
