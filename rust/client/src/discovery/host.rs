//! A name in the `server` setting.

use hickory_resolver::Hosts;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};

use super::name_server::{Addresses, NameServer};
use super::{Found, parse_name};
use crate::servers::ServerList;

pub struct Host {
    pub name: Name,
    port: u16,
    /// What DNS is asked for, in turn.
    whole_names: Vec<Name>,
}

impl Host {
    pub fn new(name: &str, port: u16, whole_names: &[String]) -> Result<Self, String> {
        // A search domain may make a name too long.
        let whole_names = whole_names.iter().filter_map(|name| parse_name(name).ok()).collect();
        Ok(Self { name: parse_name(name)?, port, whole_names })
    }

    /// A file that cannot be read has no entry.
    pub fn in_hosts_file(&self) -> Option<Found> {
        self.in_hosts(&std::fs::read("/etc/hosts").ok()?)
    }

    fn in_hosts(&self, file: &[u8]) -> Option<Found> {
        let mut hosts = Hosts::default();
        hosts.read_hosts_conf(String::from_utf8_lossy(file).as_bytes()).ok()?;
        let records = |kind| {
            let entry = hosts.lookup_static_host(&Query::query(self.name.clone(), kind));
            Ok(entry.map(|entry| entry.answers().into()).unwrap_or_default())
        };
        self.found(
            &Addresses { v4: records(RecordType::A), v6: records(RecordType::AAAA) },
            &ServerList::default(),
        )
    }

    /// As in the C library, "there is none" and SERVFAIL lead on to the next search domain. Any other
    /// failure would only repeat itself there, and leaves just the name as it is written.
    pub async fn look_up(&self, server: &NameServer, known: &ServerList) -> Result<Found, String> {
        let (mut searches, mut why) = (true, None);
        for name in &self.whole_names {
            let is_searched = name.num_labels() > self.name.num_labels();
            if is_searched && !searches {
                continue;
            }
            let answer = server.addresses(name).await;
            if let Some(found) = self.found(&answer, known) {
                return Ok(found);
            }
            for failure in [answer.v4, answer.v6].into_iter().filter_map(Result::err) {
                searches &= failure.is_servfail || !is_searched;
                why.get_or_insert(failure.text);
            }
        }
        Err(why.unwrap_or_else(|| "it has no address".into()))
    }

    fn found(&self, answer: &Addresses, known: &ServerList) -> Option<Found> {
        if answer.is_empty() {
            return None;
        }
        let addresses = answer.with_known(self.port, known.addresses_of(None));
        let servers = addresses.into_iter().map(|address| (None, address)).collect();
        Some(Found::new(servers, answer.records().map(|record| record.ttl)))
    }
}

#[test]
fn the_hosts_file_is_read_however_it_was_saved() {
    let host = Host::new("limits", 7080, &[]).unwrap();
    for file in [
        &b"# caf\xe9\n127.0.0.2 limits\n"[..],
        b"127.0.0.9 caf\xe9\r\n127.0.0.2\tLimits # \xff",
        b"\xef\xbb\xbf127.0.0.2 limits\r\n",
    ] {
        assert_eq!(host.in_hosts(file).unwrap().servers.to_string(), "127.0.0.2:7080");
    }
}
