//! One way from a request to its decision. Nothing here has a socket, a clock or an HTTP effect.
//!
//! A host takes a request through these steps:
//!
//! 1. It renders a [`Plan`], with one [`Item`] for each zone and guard.
//! 2. [`Ledger::recall`] fills in what the request has settled in earlier scopes.
//! 3. The worker's accounts, in a crate of their own, answer what they can.
//! 4. Each of the plan's [`Part`]s goes on the wire, and [`Plan::answer`] takes what came back.
//! 5. [`fall_back`] applies `fail local` to what got no answer.
//! 6. [`Ledger::conclude`] records the plan and gives the [`Decision`], and [`Pacing`] any hold.
//! 7. After the response, it settles the ledger's [`Bill`]s.
//!
//! For the client library each check is a request of its own, which starts with an empty ledger.

mod bill;
mod decision;
mod fallback;
mod headers;
mod item;
mod ledger;
mod outcome;
mod pacing;
mod plan;
mod quota;

pub use bill::{Bill, Creditor};
pub use decision::{Decision, Denial, Visit};
pub use fallback::{Charge, Fail, fall_back};
pub use headers::{Headers, Quota};
pub use item::{Ask, By, Deposit, Figures, Item, Mode, Name, RetryAfter, State};
pub use ledger::{Ledger, Report, Ticket};
pub use outcome::{Outcome, Refusal};
pub use pacing::Pacing;
pub use plan::{Part, Plan};
