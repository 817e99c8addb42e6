//! What a request may still owe a zone with a `final_cost`, or get back, once its response is over.

use ratelimitly_proto::{Rate, Restriction};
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
    /// The override's, if it was admitted at another rate.
    other_rate: Option<Rate>,
    /// An override let it past a rate, which took nothing.
    is_uncounted: bool,
    pub telling: Telling,
}

/// How the servers learn of the final cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Telling {
    /// The host owes it, and pays it with plain charges.
    Debt,
    /// Our own servers have the cost in this count, and take the difference.
    Difference(Count),
    /// They have nothing yet. See [`Item::is_recorded_at_its_end`].
    Whole(Count),
    Never,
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
        let count = Count::of(resource, item.status());
        let restriction = item.status().map(|status| status.restriction).unwrap_or_default();
        let other_rate = item.status().filter(|_| restriction == Restriction::OtherRate);
        let telling = match item.recorded() {
            Some(recorded) if item.is_recorded_at_its_end() => Telling::Whole(recorded),
            Some(recorded) => Telling::Difference(recorded),
            None if resource.terms.is_some() || creditor == Creditor::Host => Telling::Never,
            // A debt would be reckoned by the zone's own rate.
            None if other_rate.is_some() => Telling::Difference(count),
            None => Telling::Debt,
        };
        Some(Self {
            zone,
            creditor,
            mode: item.mode,
            reservation: item.reservation(),
            cost: resource.tokens,
            count,
            other_rate: other_rate.map(|status| status.rate),
            is_uncounted: restriction == Restriction::Allowed && count.period.is_none(),
            telling,
        })
    }

    /// The tokens that this final cost adds to `count`. A refund is negative.
    pub fn change(&self, count: Count, final_cost: u32) -> i64 {
        match final_cost.checked_sub(self.cost) {
            _ if self.is_uncounted => 0,
            Some(more) if count.period.is_some() => more.into(),
            Some(more) => {
                Bucket::capped_final_cost(self.other_rate.unwrap_or(count.rate), more).into()
            }
            None if self.mode.refunds => -i64::from(self.cost - final_cost),
            None => 0,
        }
    }
}
