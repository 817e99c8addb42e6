//! Requests on their way through scopes, with answers written by hand.

mod fallback;
mod ledger;
mod pacing;
mod quota;
mod support;
