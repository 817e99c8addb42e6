//! A map that removes an entry only after it expires.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use ratelimitly_proto::Id;

pub(crate) trait Expires {
    /// The time from which this entry is as good as none. A change may only make it later.
    fn expiry_ms(&self) -> u64;
}

/// Trees, because a hash table stalls every request for tens of milliseconds when it grows.
pub(crate) struct ExpiringMap<V> {
    entries: BTreeMap<Id, V>,
    /// Each entry once, at a time no later than its expiry.
    reviews: BTreeSet<(u64, Id)>,
}

impl<V: Expires> ExpiringMap<V> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, id: Id) -> Option<&V> {
        self.entries.get(&id)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut V> {
        self.entries.get_mut(&id)
    }

    /// The entries in order, from the first or from the one that follows `id`.
    pub fn after(&self, id: Option<Id>) -> impl Iterator<Item = (&Id, &V)> {
        self.entries.range((id.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    /// Returns whether the entry is new.
    pub fn insert(&mut self, id: Id, value: V) -> bool {
        let review = (value.expiry_ms(), id);
        self.entries.insert(id, value).is_none() && self.reviews.insert(review)
    }

    /// Looks at up to `share` entries that may have expired, so that a mass expiry stalls no
    /// request. Returns whether more are due.
    pub fn expire(&mut self, now_ms: u64, share: usize, mut removed: impl FnMut(Id, V)) -> bool {
        for _ in 0..share {
            let Some((due_ms, id)) = self.due(now_ms) else { break };
            self.reviews.remove(&(due_ms, id));
            let expiry_ms = self.entries[&id].expiry_ms();
            if expiry_ms > now_ms {
                self.reviews.insert((expiry_ms, id));
            } else if let Some(value) = self.entries.remove(&id) {
                removed(id, value);
            }
        }
        self.due(now_ms).is_some()
    }

    fn due(&self, now_ms: u64) -> Option<(u64, Id)> {
        self.reviews.first().copied().filter(|&(due_ms, _)| due_ms <= now_ms)
    }
}

impl<V: Expires> From<BTreeMap<Id, V>> for ExpiringMap<V> {
    fn from(entries: BTreeMap<Id, V>) -> Self {
        // One by one, since `collect` would first hold them all in a sorted list.
        let mut reviews = BTreeSet::new();
        reviews.extend(entries.iter().map(|(id, value)| (value.expiry_ms(), *id)));
        Self { entries, reviews }
    }
}

impl<V> Default for ExpiringMap<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), reviews: BTreeSet::new() }
    }
}
