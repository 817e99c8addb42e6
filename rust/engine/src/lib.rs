//! The one way from a plan to a decision. Nothing here has a socket, a clock or an effect on HTTP.
//!
//! Start at [`Engine`].

mod accounts;
mod calls;
mod charge;
mod count;
mod decision;
mod delay;
mod engine;
mod headers;
mod host_counts;
mod item;
mod keeper;
mod options;
mod outcome;
mod plan;
mod request;
mod reservations;
mod rule;
mod shedding;
mod shown;
mod top;

pub use calls::Outgoing;
pub use charge::Creditor;
pub use decision::{Decision, Denial};
pub use engine::{CheckId, Engine, Finished};
pub use headers::{Headers, Quota};
pub use item::{By, Item, Latency, State};
pub use options::{Fail, Report, ScopeOptions};
pub use outcome::{Outcome, Refusal};
pub use plan::Plan;
pub use request::{RequestState, Waiter};
pub use rule::{Ask, Gradual, LocalRate, Mode, Name, RetryAfter, Rule};
pub use shedding::{Load, Timing, Visit};
