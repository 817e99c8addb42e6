//! A client of the library for plugin authors.

use std::cell::OnceCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use mlua::{UserData, UserDataMethods, Value};
use ratelimitly_client::{Link, ServerList};
use ratelimitly_common::Cause;
use ratelimitly_common::Connection;
use ratelimitly_config::{Problem, library};
use ratelimitly_proto::Sample;

use crate::worker::Worker;
use crate::{convert, describe};

pub struct LibraryClient {
    connection: Arc<Connection>,
    warnings: Vec<Problem>,
    worker: Rc<Worker>,
    /// Made on first use, which is in a worker.
    client: OnceCell<Link>,
}

/// `None` if it was queued; otherwise the result's name or a message, and whether that is misuse.
type Submitted = (Option<String>, bool);

impl LibraryClient {
    pub fn new(settings: Value, prefix: &Path, worker: Rc<Worker>) -> Result<Self, Problem> {
        let mut warnings = Vec::new();
        let connection =
            library::read_connection(&convert::value(settings)?, prefix, &mut warnings)?.into();
        Ok(Self { connection, warnings, worker, client: OnceCell::new() })
    }

    fn client(&self) -> &Link {
        self.client.get_or_init(|| Link::new(self.connection.clone(), ServerList::default()))
    }

    fn submit(&self, request: Value, ticket: u64) -> Result<Option<&'static str>, Problem> {
        let request = convert::value(request)?;
        let mut hub = self.worker.hub.borrow_mut();
        let mut call = hub.new_call();
        library::read_request(&self.connection, &request, &mut call.request)?;
        let blocks = &call.request.blocks;
        if blocks.is_empty() {
            return Ok(Some("allowed"));
        }
        call.items.clear();
        call.items.extend(0..blocks.resources.len() + blocks.guards.len());
        (call.ticket, call.detailed) = (ticket, true);
        Ok(hub.submit(self.client(), call).err().map(Cause::name))
    }

    fn report(&self, tracker: Value, milliseconds: f64) -> Result<Option<&'static str>, Problem> {
        let tracker = library::read_tracker(&self.connection, &convert::value(tracker)?)?;
        let sample = Sample { tracker, observed_ms: convert::observed_ms(milliseconds) };
        self.worker.hub.borrow_mut().report(self.client(), sample);
        Ok(None)
    }
}

impl UserData for LibraryClient {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("describe", |lua, this, ()| {
            describe::connection(lua, &this.connection, &this.warnings)
        });
        methods.add_method("submit", |_, this, (request, ticket)| {
            Ok(submitted(this.submit(request, ticket)))
        });
        methods
            .add_method("report", |_, this, (tracker, ms)| Ok(submitted(this.report(tracker, ms))));
        // Destroying the userdata drops the key now, rather than at some later collection.
        methods.add_function("close", |_, this: mlua::AnyUserData| this.destroy());
    }
}

fn submitted(result: Result<Option<&str>, Problem>) -> Submitted {
    match result {
        Ok(name) => (name.map(String::from), false),
        Err(problem) => (Some(problem.to_string()), problem.misuse),
    }
}
