//! What a connection has for the host's log.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ratelimitly_common::{Cause, ConnectionConfig};

/// More than this are dropped until the host takes them.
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
    /// The connection is gone, and its problems with it.
    Closed,
}

#[derive(Clone, Debug)]
pub struct ConnectionNotice {
    pub connection: ConnectionName,
    pub notice: Notice,
}

#[derive(Clone, Debug)]
pub struct ConnectionName {
    /// Unique in the process.
    pub number: u64,
    /// For the log. Connections with the same key and servers share it.
    pub text: Arc<str>,
}

impl ConnectionName {
    pub(crate) fn new(config: &ConnectionConfig) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { number: NEXT.fetch_add(1, Ordering::Relaxed), text: config.name().into() }
    }
}
