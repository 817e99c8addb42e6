//! Finding the servers through DNS.

mod host;
mod name_server;
mod srv;

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use hickory_resolver::proto::rr::Name;
use ratelimitly_common::Servers;

use crate::servers::ServerList;
use host::Host;
use name_server::NameServer;

const LONGEST_REFRESH_S: u32 = 300;
/// Where every TTL is 0, which asks for no caching at all.
const UNCACHED_REFRESH_S: u32 = 5;

pub struct Discovery {
    subject: Subject,
    name_servers: Vec<NameServer>,
}

enum Subject {
    /// The `server` setting: its names, and its addresses.
    Hosts(Vec<Host>, ServerList),
    Srv(Name),
}

#[derive(Debug)]
pub struct Found {
    /// Never empty.
    pub servers: ServerList,
    pub refresh: Duration,
    /// SRV targets or copies that gave no address. Each keeps the addresses it was known by.
    pub unresolved: Vec<String>,
}

impl Discovery {
    pub fn new(servers: &Servers) -> Result<Self, String> {
        let subject = match servers {
            Servers::Discovered { name, .. } => Subject::Srv(srv::name(name)?),
            _ => {
                let hosts = servers.copies().iter().filter_map(|copy| match copy {
                    Servers::Named { host, port, names, .. } => Some(Host::new(host, *port, names)),
                    _ => None,
                });
                Subject::Hosts(hosts.collect::<Result<_, _>>()?, ServerList::fixed(servers))
            }
        };
        let name_servers = servers.resolvers().iter().map(NameServer::new);
        Ok(Self { subject, name_servers: name_servers.collect::<Result<_, _>>()? })
    }

    pub async fn look_up(&self, known: &ServerList) -> Result<Found, String> {
        match &self.subject {
            Subject::Hosts(hosts, fixed) => self.look_up_all(hosts, fixed, known).await,
            Subject::Srv(name) => {
                self.ask_all(name, known, |server| srv::look_up(server, name, known)).await
            }
        }
    }

    /// A name that fails must not take the other copies with it.
    async fn look_up_all(
        &self,
        hosts: &[Host],
        fixed: &ServerList,
        known: &ServerList,
    ) -> Result<Found, String> {
        let answers = join_all(hosts.iter().map(async |host| match host.in_hosts_file() {
            Some(found) => Ok(found),
            None => self.ask_all(&host.name, known, |server| host.look_up(server, known)).await,
        }));
        let (mut lists, mut refresh, mut failures) =
            (vec![fixed.clone()], Duration::MAX, Vec::new());
        for (host, answer) in hosts.iter().zip(answers.await) {
            match answer {
                Ok(found) => {
                    refresh = refresh.min(found.refresh);
                    lists.push(found.servers);
                }
                Err(why) => failures.push((host.name.to_string(), why)),
            }
        }
        let (unresolved, errors): (Vec<_>, Vec<_>) = failures.into_iter().unzip();
        if lists.iter().all(|list| list.is_empty()) {
            return Err(errors.join("; "));
        }
        let mut addresses: BTreeSet<_> =
            lists.iter().flat_map(|list| list.addresses_of(None)).collect();
        // Nothing tells which of those were the failed names'.
        let room = if unresolved.is_empty() {
            0
        } else {
            Servers::MAX_ADDRESSES.saturating_sub(addresses.len())
        };
        let kept: Vec<_> = known
            .addresses_of(None)
            .iter()
            .filter(|it| !addresses.contains(it))
            .take(room)
            .collect();
        addresses.extend(kept);
        Ok(Found {
            servers: addresses.into_iter().map(|&address| (None, address)).collect(),
            refresh,
            unresolved,
        })
    }

    /// Asks every name server at once, and takes the first whole answer. One that knows nothing
    /// of the name must not silence one that does, however much quicker it is.
    async fn ask_all<'a, Answer: Future<Output = Result<Found, String>>>(
        &'a self,
        name: &Name,
        known: &ServerList,
        ask: impl Fn(&'a NameServer) -> Answer,
    ) -> Result<Found, String> {
        let mut answers: FuturesUnordered<_> = self.name_servers.iter().map(ask).collect();
        let (mut partial, mut errors) = (None, BTreeSet::new());
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(found) if found.unresolved.is_empty() || known.is_empty() => return Ok(found),
                Ok(found) => partial = Some(found),
                Err(why) => drop(errors.insert(why)),
            }
        }
        let why = Vec::from_iter(errors).join("; ");
        partial.ok_or_else(|| format!("the look-up of {name} failed: {why}"))
    }
}

impl Found {
    fn new(servers: ServerList, ttls: impl IntoIterator<Item = u32>) -> Self {
        let ttl = ttls.into_iter().filter(|&ttl| ttl > 0).min();
        let refresh_s = ttl.unwrap_or(UNCACHED_REFRESH_S).min(LONGEST_REFRESH_S);
        Self { servers, refresh: Duration::from_secs(refresh_s.into()), unresolved: Vec::new() }
    }
}

fn parse_name(text: &str) -> Result<Name, String> {
    Name::from_ascii(text).map_err(|_| format!("\"{}\" is not a DNS name", text.escape_debug()))
}
