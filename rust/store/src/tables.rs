//! What a store must bring.

use ratelimitly_proto::{Id, InForce, Resource};

use crate::bucket::Bucket;
use crate::records::{Marks, Override, Quota};

/// A store's tables, at one moment. They may return a record that has expired.
pub trait Tables {
    /// The store's own time, which is never 0 and never steps back. All but quotas age by it.
    fn now_ms(&self) -> u64;

    fn bucket(&self, id: Id) -> Option<Bucket>;

    /// If there is no room, it forgets another bucket: see [`crate::least_used`].
    fn put_bucket(&mut self, id: Id, bucket: Bucket);

    fn marks(&self, id: Id) -> Option<Marks>;

    /// If there is no room, it forgets others: see [`Marks::worth`].
    fn put_marks(&mut self, id: Id, marks: Marks);

    fn override_of(&self, id: Id) -> Option<Override>;

    fn note_of(&self, id: Id) -> &str;

    /// With no `note`, it keeps the one that it has. Returns whether there was room.
    fn put_override(&mut self, id: Id, record: Override, note: Option<&str>) -> bool;

    /// The tokens that a bucket must have beyond those that are asked for, if the request has
    /// named it so many times before.
    fn margin(&self, _: &Resource, _named_before: u32) -> u32 {
        0
    }

    /// The wall clock, which says what period it is. A store that keeps no quotas leaves out this
    /// and the next three.
    fn unix_ms(&self) -> u64 {
        0
    }

    fn quota(&self, _: Id) -> Option<Quota> {
        None
    }

    /// How many more quotas it can hold. It never forgets one for room.
    fn room_for_quotas(&self) -> usize {
        0
    }

    fn put_quota(&mut self, _: Id, _: Quota) {}
}

/// A bucket's override, and then its ban.
pub fn in_force(tables: &impl Tables, bucket: Id) -> impl Iterator<Item = InForce> {
    let overridden = tables.override_of(bucket).map(|it| (Some(it.effect), it.until_ms));
    let banned = tables.marks(bucket).map(|marks| (None, marks.banned_until_ms));
    overridden.into_iter().chain(banned).filter_map(move |(effect, until_ms)| {
        let left_ms = until_ms.checked_sub(tables.now_ms()).filter(|&left_ms| left_ms > 0)?;
        let note = effect.map_or("", |_| tables.note_of(bucket)).into();
        Some(InForce { bucket, effect, left_ms, note })
    })
}
