//! What a server has done since it started, and what it holds.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ratelimitly_proto::{Action, Resource};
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
    /// Buckets and bans that were forgotten for room before they had ended.
    pub evictions: u64,
    /// Requests and operations that were refused, because a new quota had no room.
    pub quotas_refused: u64,
    /// The controls that have changed something, and how many of them could not wait for the log.
    pub controls: u64,
    pub controls_unlogged: u64,
    /// By the kind of entry. A server that has a store holds none.
    pub held: BTreeMap<&'static str, Held>,
}

/// A control that has changed something, for the log.
#[derive(Clone, Debug)]
pub struct Control {
    pub action: Action,
    pub resource: Resource,
    pub key_id: u64,
    pub from: IpAddr,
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
    /// Denied, because it names more buckets than the keys allow, or a quota that there is no room for.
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
    /// The store is away.
    Store,
}

impl Dropped {
    pub fn text(self) -> &'static str {
        match self {
            Self::Key => "under a key that this server does not have",
            Self::Clock => "from a clock that is over 30 s off",
            Self::Protocol => "with guards or reports in the other protocol",
            Self::Malformed => "that are not RateLimitly's",
            Self::Late => "that this server was too slow to read in time",
            Self::Store => "that the store did not decide",
        }
    }
}
