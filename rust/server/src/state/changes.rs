//! What the next save must hold.
//!
//! Beside the buckets that changed, it holds twice as many from a sweep that goes round and round
//! the table. A whole lap has every bucket in it, so the saves from before that lap can go. The file
//! thus stays within a few times the table's size, and nothing ever copies the table at once.

use std::collections::BTreeMap;
use std::mem;

use ratelimitly_proto::Id;
use ratelimitly_store::Bucket;

use crate::expiring::{Expires, ExpiringMap};

/// Keeps a lap short when few buckets change. They fit the page that a save writes anyway.
const SWEPT_IN_EVERY_SAVE: usize = 64;

#[derive(Default)]
pub struct Changes {
    pub(super) buckets: BTreeMap<Id, Bucket>,
    pub(super) sweep: Sweep,
    swept: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sweep {
    pub lap: u64,
    /// The bucket that this lap has come to.
    pub last: Option<Id>,
}

impl Changes {
    pub(crate) fn continuing(sweep: Sweep) -> Self {
        Self { sweep, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    pub(crate) fn note(&mut self, id: Id, bucket: Bucket, table: &ExpiringMap<Bucket>) {
        self.buckets.insert(id, bucket);
        let changed = self.buckets.len().saturating_sub(self.swept);
        if self.swept < 2 * changed {
            self.sweep(2, table);
        }
    }

    /// For a bucket that has refilled. Its older records say so too by now.
    pub(crate) fn forget(&mut self, id: Id) {
        self.buckets.remove(&id);
    }

    pub(crate) fn take(&mut self, table: &ExpiringMap<Bucket>) -> Self {
        if !self.is_empty() {
            self.sweep(SWEPT_IN_EVERY_SAVE, table);
        }
        mem::replace(self, Self::continuing(self.sweep))
    }

    /// Adds the `earlier` changes, which could not be saved.
    pub(super) fn include(&mut self, mut earlier: Self, now_ms: u64) {
        earlier.buckets.retain(|_, bucket| bucket.expiry_ms() > now_ms);
        earlier.buckets.append(&mut self.buckets);
        self.buckets = earlier.buckets;
    }

    fn sweep(&mut self, count: usize, table: &ExpiringMap<Bucket>) {
        self.swept += count;
        let mut rest = table.after(self.sweep.last);
        for _ in 0..count {
            let Some((&id, &bucket)) = rest.next() else {
                self.sweep = Sweep { lap: self.sweep.lap + 1, last: None };
                return;
            };
            self.buckets.insert(id, bucket);
            self.sweep.last = Some(id);
        }
    }
}
