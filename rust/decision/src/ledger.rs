//! What one request remembers from scope to scope: each zone and guard is evaluated at most once,
//! none is passed over, and the request is refused at most once.

use serde::{Deserialize, Serialize};

use crate::bill::Bill;
use crate::decision::{Culprit, Visit};
use crate::item::{By, Item, Name, State};
use crate::outcome::Outcome;
use crate::plan::Plan;
use crate::quota::Quotas;

/// Stands for one wait of one light thread.
pub type Ticket = u64;

/// The host keeps it as bytes, in a place that survives internal redirects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    entries: Vec<Entry>,
    /// The items that are on the wire now.
    asked: Vec<(Name, Ticket)>,
    /// The scopes that have been counted, each with its outcome.
    pub(crate) counted: Vec<(usize, Outcome)>,
    /// The value of `$ratelimitly_outcome`.
    pub(crate) shown: Outcome,
    /// A refusal that the next `access` enforces.
    pub(crate) held: Option<Culprit>,
    /// That refusal has been sent, and the request is on its way to its error page.
    pub(crate) sent: bool,
    /// The first zone or guard that would have refused, in a dry run.
    pub(crate) tried: Option<Name>,
    pub(crate) report: Option<Report>,
    pub(crate) quotas: Quotas,
    pub(crate) bills: Vec<Bill>,
}

/// The latency report that a request owes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub tracker: usize,
    /// How many upstreams the request had used before it came to the report's scope.
    pub upstreams_before: u32,
}

/// A zone or guard that has been granted, denied or left unanswered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    name: Name,
    state: State,
    scope: usize,
    /// Only dry runs have met it so far.
    dry_run: bool,
}

impl Ledger {
    /// Replaces the contents with what [`Self::write`] wrote. Any other bytes make it empty.
    pub fn read(&mut self, bytes: &[u8]) {
        match postcard::from_bytes(bytes) {
            Ok(ledger) => *self = ledger,
            Err(_) => self.clear(),
        }
    }

    /// Replaces the contents of `out`.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.clear();
        *out = postcard::to_extend(self, std::mem::take(out)).expect("a Vec takes any bytes");
    }

    /// Whether the request has met no scope.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Keeps the memory.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.asked.clear();
        self.counted.clear();
        self.shown = Outcome::None;
        self.held = None;
        self.sent = false;
        self.tried = None;
        self.report = None;
        self.quotas.clear();
        self.bills.clear();
    }

    /// The ticket of a light thread of this request that is asking for one of these items. Another
    /// thread must wait for its answer, or the item would be charged twice.
    pub fn leader(&self, mut names: impl Iterator<Item = Name>) -> Option<Ticket> {
        let asking = |name| self.asked.iter().find(|(asked, _)| *asked == name);
        names.find_map(asking).map(|&(_, ticket)| ticket)
    }

    /// Gives the plan's items the states that earlier scopes found. What stays open is to be asked.
    pub fn recall(&self, plan: &mut Plan, visit: &Visit) {
        for item in &mut plan.items {
            let Some(entry) = self.entry(item.name) else { continue };
            if entry.binds(visit) {
                item.state = entry.state;
                item.recalled = true;
            } else {
                item.charged_locally = matches!(entry.state, State::Granted(By::Local(_)));
            }
        }
        if self.sent || (self.held.is_some() && visit.enforce && !visit.dry_run) {
            // The request is refused whatever this scope finds, so it must not be charged.
            plan.items.retain(|item| item.recalled && item.outcome(visit.fail).refusal().is_some());
        }
        plan.stop_if_refused(visit.fail);
    }

    /// Notes that the plan's open items have gone on the wire.
    pub fn note_asked(&mut self, plan: &Plan, ticket: Ticket) {
        let open = plan.items.iter().filter(|item| item.state == State::Open);
        self.asked.extend(open.map(|item| (item.name, ticket)));
    }

    /// Notes that a light thread has its answer, or was killed and never will have.
    pub fn note_answered(&mut self, ticket: Ticket) {
        self.asked.retain(|&(_, asking)| asking != ticket);
    }

    /// The report to send, now that the request has ended. A refused request has none.
    pub fn report(&self) -> Option<Report> {
        self.report.filter(|_| self.held.is_none())
    }

    /// Whether a recalled item has been met by dry runs alone.
    pub(crate) fn was_only_tried(&self, name: Name) -> bool {
        self.entry(name).is_some_and(|entry| entry.dry_run)
    }

    pub(crate) fn record(&mut self, item: &Item, visit: &Visit) {
        // What never left this worker may render better in a later scope.
        if matches!(item.state, State::Open | State::Skipped | State::Unusable { .. }) {
            return;
        }
        let dry_run = visit.dry_run || item.trial;
        let entry = Entry { name: item.name, state: item.state, scope: visit.scope, dry_run };
        match self.entries.iter_mut().find(|known| known.name == item.name) {
            Some(known) if item.recalled => known.dry_run &= dry_run,
            Some(known) => *known = entry,
            None => self.entries.push(entry),
        }
    }

    fn entry(&self, name: Name) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }
}

impl Entry {
    /// Whether the state stands for a later scope.
    ///
    /// A decision always does. So does an outage that an enforcing scope has waited out. Any other
    /// failure must not lift a limit that a different scope can still enforce.
    fn binds(&self, visit: &Visit) -> bool {
        match self.state.failure() {
            None => true,
            Some(_) if self.scope == visit.scope => true,
            Some(cause) => !self.dry_run && !cause.blames_the_request(),
        }
    }
}
