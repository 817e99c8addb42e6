//! What our own servers say after a response's blocks, where other clients do not look. It is in
//! postcard's encoding, so the order of fields and variants here is the wire's.

use serde::{Deserialize, Serialize};

use crate::blocks::Rate;
use crate::id::Id;
use crate::operation::Effect;

/// A bucket as it really is. Its block has only what a client can work out from the rate that it asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// An override's if there is one, and with any top-up added to the limit.
    pub rate: Rate,
    pub used: u32,
    pub restriction: Restriction,
    /// After a denial: how long it will hold, if nothing is given back.
    pub wait_ms: u64,
    /// Of a quota's period, as a Unix time and as the time that is left. 0 for a rate.
    pub end_s: u32,
    pub left_ms: u64,
    /// It changes with each reset.
    pub generation: u32,
    /// The time since a rate's bucket was reset, if that was lately.
    pub reset_ago_ms: Option<u32>,
}

/// What decides, in place of the limit that was asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restriction {
    #[default]
    None,
    /// By a ban, by an override, or for lack of room for a new quota.
    Blocked,
    Allowed,
    OtherRate,
}

/// How an operation went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    #[default]
    Done,
    /// It has taken effect, and is not in the state file yet.
    Unsaved,
    /// It is to be sent again: the server's clock has not reached it, or too many are remembered.
    Later,
    /// There is no room for another quota or override.
    Full,
    /// It names a bucket by its ID alone, and nothing is counted under that.
    Unknown,
}

/// A ban or an override.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InForce {
    pub bucket: Id,
    /// `None` for a ban.
    pub effect: Option<Effect>,
    pub left_ms: u64,
    pub note: String,
}

/// What a server says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    /// Servers that share their counts have the same. `None` until its store has answered.
    pub counts: Option<Id>,
    /// Tells a store's primary from one that began as its copy, and so has the same `counts`.
    pub primary: Option<Id>,
    pub warnings: Vec<String>,
    /// Why it decides nothing.
    pub fault: Option<String>,
}

impl Status {
    pub fn is_quota(self) -> bool {
        self.left_ms > 0
    }

    /// Whether the rate that was asked tells nothing of when tokens come back.
    pub fn overrules_the_rate(self) -> bool {
        self.is_quota() || self.restriction != Restriction::None
    }

    pub fn remaining(self) -> u32 {
        match self.restriction {
            Restriction::Blocked => 0,
            _ => self.rate.limit.saturating_sub(self.used),
        }
    }
}

impl Progress {
    pub fn has_taken_effect(self) -> bool {
        matches!(self, Self::Done | Self::Unsaved)
    }
}

impl InForce {
    /// The most bytes that it takes.
    pub fn size(&self) -> usize {
        40 + self.note.len()
    }
}
