//! A single-host RateLimitly decision server. It keeps its state in bounded memory and never clusters.

mod buckets;
mod decider;
mod dedup;
mod expiring;
mod listener;
mod trackers;

pub use decider::{Decider, Now};
pub use listener::Listener;
