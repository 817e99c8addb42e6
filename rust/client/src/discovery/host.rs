//! The one server of `server host:port`.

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
        let hosts = Hosts::from_system().ok()?;
        let records = |kind| {
            let entry = hosts.lookup_static_host(&Query::query(self.name.clone(), kind));
            Ok(entry.map(|entry| entry.answers().into()).unwrap_or_default())
        };
        self.found(
            &Addresses { v4: records(RecordType::A), v6: records(RecordType::AAAA) },
            &ServerList::default(),
        )
    }

    pub async fn look_up(&self, server: &NameServer, known: &ServerList) -> Result<Found, String> {
        for name in &self.whole_names {
            let answer = server.addresses(name).await;
            if let Some(found) = self.found(&answer, known) {
                return Ok(found);
            }
            // The next name may be a stranger's, so only "there is none" leads on to it.
            answer.v4?;
            answer.v6?;
        }
        Err("it has no address".into())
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
