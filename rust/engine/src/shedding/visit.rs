//! A request's stay at a backend.

use std::time::Duration;

use ratelimitly_host::Key;
use ratelimitly_proto::Id;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// Where a request is counted as in progress. It does not say since when, so most requests have the same one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Visit {
    pub(super) trackers: SmallVec<[Key; 1]>,
    pub(super) tenants: SmallVec<[Key; 1]>,
    waited_ms: u32,
}

/// How a request went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// How long ago it began.
    pub age: Duration,
    /// How long the backend took, without what its client added, if that is known.
    pub backend: Option<Duration>,
    /// The backend never ended the wait: the client left, or nothing connected.
    pub is_cut_short: bool,
    /// What the tracker is told.
    pub reported: Option<Duration>,
}

impl Visit {
    /// For a caller that keeps no state between a request's check and its end.
    pub fn new(tracker: Id, tenant: Option<u64>) -> Self {
        let tenants = tenant.map(|tenant| tenant_key(tracker.0, tenant)).into_iter().collect();
        Self { trackers: [tracker.0].into(), tenants, waited_ms: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.trackers.is_empty() && self.tenants.is_empty()
    }

    pub(crate) fn join(&mut self, other: Self) {
        self.trackers.extend(other.trackers);
        self.tenants.extend(other.tenants);
    }

    /// How long the request was held here: for its decisions, and by zones with a `delay`.
    pub fn waited(&self) -> Duration {
        Duration::from_millis(self.waited_ms.into())
    }

    /// It is rounded up, so that most requests still have the same visit.
    pub(crate) fn note_wait(&mut self, wait: Duration) {
        let ms = wait.as_micros().div_ceil(4000) * 4;
        self.waited_ms = self.waited_ms.saturating_add(ms.try_into().unwrap_or(u32::MAX));
    }
}

pub(super) fn tenant_key(tracker: Key, tenant: u64) -> Key {
    (u128::from_le_bytes(tracker) ^ u128::from(tenant)).to_le_bytes()
}
