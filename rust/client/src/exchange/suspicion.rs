//! Notices the mark of a wrong protocol version: guards fail while plain requests succeed.

use crate::call::{Call, Failure};

#[derive(Default)]
pub(super) struct Suspicion {
    guard_failures: u32,
    /// How often a failed guard and a plain success have followed each other. An outage
    /// beginning or ending is one such turn, so it takes two.
    turns: u32,
    latest_failed: Option<bool>,
}

impl Suspicion {
    /// Returns `true` each time the evidence adds up, and then starts over.
    pub fn observe(&mut self, call: &Call) -> bool {
        let failed = match call.outcome {
            Ok(_) => false,
            Err(Failure::Timeout | Failure::Mismatch) => true,
            Err(_) => return false,
        };
        let guarded = !call.request.blocks.guards.is_empty();
        if guarded != failed {
            *self = Self::default();
            return false;
        }
        self.guard_failures = self.guard_failures.saturating_add(failed.into());
        self.turns += u32::from(self.latest_failed.replace(failed) == Some(!failed));
        let suspect = self.guard_failures >= 3 && self.turns >= 2;
        if suspect {
            *self = Self::default();
        }
        suspect
    }
}
