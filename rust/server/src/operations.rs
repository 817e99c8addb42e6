//! Making each operation take effect once, however often it comes.
//!
//! One that has taken effect leaves a [`Receipt`], which goes into the state file with its effect.
//! A datagram is taken for only a minute by its timestamp, and a receipt lasts longer.

use ratelimitly_proto::{Action, Id, Operation, Periods, Progress, Resource, Response, Terms};
use ratelimitly_store::{apply, in_force};

use crate::counts::Counts;
use crate::records::{Receipt, Records};

/// A datagram can be replayed for this long.
const REPLAYABLE_MS: u64 = 2 * crate::decider::MAX_SKEW_MS;
/// A gateway that has had no reply sends an operation again, or cancels a charge, for this long.
const LIFETIME_MS: u64 = 600_000;
/// Past this, the oldest charge is forgotten, and its replay would be charged again.
const MAX_CHARGES: usize = 200_000;
/// Past this, the oldest operation is forgotten if it can no longer be replayed, and otherwise new ones wait.
pub(crate) const MAX_OPERATIONS: usize = 500_000;

/// What an operation has come to, beside its response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Done {
    Changed,
    Nothing,
}

impl Records {
    /// After a restart, so that no downtime has an operation forgotten before its gateway is back.
    pub fn renew_receipts(&mut self, now_ms: u64) {
        let receipts = self.charges.values_mut().chain(self.operations.values_mut());
        receipts.for_each(|receipt| receipt.expiry_ms = now_ms + LIFETIME_MS);
    }
}

impl Counts {
    /// Notes that the charge with this ID has been made, or that it must never be.
    pub fn note_charge(&mut self, id: Id, is_cancelled: bool) {
        let receipt = Receipt { is_cancelled, ..self.receipt() };
        let table = &mut self.records.charges;
        if let Some((oldest, _)) = table.next_to_expire().filter(|_| table.len() >= MAX_CHARGES) {
            table.load(oldest, None);
        }
        table.put(id, receipt);
    }

    /// Answers a charge that has been made already, as of the period that it went to.
    pub fn repeat_charge(&mut self, receipt: Receipt, asked: &[Resource], into: &mut Response) {
        let unix_ms = std::mem::replace(&mut self.now.unix_ms, receipt.unix_ms);
        into.usages.extend(asked.iter().map(|resource| apply(self, &Action::Read, resource).usage));
        self.now.unix_ms = unix_ms;
    }

    /// Carries out any operation but a charge. One that `may_be_forgotten` was sent before this
    /// server started, so it may have taken effect without leaving a receipt in the state file.
    pub fn operate(
        &mut self,
        Operation { id, action }: &Operation,
        asked: &[Resource],
        may_be_forgotten: bool,
        into: &mut Response,
    ) -> Done {
        let resource = match (action, asked) {
            (Action::Cancel, _) => return self.cancel(*id, asked, into),
            (Action::List { after }, _) => {
                self.list(*after, &mut into.in_force);
                return Done::Nothing;
            }
            (_, [resource]) => resource,
            _ => return Done::Nothing,
        };
        let is_new = action.has_effect() && self.records.operations.get(*id).is_none();
        let must_wait = is_new && (may_be_forgotten || !self.make_room_for_receipt());
        let applied =
            apply(self, if is_new && !must_wait { action } else { &Action::Read }, resource);
        into.usages.push(applied.usage);
        into.progress = match (must_wait, is_new || !action.has_effect()) {
            (true, _) => Progress::Later,
            (_, true) => applied.progress,
            (_, false) => Progress::Done,
        };
        if is_new && into.progress == Progress::Done {
            self.records.operations.put(*id, self.receipt());
        }
        if action.is_control() || *action == Action::Read {
            into.in_force.extend(in_force(self, resource.id));
        }
        if applied.has_changed { Done::Changed } else { Done::Nothing }
    }

    fn cancel(&mut self, id: Id, asked: &[Resource], into: &mut Response) -> Done {
        into.usages.extend(asked.iter().map(|resource| resource.answer(0, 0)));
        let charge = self.records.charges.get(id).copied();
        if charge.is_some_and(|charge| charge.is_cancelled) {
            return Done::Nothing;
        }
        self.note_charge(id, true);
        let Some(Receipt { unix_ms, .. }) = charge else { return Done::Nothing };
        for resource in asked {
            let periods =
                resource.periods().map(|it| Periods::only(it.at(unix_ms).unwrap_or_default()));
            apply(
                self,
                &Action::Cancel,
                &Resource { terms: Some(Terms { ban_ms: 0, periods }), ..*resource },
            );
        }
        Done::Changed
    }

    fn make_room_for_receipt(&mut self) -> bool {
        let (table, now_ms) = (&mut self.records.operations, self.now.monotonic_ms);
        let oldest = table.next_to_expire().filter(|_| table.len() >= MAX_OPERATIONS);
        let Some((id, receipt)) = oldest else { return true };
        let is_safe = receipt.made_ms + REPLAYABLE_MS < now_ms;
        if is_safe {
            table.load(id, None);
        }
        is_safe
    }

    fn receipt(&self) -> Receipt {
        let (made_ms, unix_ms) = (self.now.monotonic_ms, self.now.unix_ms);
        Receipt { made_ms, unix_ms, expiry_ms: made_ms + LIFETIME_MS, is_cancelled: false }
    }
}
