//! A loaded configuration: what `access`, `check`, `peek` and `log` call into.

mod bills;
mod peek;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use mlua::{Function, Lua, LuaString, Result, Table};
use ratelimitly_client::ServerList;
use ratelimitly_config::{Config, Renderer, Scratch, Thresholds};
use ratelimitly_decision::{Ledger, Pacing, Report, Ticket, Visit, fall_back};
use ratelimitly_proto::Sample;

use crate::convert::{self, Values};
use crate::decisions::Decisions;
use crate::describe;
use crate::desk::{Channel, Next};
use crate::export::Exporter;
use crate::inquiry::{Inquiry, Purpose};
use crate::worker::Worker;

pub struct ConfigHandle {
    config: Config,
    worker: Rc<Worker>,
    /// Made in the worker, by `start`.
    channel: Option<Rc<Channel>>,
    values: Table,
    /// Takes tokens from the host's own counts, under `fail local`.
    charge: Function,
    decisions: Decisions,
    thresholds: Thresholds,
    pacing: Pacing,
    /// That of the request at hand. These three are kept for their memory.
    ledger: Ledger,
    ledger_bytes: Vec<u8>,
    scratch: Scratch,
}

/// A ledger as its variable holds it, or `None` while that is empty.
type LedgerText = Option<LuaString>;

/// A decision's index in the `decisions` table, the request's ledger, and any hold in seconds.
type Concluded = (usize, LuaString, Option<f64>);

/// The first two of those unless the request must wait, and whether anything has been queued.
/// Only a request that has waited can be held.
type Begun = (Option<usize>, Option<LuaString>, bool);

/// A request as it comes to a scope.
struct Arrival {
    scope: usize,
    enforce: bool,
    upstreams_before: u32,
    /// The worker's pump can bring answers back.
    usable: bool,
}

impl ConfigHandle {
    pub fn new(lua: &Lua, config: Config, charge: Function, worker: Rc<Worker>) -> Result<Self> {
        Ok(Self {
            decisions: Decisions::new(lua, &config)?,
            thresholds: Thresholds::new(&config),
            pacing: Pacing::default(),
            config,
            worker,
            channel: None,
            values: lua.create_table()?,
            charge,
            ledger: Ledger::default(),
            ledger_bytes: Vec::new(),
            scratch: Scratch::default(),
        })
    }

    /// Returns the table that Lua knows as the handle.
    pub fn export(self, lua: &Lua) -> Result<Table> {
        let table = lua.create_table()?;
        let handle = Exporter { lua, table: &table, value: Rc::new(RefCell::new(self)) };
        handle.define("describe", |this, lua, ()| this.borrow().describe(lua))?;
        handle.define("health", |this, lua, ()| {
            this.borrow().channel.as_ref().map(|channel| describe::health(lua, channel)).transpose()
        })?;
        handle.define("start", |this, _, known: String| {
            this.borrow_mut().start(&known);
            Ok(())
        })?;

        handle.define(
            "begin",
            |this, lua, (ticket, ledger, scope, enforce, upstreams_before, usable)| {
                let arrival = Arrival { scope, enforce, upstreams_before, usable };
                this.borrow_mut().with_ledger(ledger).begin(lua, ticket, arrival)
            },
        )?;
        handle.define("finish", |this, lua, (ticket, ledger)| {
            this.borrow_mut().with_ledger(ledger).finish(lua, ticket)
        })?;

        handle.define("lead", |this, lua, (ticket, ledger)| {
            this.borrow_mut().with_ledger(ledger).lead(lua, ticket)
        })?;
        handle.define("leader", |this, _, (ledger, scope)| {
            this.borrow_mut().with_ledger(ledger).leader(scope)
        })?;
        handle.define("forget", |this, lua, (ledger, leader)| {
            let this = &mut *this.borrow_mut();
            this.with_ledger(ledger).ledger.note_answered(leader);
            this.write_ledger(lua)
        })?;

        handle.define("peek", |this, _, (ticket, scope)| this.borrow_mut().peek(ticket, scope))?;
        handle.define("peeked", |this, lua, ticket| {
            let this = this.borrow();
            this.worker.answer(ticket, |plan| this.peeked(lua, plan))
        })?;

        handle.define("billed_slots", |this, _, (ledger, status)| {
            this.borrow_mut().with_ledger(ledger).billed_slots(status)
        })?;
        handle.define("settle", |this, lua, (ledger, status)| {
            this.borrow_mut().with_ledger(ledger).settle(lua, status)
        })?;

        handle.define("due_report", |this, _, ledger| {
            let report = this.borrow_mut().with_ledger(ledger).ledger.report();
            Ok(report.map(|report| (report.tracker + 1, report.upstreams_before)).unzip())
        })?;
        handle.define("threshold", |this, _, tracker| {
            Ok(nth(&this.borrow().thresholds.greatest_ms, tracker)?
                .map(|ms| f64::from(ms) / 1000.0))
        })?;
        handle.define("report", |this, _, (tracker, ms)| this.borrow_mut().report(tracker, ms))?;
        Ok(table)
    }

    fn describe(&self, lua: &Lua) -> Result<Table> {
        let described = describe::config(lua, &self.config)?;
        described.raw_set("values", &self.values)?;
        described.raw_set("decisions", &self.decisions.tables)?;
        described.raw_set("quota", &self.decisions.quota)?;
        Ok(described)
    }

    fn start(&mut self, known: &str) {
        if let Some(connection) = &self.config.connection {
            let open = || Channel::new(connection, ServerList::parse(known));
            let channel = self.channel.get_or_insert_with(open);
            self.worker.desk.borrow_mut().hub.start(&channel.link);
        }
    }

    /// Renders the scope's plan, and decides at once unless something must be asked.
    fn begin(&mut self, lua: &Lua, ticket: Ticket, arrival: Arrival) -> Result<Begun> {
        let inquiry = self.worker.inquiry(ticket)?;
        self.plan(&mut inquiry.borrow_mut(), &arrival)?;
        let channel = self.channel.as_ref().filter(|_| arrival.usable);
        let next = self.worker.desk.borrow_mut().ask(channel, &inquiry, Purpose::Decide);
        if next == Next::Wait {
            return Ok((None, None, true));
        }
        let (decision, ledger) = self.conclude(lua, &mut inquiry.borrow_mut())?;
        Ok((Some(decision), Some(ledger), next == Next::FlushAndConclude))
    }

    fn plan(&mut self, Inquiry { plan, visit, .. }: &mut Inquiry, arrival: &Arrival) -> Result<()> {
        let scope = nth(&self.config.scopes, arrival.scope)?;
        let upstreams_before = arrival.upstreams_before;
        *visit = Visit {
            scope: arrival.scope - 1,
            enforce: arrival.enforce,
            dry_run: scope.dry_run,
            fail: self.config.fail,
            headers: scope.headers,
            report: scope.report.map(|tracker| Report { tracker, upstreams_before }),
        };
        renderer(&self.config, &self.values, &mut self.scratch).plan(scope, plan);
        self.thresholds.note(&self.config, plan);
        self.ledger.recall(plan, visit);
        Ok(())
    }

    /// Decides for a request that has waited.
    fn finish(&mut self, lua: &Lua, ticket: Ticket) -> Result<Concluded> {
        let shared = self.worker.inquiry(ticket)?;
        let inquiry = &mut *shared.borrow_mut();
        self.ledger.note_answered(ticket);
        inquiry.plan.give_up();
        let (decision, ledger) = self.conclude(lua, inquiry)?;
        let hold = self.pacing.hold(&inquiry.plan, Instant::now);
        Ok((decision, ledger, hold.map(|hold| hold.as_secs_f64())))
    }

    fn conclude(&mut self, lua: &Lua, inquiry: &mut Inquiry) -> Result<(usize, LuaString)> {
        if let Some(channel) = &self.channel {
            channel.accounts.borrow_mut().keep_deposits(&inquiry.plan, Instant::now);
        }
        fall_back(&mut inquiry.plan, inquiry.visit.fail, |charges| {
            describe::charge_locally(lua, &self.charge, charges)
        })?;
        self.decisions.make(lua, &self.config, &mut self.ledger, inquiry)
    }

    /// Notes in the ledger what the inquiry has on the wire.
    fn lead(&mut self, lua: &Lua, ticket: Ticket) -> Result<LuaString> {
        self.ledger.note_asked(&self.worker.inquiry(ticket)?.borrow().plan, ticket);
        self.write_ledger(lua)
    }

    fn leader(&self, scope: usize) -> Result<Option<Ticket>> {
        Ok(self.ledger.leader(nth(&self.config.scopes, scope)?.names()))
    }

    /// Returns what was wrong, if the service did not render.
    fn report(&mut self, tracker: usize, milliseconds: f64) -> Result<Option<String>> {
        let mut renderer = renderer(&self.config, &self.values, &mut self.scratch);
        let tracker = match renderer.tracker(nth(&self.config.trackers, tracker)?) {
            Ok(tracker) => tracker,
            Err(unusable) => return Ok(Some(unusable.to_string())),
        };
        if let Some(channel) = &self.channel {
            let sample = Sample { tracker, observed_ms: convert::observed_ms(milliseconds) };
            self.worker.desk.borrow_mut().hub.report(&channel.link, sample);
        }
        Ok(None)
    }

    fn with_ledger(&mut self, text: LedgerText) -> &mut Self {
        match text {
            Some(text) => self.ledger.read(&text.as_bytes()),
            None => self.ledger.clear(),
        }
        self
    }

    fn write_ledger(&mut self, lua: &Lua) -> Result<LuaString> {
        self.ledger.write(&mut self.ledger_bytes);
        lua.create_string(&self.ledger_bytes)
    }
}

fn renderer<'a>(
    config: &'a Config,
    values: &'a Table,
    scratch: &'a mut Scratch,
) -> Renderer<'a, Values<'a>> {
    Renderer { config, variables: Values(values), scratch }
}

/// Lua counts from 1.
fn nth<T>(list: &[T], index: usize) -> Result<&T> {
    list.get(index.wrapping_sub(1)).ok_or_else(|| mlua::Error::runtime("index out of range"))
}
