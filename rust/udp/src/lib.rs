//! A non-blocking UDP socket that sends and receives in batches.
//!
//! Batching is the kernel's (`UDP_SEGMENT`, `UDP_GRO`, `recvmmsg`): the wire carries ordinary datagrams.

mod inbox;
mod outbox;
mod socket;

pub use inbox::{Inbox, kernel_time};
pub use outbox::{Batch, Outbox};
pub use quinn_udp::RecvMeta;
pub use socket::Socket;
