//! Everything that the error log, the metrics and the library give as a reason.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Hash,
    Serialize,
    Deserialize,
    IntoStaticStr,
    VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Limited,
    Shed,
    Invalid,
    Report,
    MissingLog,
    Memory,

    // The failures, which must stay together.
    Timeout,
    NoServer,
    Send,
    Mismatch,
    OverQuota,
    TooLarge,
    Overload,
    Breaker,
    NotRunning,

    Dns,
    Bind,
    Socket,
    Thread,
    Protocol,
    Driver,
    Metrics,
}

impl Cause {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Stable: users see it in the log and the metrics, and get it from the library.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// What the log says when it has no more exact text.
    pub fn text(self) -> &'static str {
        match self {
            Self::Limited => "a request was over its rate",
            Self::Shed => "a request failed a latency guard",
            Self::Invalid => "a value rendered unusable",
            Self::Report => "a report's service rendered unusable",
            Self::MissingLog => {
                "a request ended and log() did not run, so its final cost was not charged; call it in \
                 the log_by_lua of every location that such a request can end in"
            }
            Self::Memory => {
                "host memory is full, so the least used counts are forgotten; raise ratelimitly_memory"
            }
            Self::Timeout => "no server answered in time; `ratelimitly doctor` can tell why",
            Self::NoServer => "no server is known",
            Self::Send => "no server's address could be sent to",
            Self::Mismatch => "a reply did not answer the request's resources and guards",
            Self::OverQuota => "a window or buffer_size is over the key's quota",
            Self::TooLarge => "a request is too large for a datagram",
            Self::Overload => "too many requests are waiting for a decision",
            Self::Breaker => "the breaker is open, so requests do not wait",
            Self::NotRunning => "the client is not running",
            Self::Dns => "a look-up failed",
            Self::Bind => "a socket cannot be opened",
            Self::Socket => "a datagram cannot be sent",
            Self::Thread => "the client's thread cannot be started",
            Self::Protocol => "the servers seem to speak another protocol",
            Self::Driver => "the worker's timer cannot run",
            Self::Metrics => "new counters have no room in host memory; raise ratelimitly_memory",
        }
    }

    /// A request may get no decision for it.
    pub fn is_failure(self) -> bool {
        (Self::Timeout..=Self::NotRunning).contains(&self)
    }

    /// A fault begins and ends. Any other cause is one event, and has no recovery.
    pub fn is_fault(self) -> bool {
        self >= Self::Timeout
    }

    /// Requests may succeed while it lasts, so a decision is no evidence that it has ended.
    pub fn is_lasting(self) -> bool {
        matches!(self, Self::Dns | Self::Bind | Self::Protocol | Self::Driver | Self::Metrics)
    }

    /// It says something about one request's items, and nothing about the servers.
    pub fn blames_the_request(self) -> bool {
        matches!(self, Self::OverQuota | Self::TooLarge)
    }
}
