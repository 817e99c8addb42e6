//! Resets, and cancellations of charges that got no answer. A worker sends each until it is answered.

use std::time::Duration;

use ratelimitly_host::Moment;
use ratelimitly_proto::{Action, Operation, Resource, Response};

use super::payments::Subject;
use super::{Accounts, Ledger};

/// By then the servers have forgotten the charge.
const LIFE_OF_A_CANCEL: Duration = Duration::from_secs(600);
/// A later one would erase too much of what came after it.
const LIFE_OF_A_RESET: Duration = Duration::from_secs(45);
/// In a long outage only the first and the last charges can have reached a server.
const MAX_WAITING: usize = 4096;

#[derive(Debug)]
pub(crate) struct Pending {
    pub operation: Operation,
    pub resources: Vec<Resource>,
    expiry: Moment,
}

impl Ledger<'_> {
    /// Undoes a charge, if the servers have made it.
    pub fn cancel(&mut self, charge: Operation, resources: Vec<Resource>) {
        let operation = Operation { action: Action::Cancel, ..charge };
        let pending =
            Box::new(Pending { operation, resources, expiry: self.now + LIFE_OF_A_CANCEL });
        match self.accounts.conditions.silent {
            true => self.accounts.postpone(pending),
            false => self.accounts.start(Subject::Operation(pending), self.now),
        }
    }

    /// Has the servers forget a bucket's usage, and forgets what the host owes it.
    pub fn reset(&mut self, resource: Resource) {
        self.forget_unsent(resource.id);
        self.with_known(resource, |account| account.note_reset());
        let operation = Operation { id: self.host.new_operation_id(), action: Action::Reset };
        let pending =
            Pending { operation, resources: vec![resource], expiry: self.now + LIFE_OF_A_RESET };
        self.accounts.start(Subject::Operation(pending.into()), self.now);
    }
}

impl Accounts {
    pub(super) fn handle_operation(&mut self, pending: Box<Pending>, response: Option<&Response>) {
        if !response.is_some_and(|response| response.progress.has_taken_effect()) {
            self.postpone(pending);
        }
    }

    pub(super) fn resend_operations(&mut self, now: Moment) {
        self.waiting.retain(|pending| now < pending.expiry);
        while self.may_resend(now, now)
            && let Some(pending) = self.waiting.pop_front()
        {
            self.start(Subject::Operation(pending), now);
        }
    }

    fn postpone(&mut self, pending: Box<Pending>) {
        if self.waiting.len() == MAX_WAITING {
            self.waiting.remove(MAX_WAITING / 2);
        }
        self.waiting.push_back(pending);
    }
}
