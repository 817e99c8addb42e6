//! What the next save must hold.
//!
//! Beside the records of a table that changed, it holds twice as many from a sweep that goes round and
//! round that table. A whole lap has every record in it, so the saves from before that lap can go. The
//! file thus stays within a few times the tables' size, and nothing ever copies a table at once.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use ratelimitly_proto::Id;
use strum::EnumCount;

use crate::expiring::ExpiringMap;
use crate::records::{Kind, Record, Value};

/// Keeps a lap short when few records change. They fit the page that a save writes anyway.
const SWEPT_IN_EVERY_SAVE: usize = 64;

/// Of each [`Kind`] of table.
#[derive(Default)]
pub struct Changes(pub(crate) [TableChanges; Kind::COUNT]);

#[derive(Debug, Default)]
pub(crate) struct TableChanges {
    records: BTreeMap<Id, Record>,
    /// These expire sooner than a record that the file may have, so they must be saved even once they have.
    shortened: BTreeSet<Id>,
    sweep: Sweep,
    swept: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sweep {
    pub lap: u64,
    /// The record that this lap has come to.
    pub last: Option<Id>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|table| table.records.is_empty())
    }

    /// As [`super::format::write`] takes them.
    pub(super) fn of(&self, kind: Kind) -> (impl Iterator<Item = (Id, Record)>, Sweep) {
        let TableChanges { records, sweep, .. } = &self.0[kind as usize];
        (records.iter().map(|(&id, record)| (id, record.clone())), *sweep)
    }

    /// Adds the `earlier` changes, which could not be saved.
    pub(super) fn include(&mut self, earlier: Self, now_ms: u64) {
        for (table, TableChanges { mut records, mut shortened, .. }) in
            self.0.iter_mut().zip(earlier.0)
        {
            records.retain(|id, record| !record.has_expired(now_ms) || shortened.contains(id));
            records.append(&mut table.records);
            table.shortened.append(&mut shortened);
            table.records = records;
        }
    }
}

impl TableChanges {
    pub fn continuing(sweep: Sweep) -> Self {
        Self { sweep, ..Self::default() }
    }

    pub fn note(
        &mut self,
        id: Id,
        record: Record,
        is_shortened: bool,
        table: &ExpiringMap<impl Value>,
    ) {
        self.records.insert(id, record);
        self.shortened.extend(is_shortened.then_some(id));
        let changed = self.records.len().saturating_sub(self.swept);
        if self.swept < 2 * changed {
            self.sweep(2, table);
        }
    }

    /// For a record that has expired. Its older ones in the file have too, unless it was shortened.
    pub fn forget(&mut self, id: Id) {
        if !self.shortened.contains(&id) {
            self.records.remove(&id);
        }
    }

    pub fn take(&mut self, table: &ExpiringMap<impl Value>) -> Self {
        if !self.records.is_empty() {
            self.sweep(SWEPT_IN_EVERY_SAVE, table);
        }
        mem::replace(self, Self::continuing(self.sweep))
    }

    fn sweep(&mut self, count: usize, table: &ExpiringMap<impl Value>) {
        self.swept += count;
        let mut rest = table.after(self.sweep.last);
        for _ in 0..count {
            let Some((&id, value)) = rest.next() else {
                self.sweep = Sweep { lap: self.sweep.lap + 1, last: None };
                return;
            };
            self.records.insert(id, value.record());
            self.sweep.last = Some(id);
        }
    }
}
