//! The server's socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use ratelimitly_udp::{Inbox, Outbox, Socket};

use crate::Server;

/// How often an idle server looks for state to forget.
const IDLE_MS: u16 = 1000;

pub struct Listener(Socket);

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Socket::bind(address).map(Self)
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// Serves until waiting on the socket fails.
    pub fn serve(&self, server: &Server) -> io::Error {
        let (mut inbox, mut outbox) = (Inbox::default(), Outbox::default());
        // On a wildcard, a reply must leave from the address that was asked, or a firewall drops it.
        let wildcard = self.local_addr().ip().is_unspecified();
        loop {
            let more_to_read = inbox.fill(&self.0);
            let (mut decider, now) = (server.decider(), server.clock.now());
            for (meta, datagram) in inbox.datagrams() {
                if let Some(reply) = decider.handle(datagram, meta.addr.ip(), now) {
                    outbox.push((meta.addr, meta.dst_ip.filter(|_| wildcard)), reply);
                }
            }
            let more_to_forget = decider.expire(now.monotonic_ms);
            drop(decider);
            // A reply that cannot be sent is a lost datagram, which the client replays.
            outbox.drain(|(to, from), batch| drop(self.0.send(batch, to, from)));

            // Even the shortest wait lets the saver have the lock.
            if !more_to_read && let Err(error) = self.wait(if more_to_forget { 1 } else { IDLE_MS })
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
