//! Reading a decision out of a response, which has no success flag.

use std::iter::repeat_n;

use crate::blocks::{Guard, Resource, Usage};
use crate::id::Id;
use crate::pdu::Request;
use crate::response::Response;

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
    pub fn judge(&mut self, request: &Request) -> Result<Verdict, Mismatch> {
        let resources = &request.blocks.resources;
        let blocks = |each: &Resource| if request.operation.is_some() { 1 } else { each.blocks() };
        let trackers = request.blocks.guards.iter().map(|guard| guard.tracker.id);
        align(&mut self.guards, trackers, |guard| guard.tracker.id)?;
        let buckets = resources.iter().flat_map(|each| repeat_n(each.id, blocks(each)));
        align(&mut self.usages, buckets, |usage| usage.id)?;
        for (index, resource) in resources.iter().enumerate() {
            if resource.tokens > Resource::BLOCK_TOKENS {
                self.merge(index, resource, blocks(resource));
            }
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

    /// Makes one answer of those to a large resource's `blocks`, the first of which is at `index`.
    fn merge(&mut self, index: usize, resource: &Resource, blocks: usize) {
        let mut merged = resource.answer(0, 0);
        for block in self.usages.drain(index..index + blocks) {
            let (used, deficit) = (merged.used.max(block.used), merged.deficit.max(block.deficit));
            merged = Usage { used, deficit, status: block.status.or(merged.status), ..merged };
        }
        if merged.deficit > 0 {
            // No block's deficit can be more than a block's tokens.
            let remaining = merged.remaining(resource.rate.limit);
            merged.deficit = merged.deficit.max(resource.tokens.saturating_sub(remaining));
        }
        self.usages.insert(index, merged);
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
