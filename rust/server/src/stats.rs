//! What a server has done since it started, and what it holds.

use std::collections::BTreeMap;
use std::net::IpAddr;

use strum::{IntoStaticStr, VariantArray};

#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub decisions: BTreeMap<Answer, u64>,
    pub drops: BTreeMap<Dropped, u64>,
    pub latest_dropped_from: BTreeMap<Dropped, IpAddr>,
    /// The authentic datagrams, by the ID of each key that is taken now.
    pub by_key: BTreeMap<u64, u64>,
    /// Latency samples for trackers that there was no room for.
    pub samples_dropped: u64,
    /// Buckets that were forgotten for room before they had refilled.
    pub evictions: u64,
    pub buckets: Held,
    pub trackers: Held,
    pub replies: Held,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Held {
    pub count: usize,
    pub bound: usize,
}

/// What a request was told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Answer {
    Granted,
    Limited,
    Shed,
    /// Denied, because it names more buckets than the keys' quota.
    Full,
    /// What it was told before.
    Replayed,
}

/// Why a datagram got no decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Dropped {
    Key,
    Clock,
    Protocol,
    Malformed,
    /// It waited at this server for longer than its sender waits.
    Late,
}

impl Dropped {
    pub fn text(self) -> &'static str {
        match self {
            Self::Key => "under a key that this server does not have",
            Self::Clock => "from a clock that is over 30 s off",
            Self::Protocol => "with guards or reports in the other protocol",
            Self::Malformed => "that are not RateLimitly's",
            Self::Late => "that this server was too slow to read in time",
        }
    }
}
