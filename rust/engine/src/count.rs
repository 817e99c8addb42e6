//! Which count of a bucket a request was admitted to.

use ratelimitly_proto::{Id, Period, Periods, Rate, Resource, Status, Terms};
use serde::{Deserialize, Serialize};

/// A quota has a count for each period, and any bucket starts a new one when it is reset. What is
/// given back goes to the count that took it, or nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Count {
    pub bucket: Id,
    pub rate: Rate,
    /// Present for a quota.
    pub period: Option<Period>,
    /// `None` if no store has said.
    pub generation: Option<u32>,
}

impl Count {
    /// With no word from the store, the period is that of this host's clock.
    pub fn of(resource: Resource, status: Option<Status>) -> Self {
        let period = resource.periods().map(|periods| match status {
            Some(status) => periods.ending_at(status.end_s),
            None => periods.current(),
        });
        let generation = status.map(|status| status.generation);
        Self { bucket: resource.id, rate: resource.rate, period, generation }
    }

    /// For an operation.
    pub fn resource(self, tokens: u32) -> Resource {
        let terms = Terms { ban_ms: 0, periods: self.period.map(Periods::only) };
        Resource { terms: Some(terms), ..Resource::of(self.bucket, self.rate, tokens) }
    }
}
