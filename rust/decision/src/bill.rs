//! What a request may still owe a zone with a `final_cost`, once its response is over.

use ratelimitly_proto::{Id, Rate, Resource};
use serde::{Deserialize, Serialize};

use crate::fallback::Fail;
use crate::item::{Ask, By, Deposit, Item, Name, State};
use crate::ledger::Ledger;
use crate::plan::Plan;

/// It names the bucket as that was rendered at access time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bill {
    pub zone: usize,
    pub creditor: Creditor,
    bucket: [u8; 16],
    /// The limit and the window, of the local rate if the creditor is the host.
    rate: (u32, u32),
    cost: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Creditor {
    Servers {
        deposit: Option<Deposit>,
    },
    /// The host's own count, under `fail local`.
    Host,
}

impl Bill {
    /// The bucket, with the tokens that are still to be charged for this final cost.
    pub fn excess(&self, final_cost: u32) -> Resource {
        let rate = Rate { limit: self.rate.0, window_ms: self.rate.1 };
        Resource { id: Id(self.bucket), rate, tokens: final_cost.saturating_sub(self.cost) }
    }

    /// Whether the request has stood for a token while it was in progress.
    pub fn cost_nothing(&self) -> bool {
        self.cost == 0
    }

    fn of(item: &Item) -> Option<Self> {
        let (Name::Zone(zone), &Ask::Tokens { resource, local_rate }) = (item.name, &item.ask)
        else {
            return None;
        };
        let (creditor, rate) = match item.state {
            State::Granted(By::Local(_)) if item.charged_locally => return None,
            State::Granted(By::Local(_)) => (Creditor::Host, local_rate),
            State::Granted(_) | State::Unanswered(_) => {
                (Creditor::Servers { deposit: item.deposit }, resource.rate)
            }
            _ => return None,
        };
        let rate = (rate.limit, rate.window_ms);
        Some(Self { zone, creditor, bucket: resource.id.0, rate, cost: resource.tokens })
    }
}

impl Ledger {
    /// The bills that are still to be settled.
    pub fn bills(&self) -> &[Bill] {
        &self.bills
    }

    pub fn clear_bills(&mut self) {
        self.bills.clear();
    }

    /// A refused request owes nothing, but its bills still give back what it held. A refusal that
    /// `check` left to its caller is taken to have been sent only if the response is a 429: a
    /// handler that went on may well end in the 401 or 499 that is to be charged.
    pub fn is_refused(&self, status: u16) -> bool {
        self.sent || (self.held.is_some() && status == 429)
    }

    /// Bills the zones that this scope has decided. A dry run bills only what would have gone on.
    pub(crate) fn bill(&mut self, plan: &Plan, fail: Fail) {
        let billed = || plan.items.iter().filter(|item| item.mode.billed && !item.recalled);
        // A zone is decided again only after a scope that got no answer for it.
        self.bills.retain(|bill| {
            bill.creditor == Creditor::Host
                || billed().all(|item| item.name != Name::Zone(bill.zone))
        });
        let goes_on = |item: &&Item| item.trial || item.outcome(fail).refusal().is_none();
        self.bills.extend(billed().filter(goes_on).filter_map(Bill::of));
    }
}
