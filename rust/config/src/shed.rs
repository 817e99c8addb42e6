//! `shed` and `fair`: how a guard sheds.

use crate::definitions::Definitions;
use crate::model::Scope;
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
    let trackers = &mut defined.trackers.0;
    let reported: indexmap::IndexSet<usize> =
        scopes.iter().filter_map(|scope| scope.report).collect();
    for (guard, place) in defined.guards.0.values_mut() {
        // Trackers with equal settings are one on the servers, whatever they are called.
        let is_same = |&other: &usize| {
            let [own, other] = [guard.tracker, other].map(|index| &trackers[index].0);
            (&own.service, own.settings) == (&other.service, other.settings)
        };
        let feeders: Vec<_> = reported.iter().copied().filter(is_same).collect();
        if guard.fair.is_some() && feeders.is_empty() {
            return Err(Problem::new(
                place,
                "fair needs a scope that reports to the guard's tracker",
            ));
        }
        let default = if feeders.is_empty() { Shed::All } else { Shed::Gradual };
        if *guard.shed.get_or_insert(default) == Shed::Gradual {
            feeders.into_iter().for_each(|index| trackers[index].0.is_counted = true);
        }
    }
    Ok(())
}
