//! `shed` and `fair`: how a guard sheds.

use std::collections::HashSet;

use crate::definitions::Definitions;
use crate::model::{Scope, TrackerDef};
use crate::problem::Problem;
use crate::value::Field;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shed {
    Gradual,
    All,
}

impl Shed {
    pub(crate) const SETTINGS: [&str; 2] = ["shed", "fair"];

    /// `None` if the guard leaves it to the default.
    pub(crate) fn read(guard: &Field) -> Result<Option<Self>, Problem> {
        let names = [("gradual", Self::Gradual), ("all", Self::All)];
        match (guard.optional("shed", |shed| shed.choice(&names))?, guard.get("fair")) {
            (Some(Self::All), Some(fair)) => {
                Err(fair.problem("needs gradual shedding; remove it, or remove shed=all"))
            }
            (shed, _) => Ok(shed),
        }
    }
}

/// Gives each guard its default, and marks the trackers whose requests the host must count.
pub(crate) fn settle(defined: &mut Definitions, scopes: &[Scope]) -> Result<(), Problem> {
    // Trackers with equal settings are one on the servers, whatever they are called.
    let identity = |tracker: &TrackerDef| (tracker.service.clone(), tracker.settings);
    let (trackers, mut gradual) = (&mut defined.trackers.0, HashSet::new());
    let reported: HashSet<_> =
        scopes.iter().filter_map(|scope| Some(identity(&trackers[scope.report?].0))).collect();
    for (guard, place) in defined.guards.0.values_mut() {
        let tracker = identity(&trackers[guard.tracker].0);
        let is_reported = reported.contains(&tracker);
        if guard.fair.is_some() && !is_reported {
            let why = "fair needs a scope that reports to the guard's tracker";
            return Err(Problem::new(place, why));
        }
        if guard.fair.as_ref().is_some_and(|fair| fair.fixed().is_some()) {
            return Err(Problem::new(place, "fair has no variable, so all would be one tenant"));
        }
        let shed = *guard.shed.get_or_insert(if is_reported { Shed::Gradual } else { Shed::All });
        gradual.extend((shed == Shed::Gradual && is_reported).then_some(tracker));
    }
    for (tracker, _) in trackers.values_mut() {
        tracker.is_counted = gradual.contains(&identity(tracker));
    }
    Ok(())
}
