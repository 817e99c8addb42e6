//! Token buckets that refill continuously.

use ratelimitly_proto::{Rate, Resource, Usage};

use crate::expiring::{Expires, ExpiringMap};

pub(crate) struct Buckets(pub ExpiringMap<Bucket>);

/// A token is `window_ms` units and each millisecond repays `limit` units, so nothing is rounded.
pub(crate) struct Bucket {
    rate: Rate,
    debt: u64,
    updated_ms: u64,
}

impl Buckets {
    /// Charges every resource or none, and appends the answer to each.
    /// With `admissible` false nothing is charged, but deficits are still reported.
    pub fn charge(
        &mut self,
        asked: &[Resource],
        admissible: bool,
        now_ms: u64,
        answers: &mut Vec<Usage>,
    ) {
        self.0.expire(now_ms, asked.len());
        // Charging as we go is what makes a bucket that is named twice pay twice.
        let start = answers.len();
        for resource in asked {
            let new = || Bucket { rate: resource.rate, debt: 0, updated_ms: now_ms };
            let usable = resource.rate.limit > 0 && resource.rate.window_ms > 0;
            let deficit =
                match usable.then(|| self.0.get_or_insert(resource.id, now_ms, new)).flatten() {
                    Some(bucket) => bucket.take(resource.tokens, now_ms),
                    None => resource.tokens.max(1),
                };
            answers.push(resource.answer(0, deficit));
        }

        let answers = &mut answers[start..];
        if !admissible || answers.iter().any(|answer| answer.deficit > 0) {
            for (resource, _) in
                asked.iter().zip(&*answers).filter(|(_, answer)| answer.deficit == 0)
            {
                if let Some(bucket) = self.0.get(resource.id) {
                    bucket.debt -= bucket.units(resource.tokens.into());
                }
            }
        }
        for (resource, answer) in asked.iter().zip(answers) {
            let used = self.0.get(resource.id).map_or(resource.rate.limit, |bucket| bucket.used());
            *answer = resource.answer(used, answer.deficit);
        }
    }
}

impl Bucket {
    /// Takes the tokens and returns 0, or takes nothing and returns how many are missing.
    fn take(&mut self, tokens: u32, now_ms: u64) -> u32 {
        let repaid = (now_ms - self.updated_ms).saturating_mul(self.rate.limit.into());
        (self.debt, self.updated_ms) = (self.debt.saturating_sub(repaid), now_ms);
        let available = self.rate.limit - self.used();
        if available < tokens {
            return tokens - available;
        }
        self.debt += self.units(tokens.into());
        0
    }

    fn used(&self) -> u32 {
        self.debt.div_ceil(self.rate.window_ms.into()) as u32
    }

    fn units(&self, tokens: u64) -> u64 {
        tokens * u64::from(self.rate.window_ms)
    }
}

impl Expires for Bucket {
    fn expiry_ms(&self) -> u64 {
        self.updated_ms + self.debt.div_ceil(self.rate.limit.into())
    }
}
