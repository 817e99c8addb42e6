//! Our own kind of request. It is sent only to our own servers, and is in postcard's encoding, so
//! the order of fields and variants here is the wire's.

use serde::{Deserialize, Serialize};

use crate::blocks::Rate;
use crate::id::Id;

/// What a request does to its resources, in place of the vendor's plain charge.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    /// It takes effect once, however often and under whichever request IDs it is sent.
    pub id: Id,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// As a vendor's request does, on each resource's [terms](crate::Terms).
    Charge,
    /// Undoes the charge that has this ID and these resources, or keeps it from being made.
    Cancel,
    /// Takes the tokens whether or not the bucket has them.
    Spend,
    /// Gives tokens back, unless the count has left the [generation](crate::Status) that took them.
    Refund {
        generation: Option<u32>,
    },
    /// Changes nothing, and lists the bucket's ban and override.
    Read,
    /// Forgets the usage, and lifts a ban.
    Reset,
    /// Adds tokens.
    Grant,
    Override {
        effect: Effect,
        for_ms: u64,
        note: String,
    },
    ClearOverride,
    /// Lists the bans and overrides of as many buckets as fit, in the order of their IDs.
    List {
        after: Option<Id>,
    },
    /// Asks the server where its counts are, and what is wrong there.
    Describe,
}

/// What an override does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    Block,
    Allow,
    Rate(Rate),
}

impl Action {
    /// The most bytes in an override's note.
    pub const MAX_NOTE: usize = 200;

    /// Whether repeating it would change anything.
    pub fn has_effect(&self) -> bool {
        !matches!(self, Self::Read | Self::List { .. } | Self::Describe)
    }

    /// Whether it is an operator's doing, as a reset is, rather than a gateway's bookkeeping.
    pub fn is_control(&self) -> bool {
        matches!(self, Self::Reset | Self::Grant | Self::Override { .. } | Self::ClearOverride)
    }
}

impl Operation {
    /// The most bytes that it takes in a request, or the fixed part of the trailer in a response.
    pub const SIZE: usize = 24;
    /// The most that a resource takes beside one: in the response, its block and its status.
    pub const RESOURCE_SIZE: usize = 68;
}
