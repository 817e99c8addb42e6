//! Queries to one name server.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{ConnectionConfig, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::op::ResponseCode;
use hickory_resolver::proto::rr::{Name, Record, RecordType};
use ratelimitly_proto::MAX_SERVERS;

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

pub struct NameServer(TokioResolver);

/// The records of one type, which may be none, or why the query failed.
pub type Answer = Result<Vec<Record>, Failure>;

pub struct Failure {
    pub text: String,
    /// The name server is there, and said that it could not resolve this name.
    pub is_servfail: bool,
}

/// The answers for a name's A and AAAA records.
pub struct Addresses {
    pub v4: Answer,
    pub v6: Answer,
}

impl NameServer {
    pub fn new(address: &SocketAddr) -> Result<Self, String> {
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
        builder.build().map(Self).map_err(|error| error.to_string())
    }

    pub async fn query(&self, name: &Name, kind: RecordType) -> Answer {
        match self.0.lookup(name.clone(), kind).await {
            Ok(answer) => Ok(answer.answers().into()),
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(error) => Err(Failure {
                text: error.to_string(),
                is_servfail: matches!(
                    error,
                    NetError::Dns(DnsError::ResponseCode(ResponseCode::ServFail))
                ),
            }),
        }
    }

    pub async fn addresses(&self, name: &Name) -> Addresses {
        let (v4, v6) =
            join(self.query(name, RecordType::A), self.query(name, RecordType::AAAA)).await;
        Addresses { v4, v6 }
    }
}

impl Addresses {
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.v4.iter().chain(&self.v6).flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.ips().next().is_none()
    }

    /// With those of `known` that stand: all if DNS gave none, and else a family whose query failed.
    pub fn with_known(&self, port: u16, known: &[SocketAddr]) -> Vec<SocketAddr> {
        let stands = |address: &SocketAddr| {
            self.is_empty() || if address.is_ipv4() { self.v4.is_err() } else { self.v6.is_err() }
        };
        self.ips().map(|ip| (ip, port).into()).chain(known.iter().copied().filter(stands)).collect()
    }

    fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.records().filter_map(|record| record.data.ip_addr())
    }
}
