//! What a link has for the host's log.

use ratelimitly_common::Cause;

/// More than this between two visits of the host are dropped.
pub(crate) const MAX_NOTICES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Problem { cause: Cause, text: String },
    Recovered { cause: Cause },
    Debug(String),
}
