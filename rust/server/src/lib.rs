//! A RateLimitly decision server.
//!
//! A [`Listener`] feeds datagrams to a [`Decider`], which has a [`Storage`] decide them in batches.
//! The storage here is [`Memory`], which is bounded, and which a [`Saver`] keeps in a state file.

mod backlog;
mod clock;
mod decider;
mod expiring;
mod listener;
mod memory;
mod protocols;
mod records;
mod state;
mod stats;
mod storage;
mod table;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use clock::{Clock, Now, Stamp, unix_ms};
pub use decider::{Arrival, Batch, Decider};
pub use listener::Listener;
pub use memory::{Memory, RECEIPT_KEPT_MS};
pub use records::{Kind, QUOTA_GRACE_MS, Receipt, Record};
pub use state::{Changes, Rewritten, Saved, Saver, Saving, StateError, StateFile, back_up};
pub use stats::{Answer, Control, Dropped, Held, Stats};
pub use storage::{Bounds, Job, Outcome, Storage};

/// After a panic the counts are still worth saving.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
