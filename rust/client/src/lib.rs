//! The RateLimitly client for a process with an event loop of its own, such as an nginx worker.
//!
//! The host's thread owns a [`Transport`], and a [`Connection`] for each key. It queues [`Call`]s, flushes them
//! onto the wire and collects them when they are finished. One thread of ours receives, sends what
//! had to wait, replays, times out and looks up DNS, and rings a doorbell when there is something
//! to collect. Neither ever waits for the other beyond a short lock. [`Exchange`] holds all the
//! logic and does no I/O.

mod backoff;
mod call;
mod connection;
mod discovery;
mod exchange;
mod mailbox;
mod neighbours;
mod notice;
mod ports;
mod reactor;
mod servers;
mod stats;
mod task;
mod transport;

pub use call::Call;
pub use connection::{Connection, Health};
pub use discovery::{Discovery, Found};
pub use exchange::{Destination, Exchange, Now, Output, Supply, longest_wait};
pub use notice::{ConnectionName, ConnectionNotice, Notice};
pub use servers::{Server, ServerList};
pub use stats::{DURATION_BOUNDS_US, Stats};
pub use transport::Transport;

/// Seeded by the kernel. `rand`'s own generator is per thread, and a fork would copy its state.
fn fresh_rng() -> rand::rngs::StdRng {
    rand::SeedableRng::try_from_rng(&mut rand::rngs::SysRng).expect("the kernel gives random bytes")
}

/// Locks through poison: after a panic on our thread, the host must still get its calls back.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
