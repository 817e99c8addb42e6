//! The engine's calls to the servers, and what each is for.

use std::collections::VecDeque;

use ratelimitly_proto::Request;
use slab::Slab;

use crate::accounts::{Accounts, Payment};
use crate::engine::CheckId;
use crate::plan::{Part, Plan};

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
    purposes: Slab<Purpose>,
    unsent: VecDeque<usize>,
}

pub(crate) enum Purpose {
    Part(CheckId, Part),
    /// With the check that caused it, whose label it carries.
    Payment(Payment, Option<CheckId>),
}

impl Calls {
    /// Queues a call for each part that can be asked for now, and returns how many there are.
    pub fn queue_parts(&mut self, check: CheckId, plan: &Plan) -> usize {
        plan.parts().map(|part| self.queue(Purpose::Part(check, part))).count()
    }

    pub fn queue_payments(&mut self, accounts: &mut Accounts, cause: Option<CheckId>) {
        while let Some(payment) = accounts.poll_payment() {
            self.queue(Purpose::Payment(payment, cause));
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.purposes.is_empty()
    }

    /// Replaces the contents of `request` with the next call. That of a check with no plan is dropped.
    pub fn poll<'a>(
        &mut self,
        request: &mut Request,
        plan_of: impl Fn(CheckId) -> Option<&'a Plan>,
    ) -> Option<Outgoing> {
        loop {
            let tag = self.unsent.pop_front()?;
            match &self.purposes[tag] {
                Purpose::Payment(payment, cause) => {
                    payment.fill(request);
                    request
                        .label
                        .extend(cause.and_then(&plan_of).iter().flat_map(|plan| &plan.label));
                    return Some(Outgoing { tag, incidental: true });
                }
                &Purpose::Part(id, part) => match plan_of(id) {
                    Some(plan) => {
                        plan.fill(part, request);
                        return Some(Outgoing { tag, incidental: matches!(part, Part::DryRun(_)) });
                    }
                    None => drop(self.purposes.remove(tag)),
                },
            }
        }
    }

    pub fn end(&mut self, tag: usize) -> Purpose {
        self.purposes.remove(tag)
    }

    fn queue(&mut self, purpose: Purpose) {
        self.unsent.push_back(self.purposes.insert(purpose));
    }
}
