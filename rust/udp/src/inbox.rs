use std::io::IoSliceMut;
use std::time::Duration;

use quinn_udp::RecvMeta;
use rustix::time::{ClockId, clock_gettime};

use crate::socket::Socket;

const SLOTS: usize = 16;
/// The kernel may merge a sender's datagrams into one message of up to this size.
const SLOT_BYTES: usize = 1 << 16;

/// The present, on the clock of [`RecvMeta::timestamp`]. It is read past libc, because a preloaded
/// library such as libfaketime shifts libc's time but not the kernel's stamps.
pub fn kernel_time() -> Duration {
    clock_gettime(ClockId::Realtime).try_into().unwrap_or_default()
}

/// Room for what one system call receives. Its pages become resident only as they are used.
pub struct Inbox {
    bytes: Vec<u8>,
    meta: [RecvMeta; SLOTS],
    filled: usize,
}

impl Inbox {
    /// Replaces the contents with what waits at `socket`. Returns whether more may be waiting.
    ///
    /// An error reads as nothing: an unconnected UDP socket has none that outlasts the call.
    pub fn fill(&mut self, socket: &Socket) -> bool {
        let mut chunks = self.bytes.chunks_mut(SLOT_BYTES);
        let mut slots: [_; SLOTS] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        self.filled =
            socket.state.recv((&socket.inner).into(), &mut slots, &mut self.meta).unwrap_or(0);
        self.filled == SLOTS
    }

    pub fn datagrams(&mut self) -> impl Iterator<Item = (&RecvMeta, &mut [u8])> {
        let messages = self.meta[..self.filled].iter().zip(self.bytes.chunks_mut(SLOT_BYTES));
        messages.flat_map(|(meta, slot)| {
            slot[..meta.len.min(SLOT_BYTES)]
                .chunks_mut(meta.stride.max(1))
                .map(move |datagram| (meta, datagram))
        })
    }
}

impl Default for Inbox {
    fn default() -> Self {
        Self { bytes: vec![0; SLOTS * SLOT_BYTES], meta: [RecvMeta::default(); SLOTS], filled: 0 }
    }
}
