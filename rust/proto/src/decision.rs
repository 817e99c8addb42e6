//! Reading a decision out of a response, which has no success flag.

use crate::blocks::Guard;
use crate::id::Id;
use crate::pdu::{Blocks, Response};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Granted,
    /// A bucket lacks tokens, whatever the guards say.
    Limited,
    /// Only guards failed.
    Shed,
}

/// The response's counts or IDs are not the request's, so it decides nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch;

impl Response {
    /// Puts this response's blocks in the order of `request`, and judges them.
    pub fn judge(&mut self, request: &Blocks) -> Result<Verdict, Mismatch> {
        let trackers = request.guards.iter().map(|guard| guard.tracker.id);
        align(&mut self.guards, trackers, |guard| guard.tracker.id)?;
        let buckets = request.resources.iter().map(|resource| resource.id);
        align(&mut self.usages, buckets, |usage| usage.id)?;
        Ok(self.verdict())
    }

    /// What this response says, whichever request it answers.
    pub fn verdict(&self) -> Verdict {
        if self.usages.iter().any(|usage| usage.deficit > 0) {
            Verdict::Limited
        } else if self.guards.iter().all(Guard::passes) {
            Verdict::Granted
        } else {
            Verdict::Shed
        }
    }
}

/// Blocks that share an ID keep their order.
fn align<T>(
    answers: &mut [T],
    asked: impl ExactSizeIterator<Item = Id>,
    id: impl Fn(&T) -> Id,
) -> Result<(), Mismatch> {
    if answers.len() != asked.len() {
        return Err(Mismatch);
    }
    for (done, question) in asked.enumerate() {
        let rest = &mut answers[done..];
        let found = rest.iter().position(|answer| id(answer) == question).ok_or(Mismatch)?;
        rest[..=found].rotate_right(1);
    }
    Ok(())
}
