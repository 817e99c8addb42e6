//! The buckets of `embedded` and of `fail local`.

use bytemuck::{Pod, Zeroable};
use ratelimitly_proto::{Id, Resource};
use ratelimitly_store::{Bucket, Buckets};

use crate::host::Locked;
use crate::table::{Key, Record};

/// Whoever asks for a bucket knows its rate, so the time at which it is full says nearly all.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct StoredBucket {
    id: Key,
    full_at_ms: u64,
    /// The units of refill that are left over in that last millisecond.
    surplus: u32,
    window_ms: u32,
}

impl Record for StoredBucket {
    fn key(&self) -> Key {
        self.id
    }
}

impl Locked<'_> {
    /// Takes a final cost, whether or not the bucket has the tokens.
    pub fn spend(&mut self, resource: Resource) {
        let bucket = self.get(&resource).or(Bucket::new(resource.rate, 0, self.now_ms));
        if let Some(bucket) = bucket.filter(|_| resource.tokens > 0) {
            self.put(
                resource.id,
                bucket.spend(Bucket::capped_final_cost(resource.rate, resource.tokens)),
            );
        }
    }
}

impl Buckets for Locked<'_> {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn get(&self, resource: &Resource) -> Option<Bucket> {
        let stored = self.host.buckets.get(self, self.host.buckets.find(self, resource.id.0)?);
        let left_ms = stored.full_at_ms.saturating_sub(self.now_ms);
        let spent = left_ms.saturating_mul(resource.rate.limit.into());
        Bucket::new(resource.rate, spent.saturating_sub(stored.surplus.into()), self.now_ms)
    }

    fn put(&mut self, id: Id, bucket: Bucket) {
        let ((rate, spent, _), host, now_ms) = (bucket.parts(), self.host, self.now_ms);
        let limit = u64::from(rate.limit);
        let (full_at_ms, surplus) = (bucket.full_at_ms(), ((limit - spent % limit) % limit) as u32);
        let stored = StoredBucket { id: id.0, full_at_ms, surplus, window_ms: rate.window_ms };
        let share_used = |other: &StoredBucket| {
            other.full_at_ms.saturating_sub(now_ms) as f64 / f64::from(other.window_ms)
        };
        if host.buckets.put(self, stored, share_used).is_some_and(|share| share > 0.0) {
            host.note_eviction();
        }
    }

    /// A request that costs nothing needs a token beside those that others like it have reserved.
    fn margin(&self, resource: &Resource, named_before: u32) -> u32 {
        if resource.tokens == 0 { self.reserved(resource.id) + named_before + 1 } else { 0 }
    }
}
