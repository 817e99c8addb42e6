//! A bounded map that forgets an entry only once it says nothing.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use ratelimitly_proto::Id;

pub(crate) trait Expires {
    /// The time from which this entry is as good as none.
    fn expiry_ms(&self) -> u64;
}

pub(crate) struct ExpiringMap<V> {
    entries: HashMap<Id, V>,
    /// Each entry once, at a time no later than its expiry.
    reviews: BinaryHeap<Reverse<(u64, Id)>>,
    capacity: usize,
}

impl<V: Expires> ExpiringMap<V> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: HashMap::default(), reviews: BinaryHeap::new(), capacity }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&mut self, id: Id) -> Option<&mut V> {
        self.entries.get_mut(&id)
    }

    /// `None` if the entry is new and the map is full of entries that have not expired.
    pub fn get_or_insert(
        &mut self,
        id: Id,
        now_ms: u64,
        new: impl FnOnce() -> V,
    ) -> Option<&mut V> {
        let full = self.len() >= self.capacity;
        match self.entries.entry(id) {
            Entry::Occupied(entry) => Some(entry.into_mut()),
            Entry::Vacant(_) if full => None,
            Entry::Vacant(entry) => {
                self.reviews.push(Reverse((now_ms, id)));
                Some(entry.insert(new()))
            }
        }
    }

    /// Forgets what has expired. Short of room for `wanted` more entries it goes on until there is
    /// room; otherwise it does a bounded share, so that a mass expiry stalls no request.
    pub fn expire(&mut self, now_ms: u64, wanted: usize) {
        const SHARE: usize = 256;
        let mut reviewed = 0;
        while let Some(&Reverse((due, id))) = self.reviews.peek()
            && due <= now_ms
            && (reviewed < SHARE || self.len() + wanted > self.capacity)
        {
            self.reviews.pop();
            reviewed += 1;
            match self.entries.get(&id).map(V::expiry_ms) {
                Some(expiry) if expiry > now_ms => self.reviews.push(Reverse((expiry, id))),
                _ => drop(self.entries.remove(&id)),
            }
        }
    }

    /// When [`Self::expire`] next has work.
    pub fn next_review_ms(&self) -> Option<u64> {
        self.reviews.peek().map(|review| review.0.0)
    }
}
