//! Notices the mark of a wrong protocol version: guards fail while plain requests succeed.

use ratelimitly_common::Cause;
use ratelimitly_proto::Protocol;

use crate::call::Call;
use crate::notice::Notice;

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
            Err(Cause::Timeout | Cause::Mismatch) => true,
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

pub(super) fn notice(protocol: Protocol) -> Notice {
    let text = format!(
        "requests with guards get no usable reply while plain ones succeed; the likely cause is \
         protocol, which is {} here: check it with `ratelimitly doctor`",
        protocol as u8
    );
    Notice::Problem { cause: Cause::Protocol, text }
}
