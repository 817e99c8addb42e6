//! Where the counts are, and how to reach the servers.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ratelimitly_proto::{ApiKey, Id, Policy, Protocol, Request};

use crate::cause::Cause;
use crate::redact::redact;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Store {
    /// Host memory.
    Embedded,
    Servers(Arc<ConnectionConfig>),
}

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
    /// Copies that share one store, each `Fixed` or `Named`. Each is sent every request.
    Copies(Vec<Servers>),
    /// By SRV records.
    Discovered {
        name: String,
        resolvers: Vec<SocketAddr>,
    },
}

impl Store {
    pub fn connection(&self) -> Option<&Arc<ConnectionConfig>> {
        match self {
            Self::Embedded => None,
            Self::Servers(connection) => Some(connection),
        }
    }

    /// Whether it may be sent operations. A server that discovery has found never is.
    pub fn is_our_own(&self) -> bool {
        self.connection().is_none_or(|it| !matches!(it.servers, Servers::Discovered { .. }))
    }
}

impl Servers {
    /// Of one server, or of all the copies.
    pub const MAX_ADDRESSES: usize = 16;

    /// Itself, unless it is a list.
    pub fn copies(&self) -> &[Self] {
        if let Self::Copies(copies) = self { copies } else { std::slice::from_ref(self) }
    }

    /// What is looked up, as the settings spell it.
    pub fn dns_name(&self) -> Option<String> {
        match self {
            Self::Fixed(_) => None,
            Self::Named { host, port, .. } => Some(format!("{host}:{port}")),
            Self::Copies(copies) => {
                copies.iter().any(|it| it.dns_name().is_some()).then(|| self.to_string())
            }
            Self::Discovered { name, .. } => Some(name.clone()),
        }
    }

    pub fn resolvers(&self) -> &[SocketAddr] {
        match self {
            Self::Fixed(_) => &[],
            Self::Named { resolvers, .. } | Self::Discovered { resolvers, .. } => resolvers,
            Self::Copies(copies) => copies.iter().map(Self::resolvers).max().unwrap_or_default(),
        }
    }
}

impl fmt::Display for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(address) => address.fmt(f),
            Self::Named { host, port, .. } => write!(f, "{host}:{port}"),
            Self::Copies(copies) => {
                let names = BTreeSet::from_iter(copies.iter().map(Self::to_string));
                f.write_str(&Vec::from_iter(names).join(" "))
            }
            Self::Discovered { name, .. } => name.escape_debug().fmt(f),
        }
    }
}

impl ConnectionConfig {
    /// Tells this connection from the others of a process, and holds no secret.
    pub fn name(&self) -> String {
        let servers = match self.servers.dns_name() {
            Some(_) => format!("{} through {:?}", self.servers, self.servers.resolvers()),
            None => self.servers.to_string(),
        };
        let from = self.bind.map_or_else(String::new, |ip| format!(" from {ip}"));
        redact(&format!("key {} at {servers}{from}", self.key.id))
    }

    /// The same for all connections that reach the same counts. A server of one's own has one set of
    /// buckets for all its keys, so a debt outlasts a change of key.
    pub fn counts_id(&self) -> Id {
        Id::of(&match &self.servers {
            Servers::Discovered { name, .. } => format!("key {} at {name}", self.key.id),
            our_own => our_own.to_string(),
        })
    }

    /// Makes `request` ready to be sent under this key, or says why it never can be.
    ///
    /// A label that does not fit is left out. It serves only metrics, and a client may choose it.
    pub fn prepare(&self, request: &mut Request) -> Result<(), Cause> {
        if request.size() > self.key.auth.max_pdu() {
            request.label.clear();
        }
        let (quotas, blocks) = (&self.key.quotas, &request.blocks);
        let mut buffers = blocks.guards.iter().map(|guard| guard.tracker.settings.buffer_size);
        if request.size() > self.key.auth.max_pdu() {
            Err(Cause::TooLarge)
        } else if !blocks.resources.iter().all(|resource| quotas.allows(resource))
            || !buffers.all(|size| quotas.allows_buffer(size))
        {
            Err(Cause::OverQuota)
        } else {
            Ok(())
        }
    }
}
