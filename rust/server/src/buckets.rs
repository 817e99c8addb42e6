//! The table of buckets: who has room in it, and charging several at once.

use std::collections::BTreeMap;

use ratelimitly_proto::{Id, Rate, Resource, Usage};

use crate::bucket::Bucket;
use crate::expiring::ExpiringMap;
use crate::state::{Changes, Saved};
use crate::stats::Answer;

/// A bucket is forgotten only when it has refilled, so a full table must deny new ones. To keep a
/// flood to its own rate, the table has room for three times the quota, and a rate may hold no more
/// buckets than the quota, or than there is room left. So two rates get the whole quota each, a
/// third half of it, and so on.
#[derive(Default)]
pub(crate) struct Buckets {
    pub quota: usize,
    table: ExpiringMap<Bucket>,
    counts: BTreeMap<Rate, usize>,
    /// Present if there is a state file.
    unsaved: Option<Changes>,
    /// Scratch space: the buckets of the request in hand.
    charges: Vec<Charge>,
}

struct Charge {
    id: Id,
    is_new: bool,
    before: Bucket,
    after: Bucket,
}

impl Buckets {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Charges every resource or none, and appends the answer to each.
    /// With `admissible` false nothing is charged, but deficits are still reported.
    pub fn charge(
        &mut self,
        asked: &[Resource],
        admissible: bool,
        now_ms: u64,
        answers: &mut Vec<Usage>,
    ) -> Answer {
        self.expire(now_ms, 2 * asked.len());
        self.charges.clear();
        let start = answers.len();
        let mut outcome = if admissible { Answer::Granted } else { Answer::Shed };
        for resource in asked {
            let (deficit, denial) = match self.charge_of(resource, now_ms) {
                Ok(charge) => (charge.after.take(resource.tokens), Answer::Limited),
                Err(denial) => (resource.tokens.max(1), denial),
            };
            if deficit > 0 && outcome != Answer::Full {
                outcome = denial;
            }
            answers.push(resource.answer(0, deficit));
        }

        let is_granted = outcome == Answer::Granted;
        for (resource, answer) in asked.iter().zip(&mut answers[start..]) {
            let used = match self.charges.iter().find(|charge| charge.id == resource.id) {
                Some(charge) if is_granted => charge.after.used(),
                Some(charge) => charge.before.used(),
                None => resource.rate.limit,
            };
            *answer = resource.answer(used, answer.deficit);
        }
        while is_granted && let Some(charge) = self.charges.pop() {
            self.put(charge.id, charge.after);
        }
        outcome
    }

    /// Looks at up to `share` buckets that may have refilled. Returns whether more are due.
    pub fn expire(&mut self, now_ms: u64, share: usize) -> bool {
        self.table.expire(now_ms, share, |id, bucket| {
            match self.counts.get_mut(&bucket.rate) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.counts.remove(&bucket.rate)),
            }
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
        self.counts.clear();
        saved.buckets.values().for_each(|bucket| *self.counts.entry(bucket.rate).or_default() += 1);
        self.table = saved.buckets.into();
        self.unsaved = Some(Changes::continuing(saved.sweep));
    }

    pub fn take_changes(&mut self) -> Changes {
        self.unsaved.as_mut().map(|unsaved| unsaved.take(&self.table)).unwrap_or_default()
    }

    /// A bucket that is named twice has one charge, and so pays twice.
    fn charge_of(&mut self, resource: &Resource, now_ms: u64) -> Result<&mut Charge, Answer> {
        if let Some(index) = self.charges.iter().position(|charge| charge.id == resource.id) {
            return Ok(&mut self.charges[index]);
        }
        let (before, is_new) = match self.table.get(resource.id) {
            Some(bucket) => (bucket.refilled(now_ms), false),
            None => (Bucket::new(resource.rate, 0, now_ms).ok_or(Answer::Limited)?, true),
        };
        if is_new && !self.has_room(resource.rate) {
            return Err(Answer::Full);
        }
        let index = self.charges.len();
        self.charges.push(Charge { id: resource.id, is_new, before, after: before });
        Ok(&mut self.charges[index])
    }

    fn has_room(&self, rate: Rate) -> bool {
        let coming = self.charges.iter().filter(|charge| charge.is_new).count();
        let room_left = (3 * self.quota).saturating_sub(self.len() + coming);
        self.counts.get(&rate).unwrap_or(&0) + coming < room_left.min(self.quota)
    }

    fn put(&mut self, id: Id, bucket: Bucket) {
        if self.table.insert(id, bucket) {
            *self.counts.entry(bucket.rate).or_default() += 1;
        }
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.note(id, bucket, &self.table);
        }
    }
}
