//! What a store keeps under a bucket's ID, beside a [`Bucket`].

use ratelimitly_proto::{Effect, Period};

use crate::bucket::Bucket;

/// The count of one period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub period: Period,
    /// That of the latest charge. It is only for a control that knows no more than the ID.
    pub limit: u32,
    pub used: u64,
    pub top_up: u64,
    /// It starts as the period's start, and rises with each reset.
    pub generation: u32,
}

/// What a ban, a reset or a top-up has left. Unlike an override, it may be forgotten for room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub banned_until_ms: u64,
    /// The two below lapse then. They are for a rate alone.
    pub kept_until_ms: u64,
    /// When it was last reset, or 0. Hosts learn from it to drop their debts.
    pub reset_ms: u64,
    /// Granted tokens that the bucket has had no room for yet.
    pub top_up: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Override {
    pub until_ms: u64,
    pub effect: Effect,
    /// The count under [`Effect::Rate`], once the bucket's own is known to start it from. It is
    /// here so that no flood can have it forgotten.
    pub bucket: Option<Bucket>,
}

impl Quota {
    /// The count for a request that asks for this `period`.
    ///
    /// Only a period that starts later starts a new count. So neither a clock that goes back, nor
    /// hosts that disagree on `period_start`, can erase one.
    pub(crate) fn of(stored: Option<Self>, period: Period, limit: u32) -> Self {
        match stored.filter(|stored| period.start_s <= stored.period.start_s) {
            Some(stored) => {
                let end_s = stored.period.end_s.max(period.end_s);
                Self { period: Period { end_s, ..stored.period }, limit, ..stored }
            }
            None => Self { period, limit, used: 0, top_up: 0, generation: period.start_s },
        }
    }

    pub(crate) fn size(self) -> u64 {
        self.top_up.saturating_add(self.limit.into())
    }

    pub(crate) fn deficit(self, wanted: u32) -> u32 {
        saturate(self.used.saturating_add(wanted.into()).saturating_sub(self.size()))
    }
}

impl Marks {
    /// From then on it is as good as none.
    pub fn expiry_ms(self) -> u64 {
        self.banned_until_ms.max(self.kept_until_ms)
    }

    /// A full table forgets the marks for which this is least: a reset first, then the shortest ban.
    pub fn worth(self, now_ms: u64) -> f64 {
        let top_up_until_ms = if self.top_up > 0 { self.kept_until_ms } else { 0 };
        self.banned_until_ms.max(top_up_until_ms).saturating_sub(now_ms) as f64
    }

    pub(crate) fn at(self, now_ms: u64) -> Self {
        match now_ms < self.kept_until_ms {
            true => self,
            false => Self { banned_until_ms: self.banned_until_ms, ..Self::default() },
        }
    }
}

pub(crate) fn saturate(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
