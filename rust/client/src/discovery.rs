//! Finding servers through DNS SRV records.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::{join, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{ConnectionConfig, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::domain::usage::{
    IN_ADDR_ARPA_127, INVALID, IP6_ARPA_1, LOCALHOST, ONION,
};
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use ratelimitly_proto::MAX_SERVERS;

use crate::servers::ServerList;

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_REFRESH_S: u32 = 300;
/// Where every TTL is 0, which asks for no caching at all.
const UNCACHED_REFRESH_S: u32 = 5;

pub struct Discovery {
    name: Name,
    name_servers: Vec<NameServer>,
}

struct NameServer {
    resolver: TokioResolver,
}

#[derive(Debug)]
pub struct Found {
    /// Never empty.
    pub servers: ServerList,
    pub refresh: Duration,
    /// Targets that gave no address. Each keeps the addresses it was known by.
    pub unresolved: Vec<String>,
}

struct Target {
    id: u64,
    name: Name,
    port: u16,
    ttl: u32,
}

impl Discovery {
    pub fn new(name: &str, name_servers: &[SocketAddr]) -> Result<Self, String> {
        let name = Name::from_ascii(format!("_ratelimitly._udp.{}.", name.trim_end_matches('.')))
            .map_err(|_| format!("\"{}\" is not a DNS name", name.escape_debug()))?;
        let reserved = [&LOCALHOST, &INVALID, &ONION, &IN_ADDR_ARPA_127, &IP6_ARPA_1];
        if let Some(zone) = reserved.iter().find(|zone| zone.zone_of(&name)) {
            return Err(format!(
                "no name server is asked for {name}, because names under {} are reserved; choose \
                 another dns_srv, or give the address as server",
                zone.name()
            ));
        }
        let name_servers = name_servers.iter().map(NameServer::new).collect::<Result<_, _>>()?;
        Ok(Self { name, name_servers })
    }

    /// Asks every name server at once, and takes the first whole answer. One that knows nothing
    /// of the name must not silence one that does, however much quicker it is.
    pub async fn look_up(&self, known: &ServerList) -> Result<Found, String> {
        let ask = |server| NameServer::look_up(server, &self.name, known);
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
        partial.ok_or_else(|| format!("the look-up of {} failed: {why}", self.name))
    }
}

impl NameServer {
    fn new(address: &SocketAddr) -> Result<Self, String> {
        let mut connections = vec![ConnectionConfig::udp(), ConnectionConfig::tcp()];
        connections.iter_mut().for_each(|connection| connection.port = address.port());
        let server = NameServerConfig::new(address.ip(), true, connections);
        let mut builder = TokioResolver::builder_with_config(
            ResolverConfig::from_name_servers(vec![server]),
            TokioRuntimeProvider::default(),
        );
        let options = builder.options_mut();
        // We set the pace ourselves; a cached failure would outlast the fault.
        options.cache_size = 0;
        options.attempts = 0;
        options.timeout = QUERY_TIMEOUT;
        options.max_active_requests = 4 * MAX_SERVERS;
        options.use_hosts_file = ResolveHosts::Never;
        Ok(Self { resolver: builder.build().map_err(|error| error.to_string())? })
    }

    async fn look_up(&self, name: &Name, known: &ServerList) -> Result<Found, String> {
        let answer =
            self.resolver.lookup(name.clone(), RecordType::SRV).await.map_err(|error| {
                if error.is_no_records_found() {
                    "there is no SRV record".into()
                } else {
                    error.to_string()
                }
            })?;
        let targets = answer.answers().iter().filter_map(|record| match &record.data {
            RData::SRV(srv) if srv.port != 0 => Some(Target {
                id: server_id(&srv.target)?,
                name: srv.target.clone(),
                port: srv.port,
                ttl: record.ttl,
            }),
            _ => None,
        });
        let mut targets: Vec<_> = targets.collect();
        targets.sort_by_key(|target| target.id);
        targets.truncate(MAX_SERVERS);

        let (mut endpoints, mut unresolved) = (Vec::new(), Vec::new());
        let resolved = join_all(targets.iter().map(|target| self.addresses(target, known))).await;
        for (target, (addresses, fresh)) in targets.iter().zip(resolved) {
            endpoints.extend(addresses.into_iter().map(|address| (target.id, address)));
            unresolved.extend((!fresh).then(|| target.name.to_ascii()));
        }
        if endpoints.is_empty() {
            return Err("no SRV target both starts with s-<server ID> and has an address".into());
        }
        let ttl = targets.iter().map(|target| target.ttl).filter(|&ttl| ttl > 0).min();
        let refresh =
            Duration::from_secs(ttl.unwrap_or(UNCACHED_REFRESH_S).min(LONGEST_REFRESH_S).into());
        Ok(Found { servers: endpoints.into_iter().collect(), refresh, unresolved })
    }

    /// The target's addresses, and whether DNS gave any. Where a look-up fails, the known ones stand.
    async fn addresses(&self, target: &Target, known: &ServerList) -> (Vec<SocketAddr>, bool) {
        let family = async |kind| match self.resolver.lookup(target.name.clone(), kind).await {
            Ok(answer) => {
                let ips = answer.answers().iter().filter_map(|record| record.data.ip_addr());
                Some(ips.map(|ip| SocketAddr::new(ip, target.port)).collect::<Vec<_>>())
            }
            Err(error) => error.is_no_records_found().then(Vec::new),
        };
        let (v4, v6) = join(family(RecordType::A), family(RecordType::AAAA)).await;
        let fresh = v4.iter().chain(&v6).any(|addresses| !addresses.is_empty());
        let known = known
            .iter()
            .filter(|server| server.id == Some(target.id))
            .flat_map(|server| &server.addresses);
        let kept = known.filter(|address| {
            !fresh || if address.is_ipv4() { v4.is_none() } else { v6.is_none() }
        });
        (v4.iter().chain(&v6).flatten().chain(kept).copied().collect(), fresh)
    }
}

/// The ID in a first label of `s-<decimal>`.
fn server_id(target: &Name) -> Option<u64> {
    match target.iter().next()? {
        [b's' | b'S', b'-', digits @ ..] if digits.iter().all(u8::is_ascii_digit) => {
            str::from_utf8(digits).ok()?.parse().ok()
        }
        _ => None,
    }
}
