//! The one way from a plan to a decision. Nothing here has a socket, a clock or an effect on HTTP.
//!
//! Start at [`Engine`].

mod accounts;
mod charge;
mod decision;
mod delay;
mod engine;
mod headers;
mod host_counts;
mod item;
mod options;
mod outcome;
mod plan;
mod request;
mod rule;
mod shown;

pub use accounts::{MAX_ACCOUNTS, RESERVED_ACCOUNTS};
pub use charge::Creditor;
pub use decision::{Decision, Denial};
pub use engine::{CheckId, Engine, Finished, Outgoing};
pub use headers::{Headers, Quota};
pub use host_counts::{HostCounts, LocalCharge};
pub use item::{By, Item, Latency, State};
pub use options::{Fail, Report, ScopeOptions};
pub use outcome::{Outcome, Refusal};
pub use plan::Plan;
pub use request::{RequestState, Waiter};
pub use rule::{Ask, Mode, Name, RetryAfter, Rule};
