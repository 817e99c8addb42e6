//! Memory that processes share, and that stays sound when one of them is killed at any instruction.
//!
//! All the `unsafe` code of host memory is here. A [`Region`] offers three things:
//!
//! - [Atomic words](Region::words), for what needs no lock.
//! - [Bytes behind a lock](Region::lock). The kernel releases the lock if its holder dies, and the
//!   next holder undoes what that one had begun.
//! - [Seats](Region::take_seat), by which a process can tell that another has died.
//!
//! ```
//! let region = ratelimitly_shm::Region::new(1 << 20, 64, 1)?;
//! *region.lock().get_mut::<u64>(8) += 5;
//! // Any process that was forked after `new` sees it.
//! assert_eq!(*region.lock().get::<u64>(8), 5);
//! # std::io::Result::Ok(())
//! ```

mod mutex;
mod region;
mod seat;
mod transaction;

pub use region::Region;
pub use seat::{SEATS, Seat, SeatId};
pub use transaction::Transaction;
