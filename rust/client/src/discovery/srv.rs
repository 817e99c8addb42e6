//! The servers that SRV records name.

use futures_util::future::join_all;
use hickory_resolver::proto::rr::domain::usage::{
    IN_ADDR_ARPA_127, INVALID, IP6_ARPA_1, LOCALHOST, ONION,
};
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use ratelimitly_proto::MAX_SERVERS;

use super::name_server::NameServer;
use super::{Found, parse_name};
use crate::servers::ServerList;

struct Target {
    id: u64,
    name: Name,
    port: u16,
    ttl: u32,
}

/// The name of the SRV records.
pub fn name(dns_srv: &str) -> Result<Name, String> {
    let name = parse_name(&format!("_ratelimitly._udp.{}.", dns_srv.trim_end_matches('.')))?;
    let reserved = [&LOCALHOST, &INVALID, &ONION, &IN_ADDR_ARPA_127, &IP6_ARPA_1];
    match reserved.iter().find(|zone| zone.zone_of(&name)) {
        Some(zone) => Err(format!(
            "no name server is asked for {name}, because names under {} are reserved; choose \
             another dns_srv, or give the address as server",
            zone.name()
        )),
        None => Ok(name),
    }
}

pub async fn look_up(
    server: &NameServer,
    name: &Name,
    known: &ServerList,
) -> Result<Found, String> {
    let records = server.query(name, RecordType::SRV).await.map_err(|failure| failure.text)?;
    if records.is_empty() {
        return Err("there is no SRV record".into());
    }
    let mut targets: Vec<_> = records.iter().filter_map(Target::of).collect();
    targets.sort_by_key(|target| target.id);
    targets.truncate(MAX_SERVERS);

    let (mut endpoints, mut unresolved) = (Vec::new(), Vec::new());
    let answers = join_all(targets.iter().map(|target| server.addresses(&target.name))).await;
    for (target, answer) in targets.iter().zip(answers) {
        let id = Some(target.id);
        let addresses = answer.with_known(target.port, known.addresses_of(id));
        endpoints.extend(addresses.into_iter().map(|address| (id, address)));
        unresolved.extend(answer.is_empty().then(|| target.name.to_ascii()));
    }
    if endpoints.is_empty() {
        return Err("no SRV target both starts with s-<server ID> and has an address".into());
    }
    let ttls = targets.iter().map(|target| target.ttl);
    Ok(Found { unresolved, ..Found::new(endpoints.into_iter().collect(), ttls) })
}

impl Target {
    fn of(record: &Record) -> Option<Self> {
        match &record.data {
            RData::SRV(srv) if srv.port != 0 => Some(Self {
                id: server_id(&srv.target)?,
                name: srv.target.clone(),
                port: srv.port,
                ttl: record.ttl,
            }),
            _ => None,
        }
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
