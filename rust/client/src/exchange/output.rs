//! What an exchange asks its caller to do, once the caller has let go of the lock.

use std::net::SocketAddr;
use std::sync::Arc;

use ratelimitly_proto::ServerSet;
use ratelimitly_udp::Outbox;

use crate::call::Call;
use crate::notice::Notice;
use crate::servers::ServerList;

pub struct Output<P> {
    pub outbox: Outbox<Destination<P>>,
    #[allow(clippy::vec_box, reason = "a call changes hands several times")]
    pub finished: Vec<Box<Call>>,
    pub notices: Vec<Notice>,
}

/// The port that a datagram leaves from, and the servers it goes to.
pub struct Destination<P> {
    pub(super) route: Arc<Route<P>>,
    pub(super) servers: ServerSet,
    /// This is a request's first transmission, which fails the request if it reaches no address.
    pub first: bool,
}

/// A request keeps the route it started with, and so keeps its port open.
pub(super) struct Route<P> {
    pub port: P,
    pub servers: ServerList,
}

impl<P> Destination<P> {
    pub fn port(&self) -> &P {
        &self.route.port
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let servers =
            self.route.servers.iter().enumerate().filter(|(rank, _)| self.servers.contains(*rank));
        servers.flat_map(|(_, server)| &server.addresses).copied()
    }
}

impl<P> PartialEq for Destination<P> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.route, &other.route)
            && (self.servers, self.first) == (other.servers, other.first)
    }
}

impl<P> Default for Output<P> {
    fn default() -> Self {
        Self { outbox: Outbox::default(), finished: Vec::new(), notices: Vec::new() }
    }
}
