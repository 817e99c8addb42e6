//! Everything that the error log, the metrics and the library give as a reason.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cause {
    Limited,
    Shed,
    Invalid,
    Report,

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
    /// Why a request may get no decision.
    pub const FAILURES: [Self; 9] = [
        Self::Timeout,
        Self::NoServer,
        Self::Send,
        Self::Mismatch,
        Self::OverQuota,
        Self::TooLarge,
        Self::Overload,
        Self::Breaker,
        Self::NotRunning,
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        let of_requests = [Self::Limited, Self::Shed, Self::Invalid, Self::Report];
        let of_workers = [
            Self::Dns,
            Self::Bind,
            Self::Socket,
            Self::Thread,
            Self::Protocol,
            Self::Driver,
            Self::Metrics,
        ];
        of_requests.into_iter().chain(Self::FAILURES).chain(of_workers)
    }

    /// Stable: users see it in the log and the metrics, and get it from the library.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// What the log says when it has no more exact text.
    pub fn text(self) -> &'static str {
        self.words().1
    }

    /// A fault begins and ends. Any other cause is about one request, and has no recovery.
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::Limited | Self::Shed | Self::Invalid | Self::Report)
    }

    /// Requests may succeed while it lasts, so a decision is no evidence that it has ended.
    pub fn is_lasting(self) -> bool {
        matches!(self, Self::Dns | Self::Bind | Self::Protocol | Self::Driver | Self::Metrics)
    }

    /// It says something about one request's items, and nothing about the servers.
    pub fn blames_the_request(self) -> bool {
        matches!(self, Self::OverQuota | Self::TooLarge)
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Limited => ("limited", "a request was over its rate"),
            Self::Shed => ("shed", "a request failed a latency guard"),
            Self::Invalid => ("invalid", "a value rendered unusable"),
            Self::Report => ("report", "a report's service rendered unusable"),
            Self::Timeout => {
                ("timeout", "no server answered in time; `ratelimitly doctor` can tell why")
            }
            Self::NoServer => ("no_server", "no server is known"),
            Self::Send => ("send", "no server's address could be sent to"),
            Self::Mismatch => {
                ("mismatch", "a reply did not answer the request's resources and guards")
            }
            Self::OverQuota => ("over_quota", "a window or buffer_size is over the key's quota"),
            Self::TooLarge => ("too_large", "a request is too large for a datagram"),
            Self::Overload => ("overload", "too many requests are waiting for a decision"),
            Self::Breaker => ("breaker", "the breaker is open, so requests do not wait"),
            Self::NotRunning => ("not_running", "the client is not running"),
            Self::Dns => ("dns", "a look-up failed"),
            Self::Bind => ("bind", "a socket cannot be opened"),
            Self::Socket => ("socket", "a datagram cannot be sent"),
            Self::Thread => ("thread", "the client's thread cannot be started"),
            Self::Protocol => ("protocol", "the servers seem to speak another protocol"),
            Self::Driver => ("driver", "the worker's timer cannot run"),
            Self::Metrics => ("metrics", "the shared dict is full"),
        }
    }
}
