//! The engine's calls to the servers, and what each is for.

use std::collections::VecDeque;

use ratelimitly_common::Cause;
use ratelimitly_host::Host;
use ratelimitly_proto::{Action, Operation, Request, Resource, Response, Verdict};
use slab::Slab;

use crate::accounts::{Accounts, Payment};
use crate::engine::CheckId;
use crate::plan::{Part, Plan};

/// An operation takes effect once, so it can be asked for again after a timeout. Otherwise a little
/// loss would let requests past a quota by the fail policy.
const MAX_TRIES: u8 = 3;

/// One request to the servers.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    pub tag: usize,
    /// No request's outcome depends on it.
    pub incidental: bool,
}

#[derive(Default)]
pub(crate) struct Calls {
    /// By their tags.
    calls: Slab<(Purpose, Option<Box<Charge>>)>,
    unsent: VecDeque<usize>,
    /// A charge has had all its tries, and nothing has been answered since.
    is_outage: bool,
}

pub(crate) enum Purpose {
    Part(CheckId, Part),
    /// With the check that caused it, whose label it carries.
    Payment(Payment, Option<CheckId>),
    /// The check was refused for this debt, and waits to hear whether a control has lifted it.
    Repayment(Payment, CheckId),
}

/// A call that went as an operation, because it has resources with terms.
pub(crate) struct Charge {
    pub operation: Operation,
    pub resources: Vec<Resource>,
    tries: u8,
}

impl Calls {
    /// Queues a call for each part that can be asked for now, and returns how many there are.
    pub fn queue_parts(&mut self, check: CheckId, plan: &Plan) -> usize {
        plan.parts().map(|part| self.queue(Purpose::Part(check, part))).count()
    }

    /// Returns how many of them the `cause` waits for, which is those of debts if it `may_wait`.
    pub fn queue_payments(
        &mut self,
        accounts: &mut Accounts,
        cause: Option<CheckId>,
        may_wait: bool,
    ) -> usize {
        let mut awaited = 0;
        while let Some(payment) = accounts.poll_payment() {
            let waiter = cause.filter(|_| may_wait && payment.repays_a_debt());
            awaited += usize::from(waiter.is_some());
            self.queue(match waiter {
                Some(check) => Purpose::Repayment(payment, check),
                None => Purpose::Payment(payment, cause),
            });
        }
        awaited
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Replaces the contents of `request` with the next call. That of a check with no plan is dropped.
    pub fn poll<'a>(
        &mut self,
        request: &mut Request,
        host: &Host,
        plan_of: impl Fn(CheckId) -> Option<&'a Plan>,
    ) -> Option<Outgoing> {
        loop {
            let tag = self.unsent.pop_front()?;
            let (purpose, charge) = &mut self.calls[tag];
            let mut pay = |payment: &Payment, cause: Option<CheckId>| {
                payment.fill(request);
                request.label.extend(cause.and_then(&plan_of).iter().flat_map(|plan| &plan.label));
                true
            };
            let incidental = match *purpose {
                Purpose::Payment(ref payment, cause) => pay(payment, cause),
                Purpose::Repayment(ref payment, check) => pay(payment, Some(check)),
                Purpose::Part(id, part) => {
                    let Some(plan) = plan_of(id) else {
                        self.calls.remove(tag);
                        continue;
                    };
                    plan.fill(part, request);
                    matches!(part, Part::DryRun(_))
                }
            };
            if request.operation.is_none() && request.has_terms() {
                let charge = charge.get_or_insert_with(|| Charge::new(request, host).into());
                charge.tries += 1;
                request.operation = Some(charge.operation.clone());
            }
            return Some(Outgoing { tag, incidental });
        }
    }

    /// Ends a call, unless it is queued again. Also gives any charge that the servers may have made.
    pub fn end(
        &mut self,
        tag: usize,
        reply: Result<&Response, Cause>,
        is_awaited: impl FnOnce(CheckId) -> bool,
    ) -> Option<(Purpose, Option<Box<Charge>>)> {
        self.is_outage &= reply.is_err();
        if let ((Purpose::Part(id, _), Some(charge)), Err(Cause::Timeout)) =
            (&self.calls[tag], reply)
        {
            self.is_outage |= charge.tries == MAX_TRIES;
            if !self.is_outage && is_awaited(*id) {
                self.unsent.push_back(tag);
                return None;
            }
        }
        let (purpose, charge) = self.calls.remove(tag);
        Some((purpose, charge.filter(|charge| charge.may_be_made(reply))))
    }

    fn queue(&mut self, purpose: Purpose) {
        self.unsent.push_back(self.calls.insert((purpose, None)));
    }
}

impl Charge {
    fn new(request: &Request, host: &Host) -> Self {
        let operation = Operation { id: host.new_operation_id(), action: Action::Charge };
        Self { operation, resources: request.blocks.resources.clone(), tries: 0 }
    }

    fn may_be_made(&self, reply: Result<&Response, Cause>) -> bool {
        let is_unsent = |cause: Cause| {
            cause.blames_the_request()
                || matches!(cause, Cause::Breaker | Cause::NoServer | Cause::Send)
        };
        self.resources.last() != Some(&Resource::never_granted())
            && match reply {
                Ok(response) => response.verdict() == Verdict::Granted,
                Err(cause) => self.tries > 1 || !is_unsent(cause),
            }
    }
}
