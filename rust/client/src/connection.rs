//! One key's connection to the servers: the state that the host's thread and ours share.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use ratelimitly_common::{Cause, ConnectionConfig};
use ratelimitly_host::Memory;
use ratelimitly_proto::RequestId;
use tokio::sync::Notify;

use crate::backoff::Backoff;
use crate::exchange::{Exchange, Now, Output, Supply};
use crate::neighbours::Neighbours;
use crate::notice::{ConnectionName, Notice};
use crate::ports::Port;
use crate::servers::ServerList;
use crate::stats::Stats;
use crate::{fresh_rng, lock};

/// The host's handle. Once it is dropped, the connection finishes what it has begun and goes away.
pub struct Connection(pub(crate) Arc<Shared>);

pub struct Health {
    pub servers: ServerList,
    /// It has a socket and knows a server.
    pub ready: bool,
    pub breaker_open: bool,
    /// Since the last call of [`Connection::health`].
    pub stats: Stats,
}

pub(crate) struct Shared {
    pub config: Arc<ConnectionConfig>,
    pub name: ConnectionName,
    pub neighbours: Option<Neighbours>,
    /// Wakes the connection's task.
    pub wake: Notify,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub exchange: Exchange<Port>,
    /// When the task will wake unasked. The host need not wake it for a later deadline.
    pub alarm: Option<Instant>,
    pub closed: bool,
    /// While the connection has no task: when it may be given one.
    pub startable: Option<Instant>,
    pub restarts: Backoff,
}

impl Connection {
    /// Starts nothing, but seeds a random generator: call it after any fork.
    /// Discovery's `known` servers, if any, are used until DNS has answered.
    pub fn new(config: Arc<ConnectionConfig>, known: ServerList, host: Option<&Memory>) -> Self {
        let is_of_use = !known.is_empty() && config.servers.dns_name().is_some();
        let known = if is_of_use { known } else { ServerList::fixed(&config.servers) };
        let servers = if known.is_empty() { Supply::Awaited } else { Supply::Ready(known) };
        let state = State {
            exchange: Exchange::new(config.clone(), servers, fresh_rng()),
            alarm: None,
            closed: false,
            startable: Some(Instant::now()),
            restarts: Backoff::default(),
        };
        let name = ConnectionName::new(&config);
        let neighbours = host.map(|memory| Neighbours::new(memory, &config));
        Self(Arc::new(Shared {
            config,
            name,
            neighbours,
            wake: Notify::new(),
            state: Mutex::new(state),
        }))
    }

    pub fn health(&self) -> Health {
        let exchange = &mut self.0.lock().exchange;
        Health {
            servers: exchange.servers(),
            ready: exchange.has_route(),
            breaker_open: exchange.breaker_is_open(),
            stats: std::mem::take(&mut exchange.stats),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.wake.notify_one();
    }
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Puts `output`'s datagrams on the wire. The lock must not be held: on loopback a send can
    /// hand the processor to the server, and the other thread would wait for it.
    pub fn transmit(&self, output: &mut Output<Port>) {
        let mut unsent = Vec::new();
        output.outbox.drain(|destination, batch| {
            let (mut reached, mut refusal) = (false, None);
            for address in destination.addresses() {
                match destination.port().send(batch, address, None) {
                    Err(error) if error.kind() != ErrorKind::WouldBlock => {
                        refusal = Some((address, error))
                    }
                    // A full buffer is loss like any other, and a replay may get through.
                    _ => reached = true,
                }
            }
            if let Some((address, error)) = refusal.filter(|_| destination.first && !reached) {
                unsent.extend(batch.datagrams().filter_map(RequestId::of));
                let text = format!("cannot send to {address}: {error}");
                output.notices.push(Notice::Problem { cause: Cause::Socket, text });
            }
        });
        for id in unsent {
            self.lock().exchange.handle_send_failure(id, Now::read(), output);
        }
    }
}
