//! A map that finds its expired entries without a search.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use ratelimitly_proto::Id;

pub(crate) trait Expires {
    /// The time from which this entry is as good as none.
    fn expiry_ms(&self) -> u64;
}

/// Trees, because a hash table stalls every request for tens of milliseconds when it grows.
#[derive(Debug)]
pub(crate) struct ExpiringMap<V> {
    /// Each with the time of its review.
    entries: BTreeMap<Id, (V, u64)>,
    /// Each entry once, at a time no later than its expiry. One that has grown later keeps its review.
    reviews: BTreeSet<(u64, Id)>,
}

impl<V: Expires> ExpiringMap<V> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, id: Id) -> Option<&V> {
        self.entries.get(&id).map(|(value, _)| value)
    }

    /// The change may only make its expiry later.
    pub fn get_mut(&mut self, id: Id) -> Option<&mut V> {
        self.entries.get_mut(&id).map(|(value, _)| value)
    }

    /// The entries in order, from the first or from the one that follows `id`.
    pub fn after(&self, id: Option<Id>) -> impl Iterator<Item = (&Id, &V)> {
        let rest =
            self.entries.range((id.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        rest.map(|(id, (value, _))| (id, value))
    }

    /// A change may only make an entry's expiry later.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.values_mut().map(|(value, _)| value)
    }

    pub fn next_to_expire(&self) -> Option<(Id, &V)> {
        let &(_, id) = self.reviews.first()?;
        Some((id, self.get(id)?))
    }

    /// Returns the value that it replaces.
    pub fn insert(&mut self, id: Id, value: V) -> Option<V> {
        let expiry_ms = value.expiry_ms();
        match self.entries.entry(id) {
            Entry::Occupied(entry) => {
                let (old, review_ms) = entry.into_mut();
                if expiry_ms < *review_ms {
                    self.reviews.remove(&(std::mem::replace(review_ms, expiry_ms), id));
                    self.reviews.insert((expiry_ms, id));
                }
                Some(std::mem::replace(old, value))
            }
            Entry::Vacant(entry) => {
                self.reviews.insert((expiry_ms, id));
                entry.insert((value, expiry_ms));
                None
            }
        }
    }

    pub fn remove(&mut self, id: Id) -> Option<V> {
        let (value, review_ms) = self.entries.remove(&id)?;
        self.reviews.remove(&(review_ms, id));
        Some(value)
    }

    /// Looks at up to `share` entries that may have expired, so that a mass expiry stalls no
    /// request. Returns whether more are due.
    pub fn expire(&mut self, now_ms: u64, share: usize, mut removed: impl FnMut(Id)) -> bool {
        for _ in 0..share {
            let Some(id) = self.due(now_ms) else { break };
            match self.remove(id).filter(|value| value.expiry_ms() > now_ms) {
                Some(value) => drop(self.insert(id, value)),
                None => removed(id),
            }
        }
        self.due(now_ms).is_some()
    }

    fn due(&self, now_ms: u64) -> Option<Id> {
        self.reviews.first().filter(|&&(due_ms, _)| due_ms <= now_ms).map(|&(_, id)| id)
    }
}

impl<V> Default for ExpiringMap<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), reviews: BTreeSet::new() }
    }
}
