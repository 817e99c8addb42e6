//! What the caller is to do about one scope.

use ratelimitly_common::Cause;
use serde::{Deserialize, Serialize};

use crate::item::{Item, State};
use crate::options::{Fail, ScopeOptions};
use crate::outcome::{Outcome, Refusal};
use crate::plan::{Plan, worst};
use crate::rule::{Ask, Name};

/// It holds no bucket's usage, so a configuration has few distinct ones and a caller can keep them.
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
    pub at_fault: Option<Name>,
    pub retry_after_s: Option<u32>,
    /// This scope has not yet counted the request with this outcome.
    pub counted: bool,
    /// Each zone and guard that denied, the worst first.
    pub denials: Vec<Denial>,
    /// Why the enforced items got no decision.
    pub failure: Option<Cause>,
    /// Why a zone with `dry_run=on` got none.
    pub dry_run_failure: Option<Cause>,
    /// What rendered unusable.
    pub unusable: Option<String>,
    /// It is a real decision, which shows that earlier failures have passed.
    pub answered: bool,
    /// The request now holds a reservation: see [`crate::Engine::abandon`].
    pub reserves: bool,
    /// [`crate::RequestState::headers`] now gives something else.
    pub headers_changed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Denial {
    pub name: Name,
    pub outcome: Outcome,
    /// It is no dry run.
    pub enforced: bool,
}

/// How a request stands, after all the scopes that it has met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Standing {
    /// The value of `$ratelimitly_outcome`.
    pub shown: Outcome,
    /// The worst refusal so far. If `check` made it, the next `access` sends it.
    pub refused: Option<Refused>,
    /// That refusal has been sent, and the request is on its way to its error page.
    pub sent: bool,
    /// The first zone or guard that would have refused, in a dry run.
    would_refuse: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Refused {
    outcome: Outcome,
    wait_s: u32,
    /// Absent if no zone or guard is at fault, as in an outage.
    name: Option<Name>,
}

impl Decision {
    /// Notes what the caller logs beside denials.
    pub(crate) fn note_problems(&mut self, plan: &Plan, fail: Fail) {
        let is_problem = |item: &&Item| {
            item.state().failure().is_some() || matches!(item.state(), State::Unusable { .. })
        };
        let fresh = || plan.items.iter().filter(is_problem).filter(|item| item.is_fresh());
        if fresh().next().is_none() {
            return;
        }
        self.failure = plan.failure();
        self.dry_run_failure = fresh()
            .filter(|item| item.dry_run && self.failure.is_none())
            .find_map(|item| item.state().failure());
        let unusable = fresh().filter(|item| matches!(item.state(), State::Unusable { .. }));
        if let Some(Ask::Unusable { why, .. }) = worst(unusable, fail).map(|item| &item.ask) {
            self.unusable = Some(why.clone());
        }
    }
}

impl Standing {
    /// Finds the scope's outcome, and whether the request is refused for it or for an earlier one.
    pub fn judge(&mut self, plan: &Plan, options: &ScopeOptions, decision: &mut Decision) {
        let worst = worst(plan.enforced(), options.fail);
        decision.outcome = worst.map_or(Outcome::None, |item| item.outcome(options.fail));
        self.shown = self.shown.max(decision.outcome);
        let refused = worst.filter(|_| decision.outcome.refusal().is_some()).map(|item| {
            let at_fault =
                item.name != Name::Label && !matches!(item.state(), State::Unanswered(_));
            Refused {
                outcome: decision.outcome,
                wait_s: item.state().wait_s(),
                name: at_fault.then_some(item.name),
            }
        });

        let unenforced = decision.denials.iter().find(|denial| !denial.enforced);
        let in_dry_run = refused.filter(|_| options.dry_run).and_then(|refused| refused.name);
        self.would_refuse =
            self.would_refuse.or(in_dry_run).or(unenforced.map(|denial| denial.name));
        if options.dry_run {
            return;
        }

        if let Some(new) = refused {
            decision.refusal = new.outcome.refusal();
            if self.refused.is_none_or(|old| (new.outcome, new.wait_s) > (old.outcome, old.wait_s))
            {
                self.refused = refused;
            }
        }
        if let Some(refused) = self.refused.filter(|_| options.enforce) {
            decision.refusal = refused.outcome.refusal();
            (self.shown, self.sent) = (refused.outcome, true);
        }
    }

    /// Fills in what the request's variables are to say.
    pub fn show(&self, decision: &mut Decision) {
        decision.shown = self.shown;
        decision.at_fault = self.refused.and_then(|refused| refused.name).or(self.would_refuse);
        decision.retry_after_s =
            self.refused.map(|refused| refused.wait_s).filter(|&wait_s| wait_s > 0);
    }
}
