//! One request on its way from the host to the servers and back.

use ratelimitly_proto::{Request, Response, Verdict};

/// Calls are boxed and recycled, so that a request in steady state allocates nothing.
#[derive(Debug)]
pub struct Call {
    pub request: Request,
    pub outcome: Result<Verdict, Failure>,
    /// With a verdict: the answer to each block of the request, in the same order.
    pub response: Response,
    /// The host's own notes, which come back untouched.
    pub ticket: u64,
    pub items: Vec<usize>,
    pub detailed: bool,
}

/// Why there is no decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Timeout,
    NoServer,
    /// No address of any server could be sent to.
    Send,
    /// The reply's counts or IDs were not the request's.
    Mismatch,
    OverQuota,
    TooLarge,
    /// Too many requests are waiting already.
    Overload,
    Breaker,
    /// The client has no socket or no thread, and will try again.
    NotRunning,
}

impl Failure {
    pub const ALL: [Self; 9] = [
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

    /// Stable: users see it in metrics and get it from the library.
    pub fn name(self) -> &'static str {
        match self {
            Self::Timeout => "timeout",
            Self::NoServer => "no_server",
            Self::Send => "send",
            Self::Mismatch => "mismatch",
            Self::OverQuota => "over_quota",
            Self::TooLarge => "too_large",
            Self::Overload => "overload",
            Self::Breaker => "breaker",
            Self::NotRunning => "not_running",
        }
    }
}

impl Default for Call {
    fn default() -> Self {
        Self {
            request: Request::default(),
            outcome: Err(Failure::NotRunning),
            response: Response::default(),
            ticket: 0,
            items: Vec::new(),
            detailed: false,
        }
    }
}
