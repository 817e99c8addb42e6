//! One zone or guard, as a front end has rendered it for one request.

use std::hash::BuildHasher;
use std::time::Duration;

use ratelimitly_proto::{Guard, Rate, Resource};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub name: Name,
    pub ask: Ask,
    /// The rate as it was written, for a zone whose `burst` has put another on the wire.
    pub written_rate: Option<Rate>,
    /// A zone's `delay`: how many requests may be ahead of this one before it is delayed.
    pub delay: Option<u32>,
    pub mode: Mode,
    pub retry_after: RetryAfter,
    /// A zone with `dry_run=on`. It is asked for alone, and has no part in the outcome.
    pub dry_run: bool,
    /// Present for a guard with `shed=gradual`.
    pub gradual: Option<Gradual>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gradual {
    /// A hash of the guard's name, by which [`crate::Engine::load`] finds it.
    pub name: u64,
    /// A hash of its `fair`.
    pub tenant: Option<u64>,
    /// It is `shed=all` until this host has reported to its tracker.
    pub needs_reports: bool,
}

/// An index into the configuration's zones or guards, or into a library request's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Name {
    Zone(usize),
    Guard(usize),
    /// The scope's label, which is in a plan's rules only when it is unusable.
    Label,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ask {
    Tokens {
        resource: Resource,
        local_rate: Option<LocalRate>,
    },
    Latency(Guard),
    /// The rule does not apply to this request.
    Nothing,
    /// `why` is for the log. With `deny`, the request is refused whatever the fail policy says.
    Unusable {
        deny: bool,
        why: String,
    },
}

/// A zone's `local_rate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRate {
    pub written: Rate,
    /// As the zone's `burst` scales it.
    pub bucket: Rate,
}

/// What a worker may decide about a rule by itself. Zero turns a setting off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mode {
    pub cache_ms: u32,
    pub lease_ms: u32,
    pub credit: u16,
    pub has_final_cost: bool,
    /// What the final cost falls short of the cost by goes back.
    pub refunds: bool,
}

/// How a denied zone's wait is worked out. No reply says when a bucket refills.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RetryAfter {
    /// In whole windows, which is enough however the servers refill.
    Window,
    /// As if they refill evenly.
    #[default]
    Refill,
}

impl Rule {
    pub fn new(name: Name, ask: Ask) -> Self {
        let (written_rate, delay, mode, retry_after, dry_run, gradual) = Default::default();
        Self { name, ask, written_rate, delay, mode, retry_after, dry_run, gradual }
    }

    /// A zone with no local rate of its own.
    pub fn zone(index: usize, resource: Resource) -> Self {
        Self::new(Name::Zone(index), Ask::Tokens { resource, local_rate: None })
    }

    /// What a zone asks for.
    pub fn resource(&self) -> Option<Resource> {
        match self.ask {
            Ask::Tokens { resource, .. } => Some(resource),
            _ => None,
        }
    }

    /// Whether it is a zone that only our own stores can decide.
    pub fn has_terms(&self) -> bool {
        matches!(self.ask, Ask::Tokens { resource: Resource { terms: Some(_), .. }, .. })
    }

    /// The rate that a zone's client is told. Where a burst makes the bucket larger than the written
    /// rate, it is stated over as many windows as cover the bucket: no more can remain than the limit.
    pub fn shown_rate(&self) -> Option<Rate> {
        let bucket = self.resource()?.rate;
        let Some(Rate { limit, window_ms }) = self.written_rate else { return Some(bucket) };
        let windows = bucket.limit.div_ceil(limit.max(1)).max(1);
        Some(Rate {
            limit: limit.saturating_mul(windows),
            window_ms: window_ms.saturating_mul(windows),
        })
    }
}

impl Gradual {
    /// For names and tenants. It is the same in every worker.
    pub fn hash(text: &[u8]) -> u64 {
        foldhash::quality::FixedState::default().hash_one(text)
    }
}

impl Mode {
    pub(crate) fn is_off(self) -> bool {
        self == Self::default()
    }

    pub(crate) fn cache(self) -> Duration {
        Duration::from_millis(self.cache_ms.into())
    }

    pub(crate) fn lease(self) -> Duration {
        Duration::from_millis(self.lease_ms.into())
    }
}

impl RetryAfter {
    pub const NAMES: [(&str, Self); 2] = [("window", Self::Window), ("refill", Self::Refill)];
}
