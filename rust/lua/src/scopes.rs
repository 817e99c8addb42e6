//! A loaded configuration: what `access`, `check`, `peek` and `log` call into.

use std::cell::RefCell;
use std::rc::Rc;

use indexmap::IndexSet;
use mlua::{BString, Lua, LuaString, Result, Table, Value};
use ratelimitly_config::{Config, printable};
use ratelimitly_engine::{CheckId, Decision, Report, RequestState, ScopeOptions};
use ratelimitly_host::Moment;
use ratelimitly_worker::{Next, Scopes, Times, Worker};

use crate::convert::{self, Measured, Values};
use crate::decisions::Decisions;
use crate::describe::{self, from_one, list};
use crate::export::{Exporter, no_such_check};

/// A request's state is kept in a variable. It starts with so many bytes that Lua reads too: the
/// index in `completions` of what `log` must gather, or 0 if `log` has nothing to do.
const PREFIX: usize = 3;

/// What a request's end needs: its report, and the zones that want a final cost if it owes any.
type Completion = (Option<Report>, Option<Vec<usize>>);

/// The tables are those of `ratelimitly.core.Config`.
struct Handle {
    scopes: Scopes,
    worker: Rc<RefCell<Worker>>,
    decisions: Decisions,
    values: Table,
    headers: Table,
    completions: Table,
    completion_keys: IndexSet<Completion, foldhash::fast::RandomState>,
    /// In printable ASCII, which is all that a header's string may hold.
    zone_names: Vec<String>,
    /// The state that was written last, with its string. Most requests leave the same one.
    written: (RequestState, Option<LuaString>),
    /// These three are kept for their memory.
    decision: Decision,
    bytes: Vec<u8>,
    text: String,
}

pub fn export(core: &Exporter<Worker>) -> Result<()> {
    let shared = core.value.clone();
    core.define("configure", move |worker, lua, (source, prefix): (Value, BString)| {
        let file = source
            .as_string()
            .map(|name| convert::path(&prefix).join(convert::path(&name.as_bytes())));
        let config = match convert::config(source, file.as_deref(), convert::path(&prefix)) {
            Ok(config) => config,
            Err(problem) => return Ok(Err(problem.to_string())),
        };
        if let Some(Err(why)) = config.memory.map(|size| worker.memory.choose(size)) {
            return Ok(Err(format!("memory: {why}")));
        }
        worker.memory.shared().zip(file).inspect(|(memory, file)| memory.note_source(file));
        let described = describe::config(lua, &config)?;
        if let Some(store) = &config.store {
            let (session, _) = worker.join(store.clone());
            described.set("session", describe::session(lua, *session, store)?)?;
            Handle::export(lua, Scopes::new(config, session), shared.clone(), &described)?;
        }
        Ok(Ok(described))
    })
}

impl Handle {
    /// Adds its tables and functions to `config`.
    fn export(
        lua: &Lua,
        scopes: Scopes,
        worker: Rc<RefCell<Worker>>,
        config: &Table,
    ) -> Result<()> {
        let table =
            |name| lua.create_table().and_then(|table| config.set(name, &table).map(|()| table));
        let handle = Self {
            zone_names: scopes.config.zones.iter().map(|zone| printable(&zone.name)).collect(),
            scopes,
            worker,
            decisions: Decisions::new(table("decisions")?),
            values: table("values")?,
            headers: table("headers")?,
            completions: table("completions")?,
            completion_keys: IndexSet::default(),
            written: Default::default(),
            decision: Decision::default(),
            bytes: Vec::new(),
            text: String::new(),
        };
        let handle = Exporter { lua, table: &table("handle")?, value: Rc::new(handle.into()) };

        handle.define(
            "begin",
            |this, lua, (state, scope, enforce, upstreams, usable): (_, usize, _, _, bool)| {
                let options = this.scopes.options(scope - 1, upstreams);
                this.with(state).begin(lua, ScopeOptions { enforce, offline: !usable, ..options })
            },
        )?;
        handle.define("finish", |this, lua, (state, check, waiter): (_, _, Option<_>)| {
            this.with(state);
            waiter.inspect(|&waiter| this.scopes.state.forget(waiter));
            this.finish(lua, check, Moment::now())
        })?;
        handle.define("complete", |this, lua, (state, status, Measured(times))| {
            this.with(state).complete(lua, status, times)
        })?;
        handle.define("abandon", |this, _, state| {
            let Self { worker, scopes: Scopes { session, state, .. }, .. } = this.with(state);
            Ok(worker.borrow_mut().session(**session).engine.abandon(state, Moment::now()))
        })?;
        handle.define("metrics", |this, _, ()| {
            Ok(this.scopes.metrics(&mut this.worker.borrow_mut()))
        })?;

        handle.define("note_asked", |this, lua, (state, check, waiter)| {
            let Self { worker, scopes: Scopes { session, state, .. }, .. } = this.with(state);
            worker.borrow_mut().session(**session).engine.note_asked(check, waiter, state);
            this.write_state(lua)
        })?;
        handle.define("waiter_asking", |this, _, (state, scope): (_, usize)| {
            let Scopes { state, config, .. } = &this.with(state).scopes;
            Ok(state.waiter_asking(config.scopes[scope - 1].names()))
        })?;
        handle.define("forget", |this, lua, (state, waiter)| {
            this.with(state).scopes.state.forget(waiter);
            this.write_state(lua)
        })?;

        handle.define("reset", |this, _, scope: usize| {
            Ok(this
                .scopes
                .reset(&mut this.worker.borrow_mut(), scope - 1, Values(&this.values))
                .err())
        })?;
        handle.define("begin_peek", |this, _, scope: usize| {
            let (worker, values) = (&mut *this.worker.borrow_mut(), Values(&this.values));
            Ok(match this.scopes.begin_peek(worker, scope - 1, values) {
                Ok((check, next)) => (Some(check), next == Next::Wait, None),
                Err(why) => (None, false, Some(why)),
            })
        })?;
        handle.define("finish_peek", |this, lua, check| this.finish_peek(lua, check))
    }

    /// Returns what [`Self::finish`] does and whether to flush; or `nil` and the check to wait for.
    fn begin(
        &mut self,
        lua: &Lua,
        options: ScopeOptions,
    ) -> Result<(Option<usize>, Value, Option<f64>, bool)> {
        let now = Moment::now();
        let (check, next) =
            self.scopes.begin(&mut self.worker.borrow_mut(), options, Values(&self.values), now);
        if next == Next::Wait {
            return Ok((None, lua.pack(check)?, None, true));
        }
        let (decision, state, delay) = self.finish(lua, check, now)?;
        Ok((Some(decision), Value::String(state), delay, next == Next::FinishAndSend))
    }

    /// Returns the decision's index, the request's state, and any delay in seconds.
    fn finish(
        &mut self,
        lua: &Lua,
        check: CheckId,
        now: Moment,
    ) -> Result<(usize, LuaString, Option<f64>)> {
        let Scopes { config, session, state, listed, .. } = &mut self.scopes;
        let mut worker = self.worker.borrow_mut();
        let engine = &mut worker.session(**session).engine;
        let finished = engine.finish(check, state, now).ok_or_else(no_such_check)?;
        let delay = finished.delay;
        self.decision.clone_from(finished.decision);
        engine.count_refusals(listed, now);
        if self.decision.headers_changed {
            state.headers(&self.zone_names, &mut self.text, |name, value| match value {
                Some(value) => self.headers.raw_set(name, value),
                None => self.headers.raw_set(name, false),
            })?;
        }
        let index = self.decisions.keep(lua, &mut worker, config, &self.decision)?;
        drop(worker);
        Ok((index, self.write_state(lua)?, delay.map(|delay| delay.as_secs_f64())))
    }

    fn finish_peek(
        &mut self,
        lua: &Lua,
        check: CheckId,
    ) -> Result<std::result::Result<Table, &'static str>> {
        let (mut worker, state) = (self.worker.borrow_mut(), &mut RequestState::default());
        let engine = &mut worker.session(*self.scopes.session).engine;
        let finished = engine.finish(check, state, Moment::now()).ok_or_else(no_such_check)?;
        if let Some(cause) = finished.decision.failure {
            return Ok(Err(cause.name()));
        }
        let quotas = list(lua, finished.plan.items(), |item| {
            let quota = item.status().filter(|status| status.is_quota());
            table!(lua, {
                used: quota.map(|quota| quota.used),
                reset: quota.and(item.full_in_s()),
                zone: self.scopes.config.name_of(item.name).to_owned(),
                limit: item.shown_rate().map(|rate| rate.limit),
                remaining: item.remaining(),
                window: item.shown_window_s(),
            })
        });
        quotas.map(Ok)
    }

    /// Returns whether to flush, and what rendered unusable if anything did.
    fn complete(
        &mut self,
        lua: &Lua,
        status: u16,
        times: Option<Times>,
    ) -> Result<(bool, Option<Table>)> {
        let (worker, mut problems) = (&mut *self.worker.borrow_mut(), Vec::new());
        let has_queued =
            self.scopes.complete(worker, status, times, Values(&self.values), &mut problems);
        Ok((
            has_queued,
            (!problems.is_empty()).then(|| describe::lines(lua, problems)).transpose()?,
        ))
    }

    fn with(&mut self, text: Option<BString>) -> &mut Self {
        match text {
            Some(text) => self.scopes.state.read(text.get(PREFIX..).unwrap_or_default()),
            None => self.scopes.state.clear(),
        }
        self
    }

    /// Leaves `scopes.state` stale: call [`Self::with`] before using it again.
    fn write_state(&mut self, lua: &Lua) -> Result<LuaString> {
        let Scopes { state, config, .. } = &mut self.scopes;
        if let (written, Some(text)) = &self.written
            && written == state
        {
            return Ok(text.clone());
        }
        let mut completion = 0;
        if let (report, zones) = (state.report(), state.zones_to_charge())
            && (report.is_some() || zones.is_some())
        {
            let key = (report, zones.map(Iterator::collect));
            let (index, is_new) = self.completion_keys.insert_full(key);
            completion = index + 1;
            if is_new {
                let key = &self.completion_keys[index];
                self.completions.raw_push(describe_completion(lua, config, key)?)?;
            }
        }
        self.bytes.clear();
        self.bytes.extend(&completion.to_le_bytes()[..PREFIX]);
        state.write(&mut self.bytes);
        let text = lua.create_string(&self.bytes)?;
        std::mem::swap(&mut self.written.0, state);
        Ok(self.written.1.insert(text).clone())
    }
}

fn describe_completion(lua: &Lua, config: &Config, (report, zones): &Completion) -> Result<Table> {
    table!(lua, {
        slots: from_one(zones.iter().flatten().flat_map(|&zone| config.zones[zone].final_cost_slots())),
        tracker: report.map(|report| report.tracker + 1),
        upstreams_before: report.map(|report| report.upstreams_before),
    })
}
