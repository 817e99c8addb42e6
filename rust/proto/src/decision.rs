//! Reading a decision out of a response, which has no success flag.

use crate::blocks::Guard;
use crate::id::Id;
use crate::pdu::Blocks;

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

impl Blocks {
    /// Puts this response's blocks in the order of `request`, and judges them.
    pub fn judge(&mut self, request: &Blocks) -> Result<Verdict, Mismatch> {
        align(&mut self.guards, &request.guards, |guard| guard.tracker.id)?;
        align(&mut self.resources, &request.resources, |resource| resource.id)?;
        Ok(self.verdict())
    }

    /// What these blocks say as a response, whichever request they answer.
    pub fn verdict(&self) -> Verdict {
        if self.resources.iter().any(|resource| resource.deficit() > 0) {
            Verdict::Limited
        } else if self.guards.iter().all(Guard::passes) {
            Verdict::Granted
        } else {
            Verdict::Shed
        }
    }
}

/// Blocks that share an ID keep their order.
fn align<T>(answers: &mut [T], asked: &[T], id: impl Fn(&T) -> Id) -> Result<(), Mismatch> {
    if answers.len() != asked.len() {
        return Err(Mismatch);
    }
    for (done, question) in asked.iter().enumerate() {
        let rest = &mut answers[done..];
        let found = rest.iter().position(|answer| id(answer) == id(question)).ok_or(Mismatch)?;
        rest[..=found].rotate_right(1);
    }
    Ok(())
}
