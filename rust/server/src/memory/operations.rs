//! Making each operation take effect once, however often it comes.
//!
//! One that has taken effect leaves a [`Receipt`], which goes into the state file with its effect.
//! A datagram is taken for only a minute by its timestamp, and a receipt lasts longer.

use ratelimitly_proto::{Action, Id, Operation, Periods, Progress, Resource, Terms};
use ratelimitly_store::apply;

use super::counts::Counts;
use crate::records::{Receipt, Records};
use crate::storage::Job;

/// A datagram can be replayed for this long.
const REPLAYABLE_MS: u64 = 2 * crate::decider::MAX_SKEW_MS;
/// A gateway that has had no reply sends an operation again, or cancels a charge, for this long.
pub const RECEIPT_KEPT_MS: u64 = 600_000;
/// Past this, the oldest charge is forgotten, and its replay would be charged again.
const MAX_CHARGES: usize = 200_000;
/// Past this, the oldest operation is forgotten if it can no longer be replayed, and otherwise new ones wait.
pub(crate) const MAX_OPERATIONS: usize = 500_000;

impl Records {
    /// After a restart, so that no downtime has an operation forgotten before its gateway is back.
    pub fn renew_receipts(&mut self, now_ms: u64) {
        let receipts = self.charges.values_mut().chain(self.operations.values_mut());
        receipts.for_each(|receipt| receipt.expiry_ms = now_ms + RECEIPT_KEPT_MS);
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

    /// Carries out any operation but a charge, and returns whether it changed a bucket. One that
    /// `may_be_forgotten` was sent before this server started, so it may have taken effect without
    /// leaving a receipt in the state file.
    pub fn operate(&mut self, job: &mut Job, may_be_forgotten: bool) -> bool {
        let Some(Operation { id, action }) = &job.request.operation else { return false };
        let id = *id;
        match *action {
            Action::Cancel => {
                self.cancel(id, &job.request.blocks.resources);
                job.acknowledge();
            }
            Action::List { after } => self.list(after, &mut job.response.in_force),
            Action::Read => return job.apply(self, true),
            _ if self.records.operations.get(id).is_some() => return job.apply(self, false),
            _ if may_be_forgotten || !self.make_room_for_receipt() => {
                job.response.progress = Progress::Later;
                return job.apply(self, false);
            }
            _ => {
                let has_changed = job.apply(self, true);
                if job.response.progress == Progress::Done {
                    self.records.operations.put(id, self.receipt());
                }
                return has_changed;
            }
        }
        false
    }

    fn cancel(&mut self, id: Id, asked: &[Resource]) {
        let charge = self.records.charges.get(id).copied();
        if charge.is_some_and(|charge| charge.is_cancelled) {
            return;
        }
        self.note_charge(id, true);
        let Some(Receipt { unix_ms, .. }) = charge else { return };
        for resource in asked {
            let periods =
                resource.periods().map(|it| Periods::only(it.at(unix_ms).unwrap_or_default()));
            apply(
                self,
                &Action::Cancel,
                &Resource { terms: Some(Terms { ban_ms: 0, periods }), ..*resource },
            );
        }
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
        Receipt { made_ms, unix_ms, expiry_ms: made_ms + RECEIPT_KEPT_MS, is_cancelled: false }
    }
}
