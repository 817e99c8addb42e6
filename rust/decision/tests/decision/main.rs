//! Requests on their way through scopes, with scripted answers.

mod fallback;
mod ledger;
mod pacing;
mod quota;
mod support;
