//! What a link has for the host's log.

use std::sync::Arc;

use ratelimitly_common::Cause;

/// More than this between two visits of the host are dropped.
pub(crate) const MAX_NOTICES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Problem {
        cause: Cause,
        text: String,
    },
    Recovered {
        cause: Cause,
    },
    Debug(String),
    /// The link is gone, and its problems with it.
    Closed,
}

#[derive(Clone, Debug)]
pub struct LinkNotice {
    /// Which link, in words for the log.
    pub link: Arc<str>,
    pub notice: Notice,
}
