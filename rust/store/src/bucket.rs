//! A token bucket that refills continuously.

use ratelimitly_proto::Rate;

/// One final cost is at most this many buckets.
const MAX_FINAL_COST: u32 = 10;

/// A token is `window_ms` units and each millisecond repays `limit` units, so nothing is rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    rate: Rate,
    spent: u64,
    updated_ms: u64,
}

impl Bucket {
    /// A bucket that had `spent` so many units at that time. `None` for a rate with a zero in it.
    pub fn new(rate: Rate, spent: u64, updated_ms: u64) -> Option<Self> {
        (rate.limit > 0 && rate.window_ms > 0).then_some(Self { rate, spent, updated_ms })
    }

    /// What [`Self::new`] takes.
    pub fn parts(self) -> (Rate, u64, u64) {
        (self.rate, self.spent, self.updated_ms)
    }

    pub fn rate(self) -> Rate {
        self.rate
    }

    /// As much of a final cost as is charged.
    pub fn capped_final_cost(rate: Rate, tokens: u32) -> u32 {
        tokens.min(rate.limit.saturating_mul(MAX_FINAL_COST))
    }

    pub fn refilled(self, now_ms: u64) -> Self {
        let repaid = now_ms.saturating_sub(self.updated_ms).saturating_mul(self.rate.limit.into());
        let updated_ms = now_ms.max(self.updated_ms);
        Self { spent: self.spent.saturating_sub(repaid), updated_ms, ..self }
    }

    /// Takes the tokens whether or not it has them. What it lacks is a debt, which the refill repays.
    pub fn spend(self, tokens: u32) -> Self {
        let units = u64::from(tokens) * u64::from(self.rate.window_ms);
        Self { spent: self.spent.saturating_add(units), ..self }
    }

    /// It never holds more than its size.
    pub fn give_back(self, tokens: u32) -> Self {
        let units = u64::from(tokens) * u64::from(self.rate.window_ms);
        Self { spent: self.spent.saturating_sub(units), ..self }
    }

    /// In whole tokens, rounded up. A debt makes it more than the limit.
    pub fn used(self) -> u32 {
        self.spent.div_ceil(self.rate.window_ms.into()).try_into().unwrap_or(u32::MAX)
    }

    pub fn used_exactly(self) -> f64 {
        self.spent as f64 / f64::from(self.rate.window_ms)
    }

    /// The whole tokens by which it is short of `wanted`.
    pub fn deficit(self, wanted: u32) -> u32 {
        let needed = self.spent.div_ceil(self.rate.window_ms.into()).saturating_add(wanted.into());
        needed.saturating_sub(self.rate.limit.into()).try_into().unwrap_or(u32::MAX)
    }

    /// Until it has `wanted`, or as many as it can hold.
    pub fn wait_ms(self, wanted: u32) -> u64 {
        let may_be_spent =
            u64::from(self.rate.limit.saturating_sub(wanted)) * u64::from(self.rate.window_ms);
        self.spent.saturating_sub(may_be_spent).div_ceil(self.rate.limit.into())
    }

    /// From then on it is as good as none.
    pub fn full_at_ms(self) -> u64 {
        self.updated_ms.saturating_add(self.spent.div_ceil(self.rate.limit.into()))
    }

    /// How much of its rate it has used: 1 if it is spent.
    pub fn share_used(self, now_ms: u64) -> f64 {
        self.refilled(now_ms).used_exactly() / f64::from(self.rate.limit)
    }
}
