//! A loaded configuration: what `access`, `check` and `log` call into.

use std::path::Path;
use std::rc::Rc;

use mlua::{Lua, Result, Table, UserData, UserDataMethods, Value};
use ratelimitly_client::{Link, ServerList};
use ratelimitly_common::Cause;
use ratelimitly_config::{Config, Headers, Problem, Renderer, Scope};
use ratelimitly_proto::{Id, Request, Sample};

use crate::convert;
use crate::describe;
use crate::values::Values;
use crate::worker::Worker;

pub struct Gate {
    config: Config,
    worker: Rc<Worker>,
    /// Made in the worker, by `start`.
    client: Option<Link>,
    scratch: Vec<u8>,
}

/// `None` if a request was queued; otherwise the result's name, and for some what went wrong.
type Submitted = (Option<&'static str>, Option<String>);

impl Gate {
    /// `source` is a table or a path. Relative paths start at `prefix`.
    pub fn load(
        source: Value,
        prefix: &Path,
        worker: Rc<Worker>,
    ) -> std::result::Result<Self, Problem> {
        let config = match source {
            Value::String(path) => Config::from_file(&prefix.join(convert::path(&path.as_bytes()))),
            table => Config::from_table(&convert::value(table)?, prefix),
        }?;
        Ok(Self { config, worker, client: None, scratch: Vec::new() })
    }

    fn start(&mut self, known: &str) {
        if let Some(connection) = &self.config.connection {
            let client = self
                .client
                .get_or_insert_with(|| Link::new(connection.clone(), ServerList::parse(known)));
            self.worker.hub.borrow_mut().start(client);
        }
    }

    /// Without a ticket nothing is queued: the driver is down, and only rendering can still decide.
    fn submit(
        &mut self,
        scope: usize,
        values: Table,
        settled: Option<Table>,
        ticket: Option<u64>,
    ) -> Result<Submitted> {
        let scope = nth(&self.config.scopes, scope)?;
        let mut hub = self.worker.hub.borrow_mut();
        let mut call = hub.new_call();
        let mut renderer = renderer(&self.config, values, &mut self.scratch);
        let rendered =
            renderer.request(scope, wanted(&settled), &mut call.request, &mut call.items);
        call.ticket = ticket.unwrap_or_default();
        call.detailed = scope.headers != Headers::Off || call.items.len() < scope.items();

        let (result, detail) = match (rendered, ticket.and(self.client.as_ref())) {
            (Err(unusable), _) => {
                (if unusable.deny { "denied" } else { "invalid" }, Some(unusable.to_string()))
            }
            (Ok(()), _) if call.items.is_empty() => ("skipped", None),
            (Ok(()), None) => (Cause::NotRunning.name(), None),
            (Ok(()), Some(client)) => {
                return Ok((hub.submit(client, call).err().map(Cause::name), None));
            }
        };
        hub.recycle(call);
        Ok((Some(result), detail))
    }

    /// What the scope's zones would be charged on this host.
    fn local_charges(
        &mut self,
        lua: &Lua,
        scope: usize,
        values: Table,
        settled: Option<Table>,
    ) -> Result<Vec<Table>> {
        let scope: &Scope = nth(&self.config.scopes, scope)?;
        let (mut request, mut items) = (Request::default(), Vec::new());
        let mut renderer = renderer(&self.config, values, &mut self.scratch);
        // This request has rendered once already, and whatever was unusable has been dealt with.
        let _ = renderer.request(scope, wanted(&settled), &mut request, &mut items);
        let charges = request.blocks.resources.iter().zip(items).map(|(resource, item)| {
            let rate =
                renderer.local_rate(&self.config.zones[scope.zones[item]]).unwrap_or(resource.rate);
            let Id(id) = resource.id;
            let charge = lua.create_table_from([
                ("item", item as u32 + 1),
                ("tokens", resource.tokens.into()),
            ])?;
            charge.set("limit", rate.limit)?;
            charge.set("window_ms", rate.window_ms)?;
            charge.set(
                "key",
                lua.create_string([&id[..], &rate.window_ms.to_le_bytes()].concat())?,
            )?;
            Ok(charge)
        });
        charges.collect()
    }

    /// Returns what was wrong, if the service did not render.
    fn report(
        &mut self,
        tracker: usize,
        values: Table,
        observed_ms: f64,
    ) -> Result<Option<String>> {
        let mut renderer = renderer(&self.config, values, &mut self.scratch);
        match (renderer.tracker(nth(&self.config.trackers, tracker)?), &self.client) {
            (Err(unusable), _) => return Ok(Some(unusable.to_string())),
            (Ok(tracker), Some(client)) => {
                let sample = Sample { tracker, observed_ms: convert::observed_ms(observed_ms) };
                self.worker.hub.borrow_mut().report(client, sample);
            }
            (Ok(_), None) => {}
        }
        Ok(None)
    }
}

impl UserData for Gate {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("describe", |lua, gate, ()| describe::config(lua, &gate.config));
        methods.add_method("health", |lua, gate, ()| {
            gate.client.as_ref().map(|client| describe::health(lua, &client.health())).transpose()
        });
        methods.add_method_mut("start", |_, gate, known: String| {
            gate.start(&known);
            Ok(())
        });
        methods.add_method_mut("submit", |_, gate, (scope, values, settled, ticket)| {
            gate.submit(scope, values, settled, ticket)
        });
        methods.add_method_mut("local_charges", |lua, gate, (scope, values, settled)| {
            gate.local_charges(lua, scope, values, settled)
        });
        methods.add_method_mut("report", |_, gate, (tracker, values, ms)| {
            gate.report(tracker, values, ms)
        });
    }
}

fn renderer<'a>(
    config: &'a Config,
    values: Table,
    scratch: &'a mut Vec<u8>,
) -> Renderer<'a, Values> {
    Renderer { config, variables: Values(values), scratch }
}

/// Lua counts from 1.
fn nth<T>(list: &[T], index: usize) -> Result<&T> {
    list.get(index.wrapping_sub(1)).ok_or_else(|| mlua::Error::runtime("index out of range"))
}

/// `settled` holds the items, from 1, that this request has been evaluated for already.
fn wanted(settled: &Option<Table>) -> impl Fn(usize) -> bool {
    move |item| settled.as_ref().is_none_or(|settled| !settled.raw_get(item + 1).unwrap_or(false))
}
