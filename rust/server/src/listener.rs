//! The server's socket and clocks.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Instant, SystemTime};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ratelimitly_udp::{Inbox, Outbox, Socket};

use crate::decider::{Decider, Now};

pub struct Listener(Socket);

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Socket::bind(address).map(Self)
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// Serves until waiting on the socket fails.
    pub fn serve(&self, mut decider: Decider) -> io::Error {
        let (mut inbox, mut outbox) = (Inbox::default(), Outbox::default());
        // On a wildcard, a reply must leave from the address that was asked, or a firewall drops it.
        let wildcard = self.local_addr().ip().is_unspecified();
        let started = Instant::now();
        loop {
            let more = inbox.fill(&self.0);
            let now = Now {
                monotonic_ms: started.elapsed().as_millis() as u64,
                unix_ms: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            };
            for (meta, datagram) in inbox.datagrams() {
                if let Some(reply) = decider.handle(datagram, now) {
                    outbox.push((meta.addr, meta.dst_ip.filter(|_| wildcard)), reply);
                }
            }
            // A reply that cannot be sent is a lost datagram, which the client replays.
            outbox.drain(|(to, from), batch| drop(self.0.send(batch, to, from)));

            let due_in =
                decider.expire(now.monotonic_ms).map(|due| due.saturating_sub(now.monotonic_ms));
            if !more && let Err(error) = self.wait(due_in) {
                return error;
            }
        }
    }

    fn wait(&self, due_in_ms: Option<u64>) -> io::Result<()> {
        // Forgetting is never urgent, and a distant timeout is cheaper to arm than a near one.
        let timeout = due_in_ms.map(|ms| ms.clamp(100, 60_000) as u16);
        match poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
            PollTimeout::from(timeout),
        ) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}
