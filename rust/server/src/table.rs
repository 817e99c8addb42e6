//! A table whose changes go to the state file.

use std::ops::Deref;

use ratelimitly_proto::Id;
use ratelimitly_store::least_used;

use crate::expiring::ExpiringMap;
use crate::records::{Record, Value};
use crate::state::{Sweep, TableChanges};

/// It dereferences to its entries, for reading.
#[derive(Debug)]
pub(crate) struct Table<V> {
    entries: ExpiringMap<V>,
    /// Present if there is a state file.
    unsaved: Option<TableChanges>,
}

/// What saving needs of a table, whatever it holds.
pub(crate) trait AnyTable {
    fn records(&self) -> Box<dyn Iterator<Item = (Id, Record)> + '_>;

    /// From now on it notes every change.
    fn continue_from(&mut self, sweep: Sweep);

    fn take_changes(&mut self) -> TableChanges;
}

impl<V: Value> Table<V> {
    pub fn put(&mut self, id: Id, value: V) {
        let (expiry_ms, record) =
            (value.expiry_ms(), self.unsaved.as_ref().map(|_| value.record()));
        let is_shortened =
            self.entries.insert(id, value).is_some_and(|old| expiry_ms < old.expiry_ms());
        if let Some((unsaved, record)) = self.unsaved.as_mut().zip(record) {
            unsaved.note(id, record, is_shortened, &self.entries);
        }
    }

    /// Forgets the entry that is worth the least of those that follow `start`, and returns that worth.
    /// IDs are hashes, so a random start gives a random sample. The file gets the entry as `emptied`,
    /// so that a restart does not bring it back.
    pub fn make_room(
        &mut self,
        start: Id,
        worth: impl Fn(&V) -> f64,
        emptied: impl FnOnce(V) -> V,
    ) -> f64 {
        let sample = self.entries.after(Some(start)).chain(self.entries.after(None));
        let Some((id, worth)) = least_used(sample.map(|(&id, value)| (id, worth(value)))) else {
            return 0.0;
        };
        if let Some((value, unsaved)) = self.entries.remove(id).zip(self.unsaved.as_mut()) {
            unsaved.note(id, emptied(value).record(), true, &self.entries);
        }
        worth
    }

    /// Looks at up to `share` entries that may have expired. Returns whether more are due.
    pub fn expire(&mut self, now_ms: u64, share: usize) -> bool {
        self.entries.expire(now_ms, share, |id| {
            self.unsaved.iter_mut().for_each(|unsaved| unsaved.forget(id))
        })
    }

    /// These two note no change.
    pub fn load(&mut self, id: Id, value: Option<V>) {
        match value {
            Some(value) => drop(self.entries.insert(id, value)),
            None => drop(self.entries.remove(id)),
        }
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.values_mut()
    }
}

impl<V: Value> AnyTable for Table<V> {
    fn records(&self) -> Box<dyn Iterator<Item = (Id, Record)> + '_> {
        Box::new(self.entries.after(None).map(|(&id, value)| (id, value.record())))
    }

    fn continue_from(&mut self, sweep: Sweep) {
        self.unsaved = Some(TableChanges::continuing(sweep));
    }

    fn take_changes(&mut self) -> TableChanges {
        self.unsaved.as_mut().map(|unsaved| unsaved.take(&self.entries)).unwrap_or_default()
    }
}

impl<V> Deref for Table<V> {
    type Target = ExpiringMap<V>;

    fn deref(&self) -> &ExpiringMap<V> {
        &self.entries
    }
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self { entries: ExpiringMap::default(), unsaved: None }
    }
}
