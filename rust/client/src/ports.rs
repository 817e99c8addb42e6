//! A connection's source ports: the current one, and older ones that requests still wait on.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::task::Poll;

use ratelimitly_common::{ConnectionConfig, Servers};
use ratelimitly_udp::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// With this many open, a change of port waits for an old one to close.
const MAX_PORTS: usize = 8;

pub(crate) type Port = Arc<Socket>;

#[derive(Default)]
pub(crate) struct Ports(Vec<AsyncFd<Port>>);

impl Ports {
    /// Opens one more. The old ones are still open, so the kernel picks a different number.
    pub fn open(&mut self, config: &ConnectionConfig) -> io::Result<Port> {
        let bind = |ip: IpAddr| Socket::bind_dual_stack((ip, 0).into());
        let any_v4 = || bind(Ipv4Addr::UNSPECIFIED.into());
        let port = Arc::new(match (config.bind, &config.servers) {
            (Some(ip), _) => bind(ip),
            (None, Servers::Fixed(server)) if server.is_ipv4() => any_v4(),
            // The host may have no IPv6.
            (None, _) => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| any_v4()),
        }?);
        // SAFETY: the `Arc` keeps the socket open, and a `Socket` never changes its descriptor.
        #[allow(unsafe_code)]
        self.0.push(unsafe { AsyncFd::register_with_interest(port.clone(), Interest::READABLE) }?);
        Ok(port)
    }

    /// Closes each port that neither the exchange nor any request holds.
    pub fn close_unused(&mut self) {
        self.0.retain(|port| Arc::strong_count(port.get_ref()) > 1);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_PORTS
    }

    pub fn iter(&self) -> impl Iterator<Item = &Socket> {
        self.0.iter().map(|port| &**port.get_ref())
    }

    /// Waits for news on any port. It fires once, so the caller must then read them all dry.
    pub async fn readable(&self) {
        poll_fn(|cx| {
            let mut poll = Poll::Pending;
            for port in &self.0 {
                if let Poll::Ready(Ok(mut ready)) = port.poll_read_ready(cx) {
                    ready.clear_ready();
                    poll = Poll::Ready(());
                }
            }
            poll
        })
        .await
    }
}
