//! What a host is to do about one scope, given its plan and the request's ledger.

use ratelimitly_common::Cause;
use serde::{Deserialize, Serialize};

use crate::fallback::Fail;
use crate::headers::Headers;
use crate::item::{Ask, Item, Name, State};
use crate::ledger::{Ledger, Report};
use crate::outcome::{Outcome, Refusal};
use crate::plan::{Plan, worst};

/// One request's meeting with one scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Visit {
    pub scope: usize,
    /// The host will send a refusal, as `access` does and `check` does not.
    pub enforce: bool,
    pub dry_run: bool,
    pub fail: Fail,
    pub headers: Headers,
    pub report: Option<Report>,
}

/// It holds no figures, so a configuration has few distinct ones and a host can keep them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Decision {
    pub scope: usize,
    /// Of this scope alone.
    pub outcome: Outcome,
    /// Of the request so far.
    pub shown: Outcome,
    /// Present if the request is not to go on.
    pub refusal: Option<Refusal>,
    /// The zone or guard that refused, or else the one that would have in a dry run.
    pub culprit: Option<Name>,
    pub retry_after_s: Option<u32>,
    /// The outcome is news for this scope's counter.
    pub counted: bool,
    /// Each zone and guard that denied, the worst first.
    pub denials: Vec<Denial>,
    /// Why the enforced items got no decision.
    pub failure: Option<Cause>,
    /// Why a trial zone got none.
    pub trial_failure: Option<Cause>,
    /// What rendered unusable.
    pub unusable: Option<String>,
    /// It is a real decision, which shows that earlier failures have passed.
    pub answered: bool,
    /// [`Ledger::headers`] now gives something else.
    pub headers_changed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Denial {
    pub name: Name,
    pub outcome: Outcome,
    /// It is no dry run.
    pub enforced: bool,
}

/// A refusing outcome and what caused it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Culprit {
    outcome: Outcome,
    /// Absent if no zone or guard is at fault, as in an outage.
    name: Option<Name>,
    wait_s: u32,
}

impl Ledger {
    /// Records a plan that has no open item, and replaces the contents of `decision`.
    pub fn conclude(&mut self, plan: &Plan, visit: &Visit, decision: &mut Decision) {
        let mut denials = std::mem::take(&mut decision.denials);
        denials.clear();
        *decision = Decision { scope: visit.scope, denials, ..Decision::default() };
        if self.sent {
            decision.outcome = self.shown;
        } else {
            self.list_denials(plan, visit, &mut decision.denials);
            list_troubles(plan, visit.fail, decision);
            self.judge(plan, visit, decision);
            decision.counted = self.count(visit.scope, decision.outcome);
            decision.headers_changed = self.quotas.record(plan, visit);
            self.report = self.report.or(visit.report);
            self.bill(plan, visit.fail);
            plan.items.iter().for_each(|item| self.record(item, visit));
        }
        decision.shown = self.shown;
        decision.culprit = self.held.and_then(|held| held.name).or(self.tried);
        decision.retry_after_s = self.held.map(|held| held.wait_s).filter(|&wait_s| wait_s > 0);
    }

    /// Finds the scope's outcome, and whether the request is refused for it or for an earlier one.
    fn judge(&mut self, plan: &Plan, visit: &Visit, decision: &mut Decision) {
        let found = worst(plan.enforced(), visit.fail).map(|item| Culprit::of(item, visit.fail));
        decision.outcome = found.map_or(Outcome::None, |found| found.outcome);
        self.shown = self.shown.max(decision.outcome);

        let refusing = found.filter(|found| found.outcome.refusal().is_some());
        if visit.dry_run {
            self.tried = self.tried.or(refusing.and_then(|refusing| refusing.name));
        }
        self.tried = self.tried.or_else(|| {
            decision.denials.iter().find(|denial| !denial.enforced).map(|denial| denial.name)
        });
        if visit.dry_run {
            return;
        }

        if let Some(refusing) = refusing {
            decision.refusal = refusing.outcome.refusal();
            if self.held.is_none_or(|held| refusing.rank() > held.rank()) {
                self.held = Some(refusing);
            }
        }
        if visit.enforce
            && let Some(held) = self.held
        {
            decision.refusal = held.outcome.refusal();
            self.shown = held.outcome;
            self.sent = true;
        }
    }

    /// A denial is listed when it is made, and again if it was a dry run's and is now enforced.
    fn list_denials(&self, plan: &Plan, visit: &Visit, denials: &mut Vec<Denial>) {
        loop {
            let unlisted = plan.items.iter().filter(|item| {
                let now_enforced = !visit.dry_run && !item.trial && self.was_only_tried(item.name);
                item.state.is_denied()
                    && (!item.recalled || now_enforced)
                    && denials.iter().all(|denial| denial.name != item.name)
            });
            let next = worst(unlisted.clone().filter(|item| !item.trial), visit.fail);
            let Some(item) = next.or_else(|| worst(unlisted, visit.fail)) else { return };
            denials.push(Denial {
                name: item.name,
                outcome: item.outcome(visit.fail),
                enforced: !visit.dry_run && !item.trial,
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
}

impl Culprit {
    fn of(item: &Item, fail: Fail) -> Self {
        let at_fault = item.name != Name::Label && !matches!(item.state, State::Unanswered(_));
        Self {
            outcome: item.outcome(fail),
            name: at_fault.then_some(item.name),
            wait_s: item.state.wait_s(),
        }
    }

    fn rank(self) -> (Outcome, u32) {
        (self.outcome, self.wait_s)
    }
}

/// Fills in what the host logs beside denials.
fn list_troubles(plan: &Plan, fail: Fail, decision: &mut Decision) {
    let fresh = || plan.items.iter().filter(|item| !item.recalled);
    decision.failure = plan.failure();
    decision.trial_failure = fresh()
        .filter(|item| item.trial && decision.failure.is_none())
        .find_map(|item| item.state.failure());
    decision.answered = plan.decided_by().is_some();
    let unusable = fresh().filter(|item| matches!(item.state, State::Unusable { .. }));
    if let Some(Item { ask: Ask::Nothing { why }, .. }) = worst(unusable, fail) {
        decision.unusable = Some(why.clone());
    }
}
