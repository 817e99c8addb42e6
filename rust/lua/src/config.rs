//! A loaded configuration: what `access`, `check` and `log` call into.

use std::rc::Rc;

use mlua::{Function, Lua, LuaString, Result, Table, UserData, UserDataMethods, UserDataRef};
use ratelimitly_client::ServerList;
use ratelimitly_config::{Config, Renderer, Thresholds};
use ratelimitly_decision::{Charge, Ledger, Report, Ticket, Visit, fall_back};
use ratelimitly_proto::Sample;

use crate::convert::{self, Values};
use crate::decisions::Decisions;
use crate::describe;
use crate::desk::{Channel, Next};
use crate::inquiry::{Inquiry, InquiryState};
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
    /// That of the request at hand. Like `scratch`, it is kept for its memory.
    ledger: Ledger,
    scratch: Vec<u8>,
}

/// A ledger as its variable holds it, or `None` while that is empty.
type LedgerText = Option<LuaString>;

/// A decision's index in the `decisions` table, and the request's ledger.
type Concluded = (usize, LuaString);

/// The same, with no decision if the request must wait; and whether anything has been queued.
type Begun = (Option<usize>, LuaString, bool);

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
            config,
            worker,
            channel: None,
            values: lua.create_table()?,
            charge,
            ledger: Ledger::default(),
            scratch: Vec::new(),
        })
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
    fn begin(&mut self, lua: &Lua, inquiry: &Inquiry, arrival: Arrival) -> Result<Begun> {
        let scope = nth(&self.config.scopes, arrival.scope)?;
        let Arrival { enforce, upstreams_before, .. } = arrival;
        {
            let InquiryState { plan, visit, .. } = &mut *inquiry.0.borrow_mut();
            *visit = Visit {
                scope: arrival.scope - 1,
                enforce,
                dry_run: scope.dry_run,
                fail: self.config.fail,
                headers: scope.headers,
                report: scope.report.map(|tracker| Report { tracker, upstreams_before }),
            };
            renderer(&self.config, &self.values, &mut self.scratch).plan(scope, plan);
            self.thresholds.note(&self.config, plan);
            self.ledger.recall(plan, visit);
        }
        let channel = self.channel.as_ref().filter(|_| arrival.usable);
        let next = self.worker.desk.borrow_mut().ask(channel, inquiry);
        let state = &mut *inquiry.0.borrow_mut();
        if next == Next::Wait {
            self.ledger.note_asked(&state.plan, state.ticket);
            return Ok((None, self.write_ledger(lua)?, true));
        }
        let (decision, ledger) = self.conclude(lua, state)?;
        Ok((Some(decision), ledger, next == Next::FlushAndConclude))
    }

    /// Decides for a request that has waited.
    fn finish(&mut self, lua: &Lua, state: &mut InquiryState) -> Result<Concluded> {
        self.ledger.note_answered(state.ticket);
        state.plan.give_up();
        self.conclude(lua, state)
    }

    fn conclude(&mut self, lua: &Lua, state: &mut InquiryState) -> Result<Concluded> {
        fall_back(&mut state.plan, state.visit.fail, |charges| self.charge_locally(lua, charges))?;
        let decision = self.decisions.make(lua, &self.config, &mut self.ledger, state)?;
        Ok((decision, self.write_ledger(lua)?))
    }

    fn charge_locally(&self, lua: &Lua, charges: &mut [Charge]) -> Result<()> {
        let tables = describe::list(lua, charges.iter(), |charge| describe::charge(lua, charge))?;
        self.charge.call::<()>(&tables)?;
        for (charge, table) in charges.iter_mut().zip(tables.sequence_values::<Table>()) {
            charge.exhausted = table?.raw_get("exhausted")?;
        }
        Ok(())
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

    fn read_ledger(&mut self, text: LedgerText) {
        match text {
            Some(text) => self.ledger.read(&text.as_bytes()),
            None => self.ledger.clear(),
        }
    }

    fn write_ledger(&mut self, lua: &Lua) -> Result<LuaString> {
        self.ledger.write(&mut self.scratch);
        lua.create_string(&self.scratch)
    }
}

impl UserData for ConfigHandle {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("describe", |lua, this, ()| this.describe(lua));
        methods.add_method("health", |lua, this, ()| {
            this.channel.as_ref().map(|channel| describe::health(lua, channel)).transpose()
        });
        methods.add_method_mut("start", |_, this, known: String| {
            this.start(&known);
            Ok(())
        });

        type Begin = (UserDataRef<Inquiry>, LedgerText, usize, bool, u32, bool);
        methods.add_method_mut("begin", |lua, this, arguments: Begin| {
            let (inquiry, ledger, scope, enforce, upstreams_before, usable) = arguments;
            this.read_ledger(ledger);
            this.begin(lua, &inquiry, Arrival { scope, enforce, upstreams_before, usable })
        });
        methods.add_method_mut(
            "finish",
            |lua, this, (inquiry, ledger): (UserDataRef<Inquiry>, _)| {
                this.read_ledger(ledger);
                this.finish(lua, &mut inquiry.0.borrow_mut())
            },
        );
        methods.add_method_mut("leader", |_, this, (ledger, scope)| {
            this.read_ledger(ledger);
            Ok(this.ledger.leader(nth(&this.config.scopes, scope)?.names()))
        });
        methods.add_method_mut("forget", |lua, this, (ledger, leader): (_, Ticket)| {
            this.read_ledger(ledger);
            this.ledger.note_answered(leader);
            this.write_ledger(lua)
        });

        methods.add_method_mut("due_report", |_, this, ledger| {
            this.read_ledger(ledger);
            let report = this.ledger.report();
            Ok(report.map(|report| (report.tracker + 1, report.upstreams_before)).unzip())
        });
        methods.add_method("threshold", |_, this, tracker| {
            Ok(nth(&this.thresholds.greatest_ms, tracker)?.map(|ms| f64::from(ms) / 1000.0))
        });
        methods.add_method_mut("report", |_, this, (tracker, ms)| this.report(tracker, ms));
    }
}

fn renderer<'a>(
    config: &'a Config,
    values: &'a Table,
    scratch: &'a mut Vec<u8>,
) -> Renderer<'a, Values<'a>> {
    Renderer { config, variables: Values(values), scratch }
}

/// Lua counts from 1.
fn nth<T>(list: &[T], index: usize) -> Result<&T> {
    list.get(index.wrapping_sub(1)).ok_or_else(|| mlua::Error::runtime("index out of range"))
}
