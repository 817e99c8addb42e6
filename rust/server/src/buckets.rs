//! The table of buckets.

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_proto::{Id, Resource};
use ratelimitly_store::{self as store, Answer, Bucket, least_used};

use crate::expiring::{Expires, ExpiringMap};
use crate::state::{Changes, Saved};

pub(crate) struct Buckets {
    /// With this many, a new bucket takes the place of another.
    pub quota: usize,
    /// How many were forgotten for room before they had refilled.
    pub evictions: u64,
    table: ExpiringMap<Bucket>,
    /// Present if there is a state file.
    unsaved: Option<Changes>,
    /// Of the request in hand.
    now_ms: u64,
    rng: StdRng,
}

impl Buckets {
    pub fn new(rng: StdRng) -> Self {
        Self { quota: 0, evictions: 0, table: Default::default(), unsaved: None, now_ms: 0, rng }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// As [`store::charge`].
    pub fn charge(
        &mut self,
        asked: &[Resource],
        may_grant: bool,
        now_ms: u64,
        answers: &mut Vec<Answer>,
    ) -> bool {
        self.expire(now_ms, 2 * asked.len());
        self.now_ms = now_ms;
        store::charge(self, asked, may_grant, answers)
    }

    /// Looks at up to `share` buckets that may have refilled. Returns whether more are due.
    pub fn expire(&mut self, now_ms: u64, share: usize) -> bool {
        self.table.expire(now_ms, share, |id| {
            if let Some(unsaved) = &mut self.unsaved {
                unsaved.forget(id);
            }
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Id, &Bucket)> {
        self.table.after(None)
    }

    /// Starts over with all the saved buckets, whatever the quota, and notes every change from now on.
    pub fn restore(&mut self, saved: Saved) {
        self.table = saved.buckets;
        self.unsaved = Some(Changes::continuing(saved.sweep));
    }

    pub fn take_changes(&mut self) -> Changes {
        self.unsaved.as_mut().map(|unsaved| unsaved.take(&self.table)).unwrap_or_default()
    }

    /// IDs are hashes, so those that follow a random one are a random sample.
    fn make_room(&mut self) {
        let start = Id(self.rng.random());
        let sample = self.table.after(Some(start)).chain(self.table.after(None));
        let shares = sample.map(|(&id, &bucket)| ((id, bucket), bucket.share_used(self.now_ms)));
        let Some(((id, bucket), share)) = least_used(shares) else { return };
        self.evictions += u64::from(share > 0.0);
        self.table.remove(id);
        // Saved as a bucket that is full, so that a restart does not bring it back.
        Bucket::new(bucket.parts().0, 0, self.now_ms).inspect(|&full| self.note(id, full));
    }

    fn note(&mut self, id: Id, bucket: Bucket) {
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.note(id, bucket, &self.table);
        }
    }
}

impl store::Buckets for Buckets {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn get(&self, resource: &Resource) -> Option<Bucket> {
        self.table.get(resource.id).copied()
    }

    fn put(&mut self, id: Id, bucket: Bucket) {
        if self.len() >= self.quota && self.table.get(id).is_none() {
            self.make_room();
        }
        self.table.insert(id, bucket);
        self.note(id, bucket);
    }
}

impl Expires for Bucket {
    fn expiry_ms(&self) -> u64 {
        self.full_at_ms()
    }
}
