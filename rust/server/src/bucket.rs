//! A token bucket that refills continuously.

use ratelimitly_proto::Rate;

use crate::expiring::Expires;

/// A token is `window_ms` units and each millisecond repays `limit` units, so nothing is rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub rate: Rate,
    pub debt: u64,
    pub updated_ms: u64,
}

impl Bucket {
    /// `None` for a rate with a zero in it, or a debt of more than the bucket holds.
    pub fn new(rate: Rate, debt: u64, updated_ms: u64) -> Option<Self> {
        let bucket = Self { rate, debt, updated_ms };
        let size = bucket.units(rate.limit);
        (size > 0 && debt <= size).then_some(bucket)
    }

    pub fn refilled(self, now_ms: u64) -> Self {
        let repaid = now_ms.saturating_sub(self.updated_ms).saturating_mul(self.rate.limit.into());
        Self { debt: self.debt.saturating_sub(repaid), updated_ms: now_ms, ..self }
    }

    /// Takes the tokens and returns 0, or takes nothing and returns how many are missing.
    pub fn take(&mut self, tokens: u32) -> u32 {
        let available = self.rate.limit - self.used();
        if available < tokens {
            return tokens - available;
        }
        self.debt += self.units(tokens);
        0
    }

    pub fn used(&self) -> u32 {
        self.debt.div_ceil(self.rate.window_ms.into()) as u32
    }

    fn units(&self, tokens: u32) -> u64 {
        u64::from(tokens) * u64::from(self.rate.window_ms)
    }
}

impl Expires for Bucket {
    fn expiry_ms(&self) -> u64 {
        self.updated_ms + self.debt.div_ceil(self.rate.limit.into())
    }
}
