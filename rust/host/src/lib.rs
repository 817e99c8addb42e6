//! Host memory: what the workers of one nginx know together. It outlives reloads and killed workers.
//!
//! The master maps a [`Memory`], and each worker joins it as a [`Host`]. Most of it is [`Table`]s
//! behind one lock, which is held for well under a microsecond at a time. Counters and the time of
//! the servers' latest reply need no lock.
//!
//! ```
//! use ratelimitly_host::{Host, Memory, Moment};
//! use ratelimitly_proto::{Rate, Resource};
//! use ratelimitly_store::Charged;
//!
//! let memory = Memory::new(Memory::MIN_SIZE, 1)?;
//! let workers = [Host::join(&memory), Host::join(&memory)];
//! let asked = [Resource::new(b"ip=192.0.2.1", Rate { limit: 1, window_ms: 60_000 }, 1)];
//! let charged = workers.map(|host| {
//!     ratelimitly_store::charge(&mut host.lock(Moment::now()), &asked, true, &mut Vec::new())
//! });
//! assert_eq!(charged, [Charged::Fits, Charged::Lacks]);
//! # std::io::Result::Ok(())
//! ```

mod buckets;
mod controls;
mod counters;
mod host;
mod last_reply;
mod layout;
mod memory;
mod moment;
mod reservations;
mod table;
mod top;
mod trackers;
mod workers;

pub use counters::Counter;
pub use host::{Host, Locked};
pub use last_reply::LastReply;
pub use memory::Memory;
pub use moment::Moment;
pub use ratelimitly_shm::SeatId;
pub use table::{Key, Record, Table};
pub use top::{Busiest, Busy, Top, ZoneName, readable};
pub use workers::Health;
