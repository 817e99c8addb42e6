//! A map that finds its expired entries without a search.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use ratelimitly_proto::Id;

pub(crate) trait Expires {
    /// The time from which this entry is as good as none. A change may only make it later.
    fn expiry_ms(&self) -> u64;
}

/// Trees, because a hash table stalls every request for tens of milliseconds when it grows.
#[derive(Debug)]
pub(crate) struct ExpiringMap<V> {
    /// Each with the time of its review.
    entries: BTreeMap<Id, (V, u64)>,
    /// Each entry once, at a time no later than its expiry.
    reviews: BTreeSet<(u64, Id)>,
}

impl<V: Expires> ExpiringMap<V> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, id: Id) -> Option<&V> {
        self.entries.get(&id).map(|(value, _)| value)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut V> {
        self.entries.get_mut(&id).map(|(value, _)| value)
    }

    /// The entries in order, from the first or from the one that follows `id`.
    pub fn after(&self, id: Option<Id>) -> impl Iterator<Item = (&Id, &V)> {
        let rest =
            self.entries.range((id.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        rest.map(|(id, (value, _))| (id, value))
    }

    pub fn insert(&mut self, id: Id, value: V) {
        match self.entries.entry(id) {
            Entry::Occupied(entry) => entry.into_mut().0 = value,
            Entry::Vacant(entry) => {
                let review_ms = value.expiry_ms();
                self.reviews.insert((review_ms, id));
                entry.insert((value, review_ms));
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
                Some(value) => self.insert(id, value),
                None => removed(id),
            }
        }
        self.due(now_ms).is_some()
    }

    fn due(&self, now_ms: u64) -> Option<Id> {
        self.reviews.first().filter(|&&(due_ms, _)| due_ms <= now_ms).map(|&(_, id)| id)
    }
}

impl<V: Expires + PartialEq> PartialEq for ExpiringMap<V> {
    fn eq(&self, other: &Self) -> bool {
        self.after(None).eq(other.after(None))
    }
}

impl<V> Default for ExpiringMap<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), reviews: BTreeSet::new() }
    }
}
