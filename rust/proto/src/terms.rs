//! What a resource may ask of our own stores, beyond tokens from a refilling bucket.

use serde::{Deserialize, Serialize};

/// A resource that has any travels in [an operation](crate::Operation).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// A refusal blocks the bucket for this long.
    pub ban_ms: u32,
    /// Present for a quota, whose size is the resource's limit.
    pub periods: Option<Periods>,
}

/// From one Unix time until just before another, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub start_s: u32,
    pub end_s: u32,
}

/// The two periods that meet nearest to the sender's time. The store picks one by its own clock. So
/// it needs no calendar, and hosts whose clocks differ still change over together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Periods {
    /// The start of the first, that of the second, and the end of the second.
    bounds_s: [u32; 3],
    /// By the sender's clock, the second has begun.
    is_in_second: bool,
}

impl Period {
    pub fn has_begun(self, unix_ms: u64) -> bool {
        u64::from(self.start_s) * 1000 <= unix_ms
    }

    pub fn end_ms(self) -> u64 {
        u64::from(self.end_s) * 1000
    }

    pub fn length_s(self) -> u32 {
        self.end_s.saturating_sub(self.start_s)
    }

    /// As a rate's window, which a year does not fit.
    pub fn length_ms(self) -> u32 {
        self.length_s().saturating_mul(1000)
    }
}

impl Periods {
    pub fn new(bounds_s: [u32; 3], now_s: u32) -> Self {
        Self { bounds_s, is_in_second: bounds_s[1] <= now_s }
    }

    /// It leaves the store no choice.
    pub fn only(Period { start_s, end_s }: Period) -> Self {
        Self { bounds_s: [start_s, end_s, end_s], is_in_second: false }
    }

    /// By the sender's clock.
    pub fn current(self) -> Period {
        self.both()[usize::from(self.is_in_second)]
    }

    pub fn at(self, unix_ms: u64) -> Option<Period> {
        self.both()
            .into_iter()
            .find(|period| period.has_begun(unix_ms) && unix_ms < period.end_ms())
    }

    /// The one that a store has picked, which its [`crate::Status`] names by its end.
    pub fn ending_at(self, end_s: u32) -> Period {
        let [first, second] = self.both();
        if end_s <= first.end_s { first } else { second }
    }

    pub fn both(self) -> [Period; 2] {
        let [start_s, middle_s, end_s] = self.bounds_s;
        [Period { start_s, end_s: middle_s }, Period { start_s: middle_s, end_s }]
    }
}
