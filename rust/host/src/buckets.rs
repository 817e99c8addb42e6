//! The buckets of `embedded` and of `fail local`, as tables for the store's rules.

use bytemuck::{Pod, Zeroable};
use ratelimitly_proto::{Id, Rate, Resource};
use ratelimitly_store::{Bucket, Marks, Override, Quota, Tables};

use crate::host::Locked;
use crate::moment::Moment;
use crate::table::{Key, Record};

/// It keeps three quarters of its ID, so as to fit 32 bytes. The time at which it is full says nearly all.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct StoredBucket {
    id: [u8; 12],
    limit: u32,
    full_at_ms: u64,
    /// The units of refill that are left over in that last millisecond.
    surplus: u32,
    window_ms: u32,
}

impl Record for StoredBucket {
    fn key(&self) -> Key {
        let mut key = Key::default();
        key[..self.id.len()].copy_from_slice(&self.id);
        key
    }
}

impl StoredBucket {
    pub fn new(Id([id @ .., _, _, _, _]): Id, bucket: Bucket) -> Self {
        let ((Rate { limit, window_ms }, spent, _), full_at_ms) =
            (bucket.parts(), bucket.full_at_ms());
        let surplus = (spent.next_multiple_of(limit.into()) - spent) as u32;
        Self { id, limit, full_at_ms, surplus, window_ms }
    }

    /// `None` for one that is all zeros.
    pub fn at(&self, now_ms: u64) -> Option<Bucket> {
        let spent = self.full_at_ms.saturating_sub(now_ms).saturating_mul(self.limit.into());
        let rate = Rate { limit: self.limit, window_ms: self.window_ms };
        Bucket::new(rate, spent.saturating_sub(self.surplus.into()), now_ms)
    }
}

impl Tables for Locked<'_> {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn bucket(&self, Id([id @ .., _, _, _, _]): Id) -> Option<Bucket> {
        let (table, key) = (&self.host.buckets, StoredBucket { id, ..Zeroable::zeroed() }.key());
        table.get(self, table.find(self, key)?).at(self.now_ms)
    }

    fn put_bucket(&mut self, id: Id, bucket: Bucket) {
        let (host, now_ms) = (self.host, self.now_ms);
        let share_used = |other: &StoredBucket| {
            other.full_at_ms.saturating_sub(now_ms) as f64 / f64::from(other.window_ms)
        };
        let forgotten = host.buckets.put(self, StoredBucket::new(id, bucket), share_used);
        if forgotten.is_some_and(|share| share > 0.0) {
            host.note_eviction();
        }
    }

    fn marks(&self, id: Id) -> Option<Marks> {
        self.host.controls.marks(self, id)
    }

    fn put_marks(&mut self, id: Id, marks: Marks) {
        self.host.controls.put_marks(self, id, marks);
    }

    fn override_of(&self, id: Id) -> Option<Override> {
        self.host.controls.override_of(self, id)
    }

    fn note_of(&self, id: Id) -> &str {
        self.host.controls.note_of(self, id)
    }

    fn put_override(&mut self, id: Id, record: Override, note: Option<&str>) -> bool {
        self.host.controls.put_override(self, id, record, note)
    }

    fn unix_ms(&self) -> u64 {
        self.now_ms.saturating_sub(Moment::BOOT.as_ms())
    }

    fn quota(&self, id: Id) -> Option<Quota> {
        self.host.quotas.as_ref()?.borrow().get(&id).copied()
    }

    fn room_for_quotas(&self) -> usize {
        if self.host.quotas.is_some() { usize::MAX } else { 0 }
    }

    fn put_quota(&mut self, id: Id, quota: Quota) {
        self.host.quotas.as_ref().map(|quotas| quotas.borrow_mut().insert(id, quota));
    }

    /// A request that costs nothing needs a token beside those that others like it have reserved.
    fn margin(&self, resource: &Resource, named_before: u32) -> u32 {
        if resource.tokens == 0 { self.reserved(resource.id) + named_before + 1 } else { 0 }
    }
}
