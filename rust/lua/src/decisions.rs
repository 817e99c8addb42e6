//! Decisions as Lua tables. Each distinct one is made once, so that a request leaves no garbage.

use indexmap::IndexSet;
use mlua::{Lua, Result, Table};
use ratelimitly_config::{Config, printable};
use ratelimitly_engine::{Decision, Headers};
use ratelimitly_worker::log_lines;

use crate::describe::list;

/// With this many kept, all are forgotten. A client can make new ones with unusable values.
const MAX_KEPT: usize = 4096;

pub struct Decisions {
    /// The table of each kept decision, at its index plus one.
    tables: Table,
    kept: IndexSet<Decision, foldhash::fast::RandomState>,
}

impl Decisions {
    pub fn new(tables: Table) -> Self {
        Self { tables, kept: IndexSet::default() }
    }

    /// Returns the index of the decision's table.
    pub fn keep(&mut self, lua: &Lua, config: &Config, decision: &Decision) -> Result<usize> {
        if let Some(index) = self.kept.get_index_of(decision) {
            return Ok(index + 1);
        }
        if self.kept.len() == MAX_KEPT {
            self.kept.clear();
        }
        self.tables.raw_seti(self.kept.len() + 1, describe(lua, config, decision)?)?;
        self.kept.insert(decision.clone());
        Ok(self.kept.len())
    }
}

fn describe(lua: &Lua, config: &Config, decision: &Decision) -> Result<Table> {
    let scope = &config.scopes[decision.scope];
    let failures = decision.failure.iter().chain(&decision.dry_run_failure);
    table!(lua, {
        outcome: decision.outcome.name(),
        shown: decision.shown.name(),
        status: decision.refusal.map(|refusal| scope.status.of(refusal)),
        zone: decision.at_fault.map(|name| printable(config.name_of(name))),
        retry_after: decision.retry_after_s.map(|seconds| seconds.to_string()),
        tells_wait: scope.headers != Headers::Off,
        counted: decision.counted,
        denials: list(lua, &decision.denials, |denial| {
            table!(lua, { zone: config.name_of(denial.name).to_string(), enforced: denial.enforced })
        })?,
        failures: failures.map(|cause| cause.name()).collect::<Vec<_>>(),
        lines: list(lua, log_lines(config, decision), |(cause, text)| {
            table!(lua, { cause: cause.name(), text: text })
        })?,
        answered: decision.answered,
        headers_changed: decision.headers_changed,
    })
}
