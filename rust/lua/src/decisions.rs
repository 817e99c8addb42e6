//! Decisions as Lua tables. Each distinct one is made once, so that a request leaves no garbage.

use indexmap::IndexMap;
use mlua::{Lua, Result, Table};
use ratelimitly_config::{Config, printable};
use ratelimitly_engine::{Decision, Headers};
use ratelimitly_host::Counter;
use ratelimitly_worker::{Worker, counters, log_lines};

use crate::describe::lines;

/// With this many kept, all are forgotten. A client can make new ones with unusable values.
const MAX_KEPT: usize = 4096;

pub struct Decisions {
    /// The table of each kept decision, at its index plus one.
    tables: Table,
    kept: IndexMap<Decision, Vec<Counter>, foldhash::fast::RandomState>,
}

impl Decisions {
    pub fn new(tables: Table) -> Self {
        Self { tables, kept: IndexMap::default() }
    }

    /// Counts the decision, and returns the index of its table.
    pub fn keep(
        &mut self,
        lua: &Lua,
        worker: &mut Worker,
        config: &Config,
        decision: &Decision,
    ) -> Result<usize> {
        let index = match self.kept.get_index_of(decision) {
            Some(index) => index,
            None => {
                if self.kept.len() == MAX_KEPT {
                    self.kept.clear();
                }
                self.tables.raw_seti(self.kept.len() + 1, describe(lua, config, decision)?)?;
                self.kept.insert_full(decision.clone(), counters(worker, config, decision)).0
            }
        };
        self.kept[index].iter().for_each(|&counter| worker.memory.host().add(counter, 1));
        Ok(index + 1)
    }
}

fn describe(lua: &Lua, config: &Config, decision: &Decision) -> Result<Table> {
    let scope = &config.scopes[decision.scope];
    table!(lua, {
        outcome: decision.outcome.name(),
        shown: decision.shown.name(),
        status: decision.refusal.map(|refusal| scope.status.of(refusal)),
        zone: decision.at_fault.map(|name| printable(config.name_of(name))),
        retry_after: decision.retry_after_s.map(|seconds| seconds.to_string()),
        tells_wait: scope.headers != Headers::Off,
        lines: lines(lua, log_lines(config, decision))?,
        reserves: decision.reserves,
        answered: decision.answered,
        headers_changed: decision.headers_changed,
    })
}
