//! Requests on their way through scopes, with scripted answers.

mod delays;
mod embedded;
mod fallback;
mod final_costs;
mod gradual;
mod quota;
mod scopes;
mod support;
