//! The servers that a request goes to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use ratelimitly_common::Servers;
use ratelimitly_proto::MAX_SERVERS;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    /// `None` for the `server` setting, which takes a reply under any ID.
    pub id: Option<u64>,
    pub addresses: Vec<SocketAddr>,
}

/// Oldest first, so that a server's index is its rank. The order of DNS answers leaves no trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerList(Arc<[Server]>);

impl ServerList {
    /// Those that the settings give by their addresses.
    pub fn fixed(servers: &Servers) -> Self {
        let address =
            |copy: &Servers| if let Servers::Fixed(it) = *copy { Some((None, it)) } else { None };
        servers.copies().iter().filter_map(address).collect()
    }

    /// Reads what `Display` wrote, passing over anything else.
    pub fn parse(text: &str) -> Self {
        let endpoint = |word: &str| match word.split_once('=') {
            Some((id, address)) => Some((Some(id.parse().ok()?), address.parse().ok()?)),
            None => Some((None, word.parse().ok()?)),
        };
        text.split(' ').filter_map(endpoint).collect()
    }

    pub(crate) fn addresses_of(&self, id: Option<u64>) -> &[SocketAddr] {
        self.iter().find(|server| server.id == id).map_or(&[], |server| &server.addresses)
    }

    pub(crate) fn rank(&self, id: u64) -> Option<usize> {
        self.iter().position(|server| server.id.is_none_or(|own| own == id))
    }
}

impl FromIterator<(Option<u64>, SocketAddr)> for ServerList {
    fn from_iter<I: IntoIterator<Item = (Option<u64>, SocketAddr)>>(endpoints: I) -> Self {
        let mut by_id = BTreeMap::<_, BTreeSet<_>>::new();
        for (id, address) in endpoints {
            by_id.entry(id).or_default().insert(address);
        }
        let servers = by_id.into_iter().take(MAX_SERVERS).map(|(id, addresses)| Server {
            id,
            addresses: addresses.into_iter().take(Servers::MAX_ADDRESSES).collect(),
        });
        Self(servers.collect())
    }
}

impl std::ops::Deref for ServerList {
    type Target = [Server];

    fn deref(&self) -> &[Server] {
        &self.0
    }
}

/// `ID=ADDRESS` or `ADDRESS` for each address, with spaces between. Workers pass this to each other
/// across a reload.
impl fmt::Display for ServerList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for server in self.iter() {
            for address in &server.addresses {
                match server.id {
                    Some(id) => write!(f, "{separator}{id}={address}")?,
                    None => write!(f, "{separator}{address}")?,
                }
                separator = " ";
            }
        }
        Ok(())
    }
}
