//! An engine and its connection. Scopes and library clients with equal settings share one.

use std::rc::Rc;
use std::sync::Arc;

use ratelimitly_client::{Connection, ServerList, Stats, Transport};
use ratelimitly_common::{ConnectionConfig, Store};
use ratelimitly_engine::Engine;
use ratelimitly_host::{Health, Host, Moment};
use ratelimitly_proto::{Id, Sample};

/// It is made on first use, which is after the fork.
pub struct Session {
    pub engine: Engine,
    /// It serves scopes or a plugin, and so counts in the metrics and the health.
    pub(crate) is_counted: bool,
    pub(crate) is_started: bool,
    /// `None` for `embedded`.
    servers: Option<(Arc<ConnectionConfig>, Connection)>,
    /// Those that `embedded` has taken since the latest report.
    samples: u64,
}

impl Session {
    /// Until DNS has answered, it uses the servers that other workers know.
    pub(crate) fn new(store: &Store, host: &Rc<Host>) -> Self {
        let servers = store.connection().map(|config| {
            let known = dns_id(config).map(|name| host.servers(name, Moment::now()));
            let known = ServerList::parse(&known.unwrap_or_default());
            (config.clone(), Connection::new(config.clone(), known, Some(host.memory())))
        });
        let engine = match store.connection() {
            Some(config) => Engine::new(host.clone(), config.counts_id(), &config.key),
            None => Engine::embedded(host.clone()),
        };
        let engine = if store.is_our_own() { engine.with_controls() } else { engine };
        Self { engine, is_counted: false, is_started: false, servers, samples: 0 }
    }

    /// Starts its socket and discovery.
    pub(crate) fn start(&mut self, transport: &mut Transport, is_counted: bool) {
        (self.is_started, self.is_counted) = (true, self.is_counted || is_counted);
        self.servers.as_ref().inspect(|(_, connection)| transport.start(connection));
    }

    /// Queues the engine's calls in the transport, tagged with the session's `index`. Returns whether
    /// there were any.
    pub(crate) fn send_calls(
        &mut self,
        index: usize,
        transport: &mut Transport,
        now: Moment,
    ) -> bool {
        let Some((_, connection)) = self.servers.as_ref().filter(|_| self.engine.has_calls())
        else {
            return false;
        };
        while self.engine.has_calls() {
            let mut call = transport.new_call();
            let Some(outgoing) = self.engine.poll_call(&mut call.request) else { break };
            (call.tag, call.incidental) = ((index, outgoing.tag), outgoing.incidental);
            if let Err(cause) = transport.submit(connection, call) {
                self.engine.handle_reply(outgoing.tag, Err(cause), now);
            }
        }
        true
    }

    /// Returns whether it waits in the transport.
    pub(crate) fn send_sample(&mut self, transport: &mut Transport, sample: Sample) -> bool {
        match &self.servers {
            Some((_, connection)) => transport.report(connection, sample),
            None => {
                self.engine.record(&sample, Moment::now());
                self.samples += 1;
            }
        }
        self.servers.is_some()
    }

    /// How it is, and what it has counted since the previous call. It may also `share` its servers.
    pub(crate) fn report(&mut self, host: &Host, share: bool, now: Moment) -> (Health, Stats) {
        let embedded = Health { pid: std::process::id(), ready: true, ..Health::default() };
        let Some((config, connection)) = &self.servers else {
            return (
                embedded,
                Stats { reports_sent: std::mem::take(&mut self.samples), ..Stats::default() },
            );
        };
        let ratelimitly_client::Health { servers, ready, breaker_open, stats } =
            connection.health();
        if let Some(name) = dns_id(config).filter(|_| share && !servers.is_empty()) {
            host.publish_servers(name, &servers.to_string(), now);
        }
        (Health { servers: servers.len() as u16, ready, breaker_open, ..embedded }, stats)
    }
}

fn dns_id(config: &ConnectionConfig) -> Option<Id> {
    config.servers.dns_name().map(|name| Id::of(&name))
}
