//! A client of the library for plugin authors.

use std::cell::OnceCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use mlua::{Lua, Table, UserData, UserDataMethods, UserDataRef, Value};
use ratelimitly_client::{Link, ServerList};
use ratelimitly_common::Connection;
use ratelimitly_config::{Problem, library};
use ratelimitly_decision::{Figures, Plan, State};
use ratelimitly_proto::Sample;

use crate::desk::Inquiry;
use crate::worker::Worker;
use crate::{convert, describe};

pub struct ClientHandle {
    connection: Arc<Connection>,
    warnings: Vec<Problem>,
    worker: Rc<Worker>,
    /// Made on first use, which is in a worker.
    link: OnceCell<Link>,
}

impl ClientHandle {
    pub fn new(settings: Value, prefix: &Path, worker: Rc<Worker>) -> Result<Self, Problem> {
        let mut warnings = Vec::new();
        let connection =
            library::read_connection(&convert::value(settings)?, prefix, &mut warnings)?.into();
        Ok(Self { connection, warnings, worker, link: OnceCell::new() })
    }

    fn link(&self) -> &Link {
        self.link.get_or_init(|| Link::new(self.connection.clone(), ServerList::default()))
    }

    /// Returns whether the caller must wait.
    fn begin(&self, inquiry: &Inquiry, request: Value) -> Result<bool, Problem> {
        let request = convert::value(request)?;
        library::read_plan(&self.connection, &request, &mut inquiry.0.borrow_mut().plan)?;
        Ok(self.worker.desk.borrow_mut().ask(Some(self.link()), inquiry))
    }

    fn report(&self, tracker: Value, milliseconds: f64) -> Result<bool, Problem> {
        let tracker = library::read_tracker(&self.connection, &convert::value(tracker)?)?;
        let sample = Sample { tracker, observed_ms: convert::observed_ms(milliseconds) };
        self.worker.desk.borrow_mut().hub.report(self.link(), sample);
        Ok(true)
    }
}

impl UserData for ClientHandle {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("describe", |lua, this, ()| {
            describe::connection(lua, &this.connection, &this.warnings)
        });
        methods.add_method("begin", |lua, this, (inquiry, request): (UserDataRef<Inquiry>, _)| {
            describe::result(lua, this.begin(&inquiry, request))
        });
        methods.add_method("report", |lua, this, (tracker, ms)| {
            describe::result(lua, this.report(tracker, ms))
        });
        // Destroying the userdata drops the key now, rather than at some later collection.
        methods.add_function("close", |_, this: mlua::AnyUserData| this.destroy());
    }
}

/// What `client:check` returns. It needs no handle, because the client may have been closed since.
pub fn decision(lua: &Lua, plan: &mut Plan) -> mlua::Result<Result<Table, &'static str>> {
    plan.give_up();
    if let Some(cause) = plan.failure() {
        return Ok(Err(cause.name()));
    }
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
            None => {}
        }
    }
    let allowed = plan.enforced().all(|item| matches!(item.state, State::Granted(_)));
    table!(lua, { allowed: allowed, resources: resources, guards: guards }).map(Ok)
}
