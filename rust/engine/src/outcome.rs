//! What can come of a scope.

use ratelimitly_common::Cause;
use serde::{Deserialize, Serialize};

/// In order of severity. Of a request's several outcomes, the most severe stands.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum Outcome {
    /// No rule applied.
    #[default]
    None,
    Allowed,
    LocalAllowed,
    Unavailable,
    Invalid,
    UnavailableRefused,
    InvalidRefused,
    Shed,
    LocalLimited,
    Limited,
}

/// Which of a scope's three statuses a request is refused with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Refusal {
    Limited,
    Shed,
    Unavailable,
}

impl Outcome {
    /// The value of `$ratelimitly_outcome`.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "-",
            Self::Allowed => "allowed",
            Self::LocalAllowed => "local_allowed",
            Self::Unavailable | Self::UnavailableRefused => "unavailable",
            Self::Invalid | Self::InvalidRefused => "invalid",
            Self::Shed => "shed",
            Self::LocalLimited => "local_limited",
            Self::Limited => "limited",
        }
    }

    /// `None` if the request goes on.
    pub fn refusal(self) -> Option<Refusal> {
        match self {
            Self::None | Self::Allowed | Self::LocalAllowed | Self::Unavailable | Self::Invalid => {
                None
            }
            Self::UnavailableRefused => Some(Refusal::Unavailable),
            Self::Shed => Some(Refusal::Shed),
            Self::InvalidRefused | Self::LocalLimited | Self::Limited => Some(Refusal::Limited),
        }
    }

    /// The cause under which a denial is logged. A denial under `fail local` is not logged, since the outage is.
    pub fn logged_as(self) -> Option<Cause> {
        match self {
            Self::Limited => Some(Cause::Limited),
            Self::Shed => Some(Cause::Shed),
            _ => None,
        }
    }
}
