//! What one request remembers from scope to scope: each zone and guard is evaluated at most once,
//! none is passed over, and the request is refused at most once.

use serde::{Deserialize, Serialize};

use crate::charge::{Creditor, PendingCharge};
use crate::decision::{Decision, Denial, Standing};
use crate::item::{Item, State};
use crate::options::{Report, ScopeOptions};
use crate::outcome::Outcome;
use crate::plan::{Plan, worst};
use crate::reservations::Reservation;
use crate::rule::Name;
use crate::shedding::Visit;
use crate::shown::ShownQuotas;

/// The caller's number for a light thread that waits.
pub type Waiter = u64;

/// The caller keeps it as bytes, in a place that survives internal redirects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestState {
    entries: Vec<Entry>,
    /// The zones and guards that the request's light threads have on the wire now.
    asked: Vec<(Name, Waiter)>,
    /// The scopes that have counted the request, each with its outcome.
    counted: Vec<(usize, Outcome)>,
    standing: Standing,
    report: Option<Report>,
    pub(crate) visit: Visit,
    quotas: ShownQuotas,
    charges: Vec<PendingCharge>,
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

impl RequestState {
    /// Replaces the contents with what [`Self::write`] wrote. Any other bytes make it empty.
    pub fn read(&mut self, bytes: &[u8]) {
        match postcard::from_bytes(bytes) {
            Ok(state) => *self = state,
            Err(_) => self.clear(),
        }
    }

    /// Appends to `out`.
    pub fn write(&self, out: &mut Vec<u8>) {
        postcard::to_io(self, out).expect("a Vec takes any bytes");
    }

    /// Keeps the memory.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.asked.clear();
        self.counted.clear();
        self.quotas.clear();
        self.charges.clear();
        (self.standing, self.report, self.visit) = Default::default();
    }

    /// Another light thread that is asking for one of these. The caller must wait for
    /// its answer, or the zone would be charged twice.
    pub fn waiter_asking(&self, mut names: impl Iterator<Item = Name>) -> Option<Waiter> {
        let asking = |name| self.asked.iter().find(|(asked, _)| *asked == name);
        names.find_map(asking).map(|&(_, waiter)| waiter)
    }

    /// Notes that a light thread has stopped waiting, or was killed.
    pub fn forget(&mut self, waiter: Waiter) {
        self.asked.retain(|&(_, asking)| asking != waiter);
    }

    /// The report to send when the request ends. A refused request has none.
    pub fn report(&self) -> Option<Report> {
        self.report.filter(|_| self.standing.refused.is_none())
    }

    /// What to give [`crate::Engine::leave`] with that report.
    pub fn visit(&self) -> &Visit {
        &self.visit
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.standing.refused.is_some()
    }

    /// The zones for which [`crate::Engine::complete`] may want a final cost, or `None` if it has
    /// nothing to do.
    pub fn zones_to_charge(&self) -> Option<impl Iterator<Item = usize>> {
        let zones = self.charges.iter().filter(|_| !self.standing.sent).map(|charge| charge.zone);
        (!self.charges.is_empty()).then_some(zones)
    }

    /// Gives `set` each quota header for all the scopes so far. One with no value takes back what
    /// an earlier scope set. `zone_names` are in printable ASCII.
    pub fn headers<E>(
        &self,
        zone_names: &[String],
        scratch: &mut String,
        mut set: impl FnMut(&'static str, Option<&str>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.quotas.styles().try_for_each(|style| {
            style.write(self.quotas.shown(style), zone_names, scratch, &mut set)
        })
    }

    /// Gives the plan's items the states that earlier scopes found. What stays open is to be asked.
    pub(crate) fn recall(&self, plan: &mut Plan, options: &ScopeOptions) {
        for item in &mut plan.items {
            if let Some(entry) = self.entry(item.name) {
                item.recall(entry.state, entry.stands_for(options));
            }
        }
        let Standing { refused, sent, .. } = self.standing;
        // A request makes one report, which is that of its first scope that has one.
        if self.report.is_some() || refused.is_some() {
            plan.reports_to.clear();
        }
        if sent || (refused.is_some() && options.enforce && !options.dry_run) {
            // The request is refused whatever this scope finds, so it must not be charged.
            plan.items
                .retain(|item| !item.is_fresh() && item.outcome(options.fail).refusal().is_some());
        }
        plan.stop_if_refused(options.fail);
    }

    pub(crate) fn note_asked(&mut self, plan: &Plan, waiter: Waiter) {
        let open = plan.items.iter().filter(|item| item.state() == State::Open);
        self.asked.extend(open.map(|item| (item.name, waiter)));
    }

    /// Records a plan that has no open item, and replaces the contents of `decision`.
    pub(crate) fn conclude(
        &mut self,
        plan: &Plan,
        options: &ScopeOptions,
        decision: &mut Decision,
    ) {
        let mut denials = std::mem::take(&mut decision.denials);
        denials.clear();
        *decision = Decision { scope: options.scope, denials, ..Decision::default() };
        if self.standing.sent {
            decision.outcome = self.standing.shown;
        } else {
            if plan.items.iter().any(|item| item.state().is_denied()) {
                self.list_denials(plan, options, &mut decision.denials);
            }
            decision.note_problems(plan, options.fail);
            self.standing.judge(plan, options, decision);
            decision.counted = self.count(options.scope, decision.outcome);
            decision.headers_changed = self.quotas.record(plan, options);
            self.report = self.report.or(options.report);
            self.add_charges(plan, options);
            decision.reserves = plan.items.iter().any(|item| item.reservation().is_some());
            plan.items.iter().for_each(|item| self.record(item, options));
        }
        self.standing.show(decision);
    }

    /// Also returns whether the request was refused, and so owes nothing. A refusal that `check` left
    /// to its caller is taken to have been sent only if the response is a 429: a handler that went
    /// on may well end in the 401 or 499 that is to be charged.
    pub(crate) fn take_charges(&mut self, status: u16) -> (Vec<PendingCharge>, bool) {
        let is_refused = self.standing.sent || (self.standing.refused.is_some() && status == 429);
        (std::mem::take(&mut self.charges), is_refused)
    }

    pub(crate) fn reservations(&self) -> impl Iterator<Item = Reservation> {
        self.charges.iter().filter_map(|charge| charge.reservation)
    }

    /// A dry run charges only what would have gone on.
    fn add_charges(&mut self, plan: &Plan, options: &ScopeOptions) {
        let may_owe = |item: &&Item| item.mode.has_final_cost || options.takes_final_costs;
        let items = || plan.items.iter().filter(may_owe).filter(|item| item.is_fresh());
        // A zone is decided again only after a scope that got no answer for it.
        self.charges.retain(|charge| {
            charge.creditor == Creditor::Host
                || items().all(|item| item.name != Name::Zone(charge.zone))
        });
        let goes_on = |item: &&Item| item.dry_run || item.outcome(options.fail).refusal().is_none();
        self.charges.extend(items().filter(goes_on).filter_map(PendingCharge::of));
    }

    /// A denial is listed when it is made, and again if it was a dry run's and is now enforced.
    fn list_denials(&self, plan: &Plan, options: &ScopeOptions, denials: &mut Vec<Denial>) {
        loop {
            let unlisted = plan.items.iter().filter(|item| {
                let now_enforced = !options.dry_run
                    && !item.dry_run
                    && self.entry(item.name).is_some_and(|entry| entry.dry_run);
                item.state().is_denied()
                    && (item.is_fresh() || now_enforced)
                    && denials.iter().all(|denial| denial.name != item.name)
            });
            let next = worst(unlisted.clone().filter(|item| !item.dry_run), options.fail);
            let Some(item) = next.or_else(|| worst(unlisted, options.fail)) else { return };
            denials.push(Denial {
                name: item.name,
                outcome: item.outcome(options.fail),
                enforced: !options.dry_run && !item.dry_run,
            });
        }
    }

    /// Returns whether the scope has not been counted with this outcome yet.
    fn count(&mut self, scope: usize, outcome: Outcome) -> bool {
        let news = outcome != Outcome::None && !self.counted.contains(&(scope, outcome));
        if news {
            self.counted.push((scope, outcome));
        }
        news
    }

    fn record(&mut self, item: &Item, options: &ScopeOptions) {
        // What never left this worker may render better in a later scope.
        if matches!(item.state(), State::Open | State::Skipped | State::Unusable { .. }) {
            return;
        }
        let dry_run = options.dry_run || item.dry_run;
        let entry = Entry { name: item.name, state: item.state(), scope: options.scope, dry_run };
        match self.entries.iter_mut().find(|known| known.name == item.name) {
            Some(known) if !item.is_fresh() => known.dry_run &= dry_run,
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
    fn stands_for(&self, options: &ScopeOptions) -> bool {
        match self.state.failure() {
            None => true,
            Some(_) if self.scope == options.scope => true,
            Some(cause) => !self.dry_run && !cause.blames_the_request(),
        }
    }
}
