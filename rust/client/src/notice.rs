//! What a link has for the host's log.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ratelimitly_common::{Cause, Connection};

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
    pub link: LinkName,
    pub notice: Notice,
}

#[derive(Clone, Debug)]
pub struct LinkName {
    /// Unique in the process.
    pub number: u64,
    /// For the log. Links with the same key and servers share it.
    pub text: Arc<str>,
}

impl LinkName {
    pub(crate) fn new(connection: &Connection) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { number: NEXT.fetch_add(1, Ordering::Relaxed), text: connection.name().into() }
    }
}
