//! Datagrams that have been read and not answered yet. Their senders take turns, so that a quiet
//! gateway does not wait behind the flood of another.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use ratelimitly_udp::RecvMeta;

/// With this much waiting, the rest stays in the socket's buffer.
const MAX_DATAGRAMS: usize = 16_384;
const MAX_BYTES: usize = 8 << 20;
/// The most datagrams in one turn. Their replies leave in one system call.
const TURN: usize = 16;

#[derive(Default)]
pub(crate) struct Backlog {
    queues: HashMap<SocketAddr, VecDeque<(RecvMeta, Vec<u8>)>>,
    /// The senders that have a queue, next turn first.
    turns: VecDeque<SocketAddr>,
    datagrams: usize,
    bytes: usize,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.datagrams < MAX_DATAGRAMS && self.bytes < MAX_BYTES
    }

    pub fn push(&mut self, meta: RecvMeta, datagram: &[u8]) {
        let queue = self.queues.entry(meta.addr).or_insert_with(|| {
            self.turns.push_back(meta.addr);
            VecDeque::new()
        });
        queue.push_back((meta, datagram.into()));
        (self.datagrams, self.bytes) = (self.datagrams + 1, self.bytes + datagram.len());
    }

    /// Gives `answer` the oldest few datagrams of the sender whose turn it is.
    pub fn take_turn(&mut self, mut answer: impl FnMut(&RecvMeta, &mut [u8])) {
        let Some(sender) = self.turns.pop_front() else { return };
        let Some(mut queue) = self.queues.remove(&sender) else { return };
        for (meta, mut datagram) in queue.drain(..queue.len().min(TURN)) {
            (self.datagrams, self.bytes) = (self.datagrams - 1, self.bytes - datagram.len());
            answer(&meta, &mut datagram);
        }
        if !queue.is_empty() {
            self.queues.insert(sender, queue);
            self.turns.push_back(sender);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiet_sender_waits_one_turn_of_a_flood_and_each_keeps_its_order() {
        let (mut backlog, mut answered) = (Backlog::default(), Vec::new());
        for (port, number) in (0..100).map(|number| (1, number)).chain([(2, 200)]) {
            let mut meta = RecvMeta::default();
            meta.addr.set_port(port);
            backlog.push(meta, &[number]);
        }
        while !backlog.is_empty() {
            backlog.take_turn(|_, datagram| answered.push(datagram[0]));
        }
        assert_eq!(answered, (0..16).chain([200]).chain(16..100).collect::<Vec<_>>());
        assert_eq!((backlog.datagrams, backlog.bytes, backlog.queues.len()), (0, 0, 0));
    }
}
