//! Reading a decision out of a response, which has no success flag.

use std::iter::repeat_n;

use crate::blocks::{Guard, Resource};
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
    /// Puts this response's blocks in the order of `request`, one for each resource, and judges them.
    pub fn judge(&mut self, request: &Blocks) -> Result<Verdict, Mismatch> {
        let trackers = request.guards.iter().map(|guard| guard.tracker.id);
        align(&mut self.guards, trackers, |guard| guard.tracker.id)?;
        let buckets = request.resources.iter().flat_map(|each| repeat_n(each.id, each.blocks()));
        align(&mut self.usages, buckets, |usage| usage.id)?;
        for (index, resource) in request.resources.iter().enumerate() {
            self.merge(index, resource);
        }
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

    /// Makes one answer of those to a resource's repeated blocks, the first of which is at `index`.
    fn merge(&mut self, index: usize, resource: &Resource) {
        if resource.blocks() == 1 {
            return;
        }
        let (mut used, mut deficit) = (0, 0);
        for block in self.usages.drain(index..index + resource.blocks()) {
            (used, deficit) = (used.max(block.used), deficit.max(block.deficit));
        }
        if deficit > 0 {
            // No block's deficit can be more than its own tokens.
            let remaining = resource.rate.limit.saturating_sub(used);
            deficit = deficit.max(resource.tokens.saturating_sub(remaining));
        }
        self.usages.insert(index, resource.answer(used, deficit));
    }
}

/// Blocks that share an ID keep their order.
fn align<T>(
    answers: &mut [T],
    asked: impl Iterator<Item = Id> + Clone,
    id: impl Fn(&T) -> Id,
) -> Result<(), Mismatch> {
    if answers.len() != asked.clone().count() {
        return Err(Mismatch);
    }
    for (done, question) in asked.enumerate() {
        let rest = &mut answers[done..];
        let found = rest.iter().position(|answer| id(answer) == question).ok_or(Mismatch)?;
        rest[..=found].rotate_right(1);
    }
    Ok(())
}
