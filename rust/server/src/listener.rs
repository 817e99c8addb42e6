//! The server's socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use ratelimitly_udp::{Inbox, Outbox, Socket, kernel_time};

use crate::backlog::Backlog;
use crate::{Arrival, Server};

/// How often an idle server looks for state to forget.
const IDLE_MS: u16 = 1000;
const TURNS_BETWEEN_READS: usize = 4;

pub struct Listener(Socket);

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Socket::bind_dual_stack(address).map(Self)
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// Serves until waiting on the socket fails.
    pub fn serve(&self, server: &Server) -> io::Error {
        let (mut inbox, mut outbox) = (Inbox::default(), Outbox::default());
        // On a wildcard, a reply must leave from the address that was asked, or a firewall drops it.
        let wildcard = self.local_addr().ip().to_canonical().is_unspecified();
        let mut backlog = Backlog::default();
        loop {
            let mut more_to_read = backlog.has_room();
            while more_to_read && backlog.has_room() {
                more_to_read = inbox.fill(&self.0);
                inbox.datagrams().for_each(|(meta, datagram)| backlog.push(*meta, datagram));
            }
            let mut decider = server.decider();
            // In this order, so that a stall between the two makes a request late, not fresh.
            let (now, read_at) = (server.clock.now(), kernel_time());
            for _ in 0..TURNS_BETWEEN_READS {
                backlog.take_turn(|meta, datagram| {
                    let waited = read_at.saturating_sub(meta.timestamp.unwrap_or(read_at));
                    let arrival = Arrival {
                        from: meta.addr.ip().to_canonical(),
                        waited_ms: waited.as_millis() as u64,
                    };
                    if let Some(reply) = decider.handle(datagram, arrival, now) {
                        outbox.push((meta.addr, meta.dst_ip.filter(|_| wildcard)), reply);
                    }
                });
            }
            let more_to_forget = decider.expire(now.monotonic_ms);
            drop(decider);
            // A reply that cannot be sent is a lost datagram, which the client replays.
            outbox.drain(|(to, from), batch| drop(self.0.send(batch, to, from)));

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
