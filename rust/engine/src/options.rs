//! How a plan is to be decided, apart from its zones and guards.

use ratelimitly_common::Cause;
use serde::{Deserialize, Serialize};

use crate::headers::Headers;

/// A check of the client library has the defaults, but for `fail`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScopeOptions {
    /// The scope's index in the configuration.
    pub scope: usize,
    /// The caller will send a refusal, as `access` does and `check` does not.
    pub enforce: bool,
    pub dry_run: bool,
    pub fail: Fail,
    pub headers: Headers,
    pub report: Option<Report>,
    /// The plan only reads its buckets, whose tokens are 0. The servers are always asked.
    pub peek: bool,
    /// Any zone may be given a final cost, whatever its mode says.
    pub takes_final_costs: bool,
    /// It counts in [`crate::Engine::take_decided`].
    pub is_counted: bool,
    /// No reply could reach the caller, so the fail policy decides at once.
    pub offline: bool,
}

/// What to do with a request that got no decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fail {
    #[default]
    Open,
    Close,
    Local,
}

/// The latency report that a request is to send when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Report {
    pub tracker: usize,
    /// How many upstreams the request had used before it came to the report's scope.
    pub upstreams_before: u32,
}

impl Fail {
    pub const NAMES: [(&str, Self); 3] =
        [("open", Self::Open), ("close", Self::Close), ("local", Self::Local)];

    /// The policy for a request that is left unanswered for `cause`. A client can bring about an
    /// overload, so that one never lets a request pass.
    pub(crate) fn after(self, cause: Cause) -> Self {
        if cause == Cause::Overload { Self::Close } else { self }
    }
}
