//! The records as tables for the store's rules, within their bounds.

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_proto::{Id, InForce, Response};
use ratelimitly_store::{Bucket, Marks, Override, Quota, Tables, in_force};

use crate::clock::Now;
use crate::records::Records;

const MAX_OVERRIDES: usize = 1 << 16;

pub(crate) struct Counts {
    pub records: Records,
    /// The most buckets, and likewise the most quotas and the most marks.
    pub bound: usize,
    /// How many buckets and marks were forgotten for room while they mattered.
    pub evictions: u64,
    /// Of the latest request. Its sender's clock agreed, so unlike the wall clock alone it may end a quota.
    pub now: Now,
    rng: StdRng,
}

impl Counts {
    pub fn new(rng: StdRng) -> Self {
        Self { records: Records::default(), bound: 0, evictions: 0, now: Now::default(), rng }
    }

    pub fn bound_of_overrides(&self) -> usize {
        self.bound.min(MAX_OVERRIDES)
    }

    /// Looks at up to `share` records of each kind that may have expired. Returns whether more are due.
    pub fn expire(&mut self, now_ms: u64, share: usize) -> bool {
        let Records { buckets, quotas, marks, overrides, charges, operations } = &mut self.records;
        buckets.expire(now_ms, share)
            | quotas.expire(self.now.unix_ms, share)
            | marks.expire(now_ms, share)
            | overrides.expire(now_ms, share)
            | charges.expire(now_ms, share)
            | operations.expire(now_ms, share)
    }

    /// The bans and overrides of as many buckets as fit a response.
    pub fn list(&self, mut after: Option<Id>, into: &mut Vec<InForce>) {
        let Records { marks, overrides, .. } = &self.records;
        let is_ban = |(_, marks): &(&Id, &Marks)| marks.banned_until_ms > self.now.monotonic_ms;
        let mut banned = marks.after(after).filter(is_ban).map(|(&id, _)| id).peekable();
        loop {
            let overridden = overrides.after(after).map(|(&id, _)| id).next();
            let Some(id) = overridden.into_iter().chain(banned.peek().copied()).min() else {
                return;
            };
            let whole = into.len();
            into.extend(in_force(self, id));
            if into.iter().map(InForce::size).sum::<usize>() > Response::LISTING_SIZE {
                return into.truncate(whole);
            }
            banned.next_if_eq(&id);
            after = Some(id);
        }
    }
}

impl Tables for Counts {
    fn now_ms(&self) -> u64 {
        self.now.monotonic_ms
    }

    fn unix_ms(&self) -> u64 {
        self.now.unix_ms
    }

    fn bucket(&self, id: Id) -> Option<Bucket> {
        self.records.buckets.get(id).copied()
    }

    fn put_bucket(&mut self, id: Id, bucket: Bucket) {
        let (table, now_ms) = (&mut self.records.buckets, self.now.monotonic_ms);
        if table.len() >= self.bound && table.get(id).is_none() {
            let (share_used, full) =
                (|it: &Bucket| it.share_used(now_ms), |it: Bucket| it.give_back(u32::MAX));
            self.evictions +=
                u64::from(table.make_room(Id(self.rng.random()), share_used, full) > 0.0);
        }
        table.put(id, bucket);
    }

    fn marks(&self, id: Id) -> Option<Marks> {
        self.records.marks.get(id).copied()
    }

    fn put_marks(&mut self, id: Id, marks: Marks) {
        let (table, now_ms) = (&mut self.records.marks, self.now.monotonic_ms);
        if table.len() >= self.bound && table.get(id).is_none() {
            let worth =
                table.make_room(Id(self.rng.random()), |it| it.worth(now_ms), |_| Marks::default());
            self.evictions += u64::from(worth > 0.0);
        }
        table.put(id, marks);
    }

    fn override_of(&self, id: Id) -> Option<Override> {
        self.records.overrides.get(id).map(|(record, _)| *record)
    }

    fn note_of(&self, id: Id) -> &str {
        self.records.overrides.get(id).map_or("", |(_, note)| note)
    }

    fn put_override(&mut self, id: Id, record: Override, note: Option<&str>) -> bool {
        let has_room = self.override_of(id).is_some()
            || self.records.overrides.len() < self.bound_of_overrides();
        if has_room {
            let note = note.unwrap_or_else(|| self.note_of(id)).into();
            self.records.overrides.put(id, (record, note));
        }
        has_room
    }

    fn quota(&self, id: Id) -> Option<Quota> {
        self.records.quotas.get(id).copied()
    }

    fn room_for_quotas(&self) -> usize {
        self.bound.saturating_sub(self.records.quotas.len())
    }

    fn put_quota(&mut self, id: Id, quota: Quota) {
        self.records.quotas.put(id, quota);
    }
}
