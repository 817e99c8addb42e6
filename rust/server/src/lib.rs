//! A single-host RateLimitly decision server. Its memory is bounded, and it never clusters.
//!
//! A [`Decider`] is the logic. A [`Server`] shares one between the [`Listener`]'s thread, the
//! [`Saver`]'s, and whoever changes its keys or reads its [`Stats`].

mod backlog;
mod clock;
mod counts;
mod decider;
mod dedup;
mod expiring;
mod listener;
mod operations;
mod protocols;
mod records;
mod state;
mod stats;
mod table;
mod trackers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use clock::{Clock, Now, Stamp};
pub use decider::{Arrival, Decider};
pub use listener::Listener;
pub use state::{Changes, Rewritten, Saved, Saver, Saving, StateError, Store, back_up};
pub use stats::{Answer, Control, Dropped, Held, Stats};

pub struct Server {
    decider: Mutex<Decider>,
    clock: Clock,
}

impl Server {
    pub fn new(decider: Decider, clock: Clock) -> Self {
        Self { decider: Mutex::new(decider), clock }
    }

    /// Requests wait for as long as this is held.
    pub fn decider(&self) -> MutexGuard<'_, Decider> {
        lock(&self.decider)
    }
}

/// After a panic the counts are still worth saving.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
