//! What a request may still owe a zone with a `final_cost`, once its response is over.

use ratelimitly_proto::{Id, Rate, Resource};
use serde::{Deserialize, Serialize};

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
    bucket: [u8; 16],
    /// The limit and the window, of the local rate if the creditor is the host.
    rate: (u32, u32),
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
            State::Granted(By::Local(_)) => Creditor::Host,
            State::Granted(_) | State::Unanswered(_) => Creditor::Servers,
            _ => return None,
        };
        let (mode, reservation) = (item.mode, item.reservation());
        let rate = (resource.rate.limit, resource.rate.window_ms);
        Some(Self {
            zone,
            creditor,
            mode,
            reservation,
            cost: resource.tokens,
            bucket: resource.id.0,
            rate,
        })
    }

    /// The bucket, with the tokens that are still to be charged for this final cost.
    pub fn excess(&self, final_cost: u32) -> Resource {
        let rate = Rate { limit: self.rate.0, window_ms: self.rate.1 };
        Resource { id: Id(self.bucket), rate, tokens: final_cost.saturating_sub(self.cost) }
    }
}
