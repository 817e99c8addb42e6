//! How to reach the servers.

use std::net::{IpAddr, SocketAddr};

use ratelimitly_proto::{ApiKey, Policy, Protocol, Request};

use crate::cause::Cause;
use crate::redact::redact;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectionConfig {
    pub key: ApiKey,
    pub servers: Servers,
    /// `None` if it is to be found out.
    pub protocol: Option<Protocol>,
    pub policy: Policy,
    pub bind: Option<IpAddr>,
    pub breaker: bool,
    pub debug: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Servers {
    Fixed(SocketAddr),
    /// One server, at `host` in the hosts file, or else at the first of `names` that DNS knows.
    Named {
        host: String,
        port: u16,
        names: Vec<String>,
        resolvers: Vec<SocketAddr>,
    },
    /// By SRV records.
    Discovered {
        name: String,
        resolvers: Vec<SocketAddr>,
    },
}

impl Servers {
    /// What is looked up, as the settings spell it.
    pub fn dns_name(&self) -> Option<String> {
        match self {
            Self::Fixed(_) => None,
            Self::Named { host, port, .. } => Some(format!("{host}:{port}")),
            Self::Discovered { name, .. } => Some(name.clone()),
        }
    }

    pub fn resolvers(&self) -> &[SocketAddr] {
        match self {
            Self::Fixed(_) => &[],
            Self::Named { resolvers, .. } | Self::Discovered { resolvers, .. } => resolvers,
        }
    }
}

impl ConnectionConfig {
    /// Tells this connection from the others of a process, and holds no secret.
    pub fn name(&self) -> String {
        let servers = match &self.servers {
            Servers::Fixed(address) => address.to_string(),
            Servers::Named { host, port, resolvers, .. } => {
                format!("{host}:{port} through {resolvers:?}")
            }
            Servers::Discovered { name, resolvers } => {
                format!("{} through {resolvers:?}", name.escape_debug())
            }
        };
        let from = self.bind.map_or_else(String::new, |ip| format!(" from {ip}"));
        redact(&format!("key {} at {servers}{from}", self.key.id))
    }

    /// Makes `request` ready to be sent under this key, or says why it never can be.
    ///
    /// A label that does not fit is left out. It serves only metrics, and a client may choose it.
    pub fn prepare(&self, request: &mut Request) -> Result<(), Cause> {
        if request.size() > self.key.auth.max_pdu() {
            request.label.clear();
        }
        let (quotas, blocks) = (&self.key.quotas, &request.blocks);
        let mut windows = blocks.resources.iter().map(|resource| resource.rate.window_ms);
        let mut buffers = blocks.guards.iter().map(|guard| guard.tracker.settings.buffer_size);
        if request.size() > self.key.auth.max_pdu() {
            Err(Cause::TooLarge)
        } else if !windows.all(|window_ms| quotas.allows_window(window_ms))
            || !buffers.all(|size| quotas.allows_buffer(size))
        {
            Err(Cause::OverQuota)
        } else {
            Ok(())
        }
    }
}
