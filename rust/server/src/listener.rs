//! The server's socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use ratelimitly_udp::{Inbox, Outbox, Socket, kernel_time};

use crate::backlog::Backlog;
use crate::{Arrival, Batch, Clock, Decider};

/// How often an idle server looks for state to forget.
const IDLE_MS: u16 = 1000;

pub struct Listener(Socket);

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Socket::bind_dual_stack(address).map(Self)
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// Serves until waiting on the socket fails.
    pub fn serve(&self, decider: &Decider, clock: Clock) -> io::Error {
        let (mut inbox, mut outbox) = (Inbox::default(), Outbox::default());
        // On a wildcard, a reply must leave from the address that was asked, or a firewall drops it.
        let wildcard = self.local_addr().ip().to_canonical().is_unspecified();
        let (mut backlog, mut batch) = (Backlog::default(), Batch::default());
        loop {
            let mut more_to_read = backlog.has_room();
            while more_to_read && backlog.has_room() {
                more_to_read = inbox.fill(&self.0);
                inbox.datagrams().for_each(|(meta, datagram)| backlog.push(*meta, datagram));
            }
            // In this order, so that a stall between the two makes a request late, not fresh.
            let (now, read_at) = (clock.now(), kernel_time());
            let mut room = decider.storage().batch_size();
            while room > 0 && !backlog.is_empty() {
                backlog.take_turn(|meta, datagram| {
                    room = room.saturating_sub(1);
                    let waited = read_at.saturating_sub(meta.timestamp.unwrap_or(read_at));
                    let arrival = Arrival {
                        from: meta.addr.ip().to_canonical(),
                        waited_ms: waited.as_millis() as u64,
                    };
                    let route = (meta.addr, meta.dst_ip.filter(|_| wildcard));
                    decider.receive(&mut batch, datagram, arrival, route, now);
                });
            }
            decider.decide(&mut batch, now, |route, reply| outbox.push(route, reply));
            // A reply that cannot be sent is a lost datagram, which the client replays.
            outbox.drain(|(to, from), batch| drop(self.0.send(batch, to, from)));
            let more_to_forget = decider.storage().expire(now.monotonic_ms);

            // Even the shortest wait lets the saver have the lock.
            if backlog.is_empty()
                && let Err(error) = self.wait(if more_to_forget { 1 } else { IDLE_MS })
            {
                return error;
            }
        }
    }

    fn wait(&self, timeout_ms: u16) -> io::Result<()> {
        match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout_ms) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}
