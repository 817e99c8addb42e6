//! What a request may still owe a zone with a `final_cost`, or get back, once its response is over.

use ratelimitly_store::Bucket;
use serde::{Deserialize, Serialize};

use crate::count::Count;
use crate::item::{By, Item, State};
use crate::reservations::Reservation;
use crate::rule::{Mode, Name};

/// It names the bucket as that was rendered at access time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PendingCharge {
    pub zone: usize,
    pub creditor: Creditor,
    pub mode: Mode,
    pub reservation: Option<Reservation>,
    /// What the request was charged when it was admitted.
    pub cost: u32,
    /// The creditor's, so at the local rate if that is the host.
    pub count: Count,
    /// With terms, the servers are told by an adjustment of `recorded`. Without, the host owes them a debt.
    pub has_terms: bool,
    pub recorded: Option<Count>,
}

/// Who admitted a request, and so gets its final cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Creditor {
    Servers,
    /// The host's own count, under `fail local`.
    Host,
}

impl PendingCharge {
    pub fn of(item: &Item) -> Option<Self> {
        let (Name::Zone(zone), resource) = (item.name, item.resource()?) else { return None };
        let creditor = match item.state() {
            State::Granted(By::Local(_)) if item.was_charged_locally() => return None,
            State::Granted(By::Local(_)) if resource.periods().is_none() => Creditor::Host,
            State::Granted(_) | State::Unanswered(_) => Creditor::Servers,
            _ => return None,
        };
        Some(Self {
            zone,
            creditor,
            mode: item.mode,
            reservation: item.reservation(),
            cost: resource.tokens,
            count: Count::of(resource, item.usage().and_then(|usage| usage.status)),
            has_terms: resource.terms.is_some(),
            recorded: item.recorded(),
        })
    }

    /// The tokens that this final cost adds to `count`. A refund is negative.
    pub fn change(&self, count: Count, final_cost: u32) -> i64 {
        match final_cost.checked_sub(self.cost) {
            Some(more) if count.period.is_some() => more.into(),
            Some(more) => Bucket::capped_final_cost(count.rate, more).into(),
            None if self.mode.refunds => -i64::from(self.cost - final_cost),
            None => 0,
        }
    }
}
