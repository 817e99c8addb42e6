//! Decisions as Lua tables. Each distinct one is made once, so that a request leaves no garbage.

use indexmap::IndexSet;
use mlua::{Lua, LuaString, Result, Table};
use ratelimitly_common::Cause;
use ratelimitly_config::{Config, printable, quoted};
use ratelimitly_decision::{Decision, Headers, Ledger, Name, Plan, State, Visit};

use crate::describe::list;
use crate::inquiry::Inquiry;

/// With this many kept, all are forgotten. A client can make new ones with unusable values.
const MAX_KEPT: usize = 4096;

pub struct Decisions {
    /// The table of each kept decision, at its index plus one.
    pub tables: Table,
    /// Where the quota headers are left, by name. `false` takes one back.
    pub quota: Table,
    kept: IndexSet<Decision, foldhash::fast::RandomState>,
    /// For each scope.
    precedents: Vec<Option<Precedent>>,
    /// These three are kept for their memory.
    latest: Decision,
    bytes: Vec<u8>,
    text: String,
    /// In printable ASCII, which is all that a header's string may hold.
    zone_names: Vec<String>,
}

/// What came of the latest request whose first scope this was. Unless figures, a bill or an
/// unusable value play a part, the same states always come to the same.
#[derive(Clone, Default)]
struct Precedent {
    visit: Visit,
    states: Vec<State>,
    index: usize,
    ledger: Vec<u8>,
}

impl Precedent {
    fn covers(&self, plan: &Plan, visit: &Visit) -> bool {
        self.visit == *visit && plan.items.iter().map(|item| &item.state).eq(&self.states)
    }
}

impl Decisions {
    pub fn new(lua: &Lua, config: &Config) -> Result<Self> {
        Ok(Self {
            tables: lua.create_table()?,
            quota: lua.create_table()?,
            kept: IndexSet::default(),
            precedents: vec![None; config.scopes.len()],
            latest: Decision::default(),
            bytes: Vec::new(),
            text: String::new(),
            zone_names: config.zones.iter().map(|zone| printable(&zone.name)).collect(),
        })
    }

    /// Concludes a plan that has no open item. Returns the index of its table, and the ledger.
    pub fn make(
        &mut self,
        lua: &Lua,
        config: &Config,
        ledger: &mut Ledger,
        Inquiry { plan, visit, .. }: &Inquiry,
    ) -> Result<(usize, LuaString)> {
        let is_first = ledger.is_empty();
        if is_first
            && let Some(precedent) = &self.precedents[visit.scope]
            && precedent.covers(plan, visit)
        {
            return Ok((precedent.index, lua.create_string(&precedent.ledger)?));
        }

        ledger.conclude(plan, visit, &mut self.latest);
        if self.latest.headers_changed {
            ledger.headers(&self.zone_names, &mut self.text, |name, value| match value {
                Some(value) => self.quota.raw_set(name, value),
                None => self.quota.raw_set(name, false),
            })?;
        }
        let index = self.keep_latest(lua, config)?;
        ledger.write(&mut self.bytes);
        let is_particular = ledger.has_figures() || !ledger.bills().is_empty();
        if is_first && !is_particular && self.latest.unusable.is_none() {
            let precedent = self.precedents[visit.scope].get_or_insert_default();
            precedent.visit = *visit;
            precedent.states.clear();
            precedent.states.extend(plan.items.iter().map(|item| item.state));
            precedent.index = index;
            precedent.ledger.clone_from(&self.bytes);
        }
        Ok((index, lua.create_string(&self.bytes)?))
    }

    fn keep_latest(&mut self, lua: &Lua, config: &Config) -> Result<usize> {
        if let Some(index) = self.kept.get_index_of(&self.latest) {
            return Ok(index + 1);
        }
        if self.kept.len() == MAX_KEPT {
            self.kept.clear();
            self.precedents.fill(None);
        }
        self.tables.raw_seti(self.kept.len() + 1, describe(lua, config, &self.latest)?)?;
        self.kept.insert(self.latest.clone());
        Ok(self.kept.len())
    }
}

fn describe(lua: &Lua, config: &Config, decision: &Decision) -> Result<Table> {
    let scope = &config.scopes[decision.scope];
    let failures = decision.failure.iter().chain(&decision.trial_failure);
    table!(lua, {
        outcome: decision.outcome.name(),
        shown: decision.shown.name(),
        status: decision.refusal.map(|refusal| scope.status.of(refusal)),
        zone: decision.culprit.map(|name| printable(config.name_of(name))),
        retry_after: decision.retry_after_s.map(|seconds| seconds.to_string()),
        tells_wait: scope.headers != Headers::Off,
        counted: decision.counted,
        denials: list(lua, &decision.denials, |denial| {
            table!(lua, { zone: config.name_of(denial.name).to_string(), enforced: denial.enforced })
        })?,
        failures: failures.map(|cause| cause.name()).collect::<Vec<_>>(),
        lines: list(lua, lines(config, decision), |(cause, text)| {
            table!(lua, { cause: cause.name(), text: text })
        })?,
        answered: decision.answered,
        headers_changed: decision.headers_changed,
    })
}

/// What the error log is to say.
fn lines(config: &Config, decision: &Decision) -> Vec<(Cause, String)> {
    let scope = format!("scope {}", quoted(&config.scopes[decision.scope].name));
    let mut lines = Vec::new();
    if let Some(denial) = decision.denials.first()
        && let Some(cause) = denial.outcome.logged_as()
    {
        let kind = if matches!(denial.name, Name::Guard(_)) { "guard" } else { "zone" };
        let name = quoted(config.name_of(denial.name));
        let dry_run = if denial.enforced { "" } else { ", dry run" };
        lines.push((cause, format!("{} ({scope}, {kind} {name}{dry_run})", cause.text())));
    }
    for cause in decision.failure.into_iter().chain(decision.trial_failure) {
        lines.push((cause, format!("{} ({scope})", cause.text())));
    }
    if let Some(why) = &decision.unusable {
        lines.push((Cause::Invalid, format!("{why} ({scope})")));
    }
    lines
}
