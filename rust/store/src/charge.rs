//! Charging several buckets at once, all or nothing.

use ratelimitly_proto::{Id, Resource, Usage};

use crate::bucket::Bucket;

/// A store's table of buckets, at one moment.
pub trait Buckets {
    fn now_ms(&self) -> u64;

    fn get(&self, resource: &Resource) -> Option<Bucket>;

    /// If there is no room, it forgets another bucket: see [`crate::least_used`].
    fn put(&mut self, id: Id, bucket: Bucket);

    /// The tokens that a bucket must have beyond those that are asked for, if the request has
    /// named it so many times before.
    fn margin(&self, _: &Resource, _named_before: u32) -> u32 {
        0
    }
}

/// What one resource is told.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub usage: Usage,
    /// The bucket as the request leaves it. `None` for a rate with a zero in it, which grants nothing.
    pub bucket: Option<Bucket>,
    /// As it would be after this resource and those before it.
    charged: Option<Bucket>,
}

/// Charges every resource or none, and replaces the contents of `answers`. Returns whether all would
/// fit. Unless it `may_grant`, nothing is charged even so. A bucket that is named twice pays twice.
pub fn charge(
    table: &mut impl Buckets,
    asked: &[Resource],
    may_grant: bool,
    answers: &mut Vec<Answer>,
) -> bool {
    answers.clear();
    for resource in asked {
        answers.push(try_one(table, resource, answers));
    }
    let fits = answers.iter().all(|answer| answer.usage.deficit == 0);
    for (index, resource) in asked.iter().enumerate() {
        if fits && may_grant {
            let charged = latest(answers, resource.id).and_then(|answer| answer.charged);
            answers[index].bucket = charged;
            charged
                .filter(|_| resource.tokens > 0)
                .inspect(|&bucket| table.put(resource.id, bucket));
        }
        let answer = &mut answers[index];
        answer.usage.used = answer.bucket.map_or(resource.rate.limit, Bucket::used);
    }
    fits
}

fn try_one(table: &impl Buckets, resource: &Resource, earlier: &[Answer]) -> Answer {
    let (bucket, so_far) = match latest(earlier, resource.id) {
        Some(answer) => (answer.bucket, answer.charged),
        None => {
            let bucket = table.get(resource).or(Bucket::new(resource.rate, 0, 0));
            let bucket = bucket.map(|bucket| bucket.refilled(table.now_ms()));
            (bucket, bucket)
        }
    };
    let named_before = earlier.iter().filter(|answer| answer.usage.id == resource.id).count();
    let wanted = resource.tokens.saturating_add(table.margin(resource, named_before as u32));
    let deficit = so_far.map_or(wanted.max(1), |bucket| bucket.deficit(wanted));
    let charged = so_far.map(|bucket| bucket.spend(if deficit == 0 { resource.tokens } else { 0 }));
    Answer { usage: resource.answer(0, deficit), bucket, charged }
}

fn latest(answers: &[Answer], id: Id) -> Option<&Answer> {
    answers.iter().rfind(|answer| answer.usage.id == id)
}
