//! Notices the mark of a wrong protocol version: guards fail while plain requests succeed.

use ratelimitly_common::Cause;
use ratelimitly_proto::Protocol;

use crate::call::Call;
use crate::notice::Notice;

#[derive(Default)]
pub(super) struct ProtocolMismatch {
    evidence: Evidence,
    /// The log has been told, and no request with a guard has been answered since.
    is_logged: bool,
}

#[derive(Default)]
struct Evidence {
    guard_failures: u32,
    /// How often a failed guarded request and an answered plain one have alternated. An outage
    /// beginning or ending is one such turn, so it takes two.
    turns: u32,
    latest_failed: Option<bool>,
}

impl ProtocolMismatch {
    /// Gives a notice for the log each time they have alternated enough, and a recovery once a guard is answered.
    pub fn observe(&mut self, call: &Call, protocol: Protocol) -> Option<Notice> {
        if self.evidence.add(call) {
            self.is_logged = true;
            return Some(problem(protocol));
        }
        if self.is_logged && call.is_guarded() && call.outcome.is_ok() {
            self.is_logged = false;
            return Some(Notice::Recovered { cause: Cause::Protocol });
        }
        None
    }
}

impl Evidence {
    /// Returns `true` once they have alternated often enough, and then counts from zero.
    fn add(&mut self, call: &Call) -> bool {
        let failed = match call.outcome {
            Ok(_) => false,
            Err(Cause::Timeout | Cause::Mismatch) => true,
            Err(_) => return false,
        };
        if call.is_guarded() != failed {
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

fn problem(protocol: Protocol) -> Notice {
    let text = format!(
        "requests with guards get no usable reply while plain ones succeed; the likely cause is \
         protocol, which is {} here: check it with `ratelimitly doctor`",
        protocol as u8
    );
    Notice::Problem { cause: Cause::Protocol, text }
}
