//! An engine and its connection. Scopes and library clients with equal settings share one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ratelimitly_client::{Connection, ServerList, Transport};
use ratelimitly_common::ConnectionConfig;
use ratelimitly_engine::Engine;

/// How long a session outlives its last user, for a caller that makes a client for each request.
const LINGER: Duration = Duration::from_secs(5);

pub struct Session {
    pub config: Arc<ConnectionConfig>,
    pub engine: Engine,
    /// It serves scopes or a plugin, and so counts in the metrics and the health.
    pub is_counted: bool,
    /// Made on first use, which is after the fork.
    pub connection: Option<Connection>,
    /// When it was last known to have a user. `None` once it is closed.
    pub(crate) used_at: Option<Instant>,
}

impl Session {
    pub(crate) fn new(config: Arc<ConnectionConfig>, now: Instant) -> Self {
        Self {
            engine: Engine::new(&config.key),
            config,
            is_counted: false,
            connection: None,
            used_at: Some(now),
        }
    }

    /// `known` servers are used until DNS has answered, unless there is a connection already.
    pub(crate) fn connect(&mut self, known: &str) -> &Connection {
        self.connection
            .get_or_insert_with(|| Connection::new(self.config.clone(), ServerList::parse(known)))
    }

    /// Queues the engine's calls in the transport, tagged with the session's `index`. Returns whether
    /// there were any.
    pub(crate) fn send_calls(
        &mut self,
        index: usize,
        transport: &mut Transport,
        now: Instant,
    ) -> bool {
        let had_calls = self.engine.has_calls();
        while self.engine.has_calls() {
            let mut call = transport.new_call();
            let Some(outgoing) = self.engine.poll_call(&mut call.request) else { break };
            (call.tag, call.incidental) = ((index, outgoing.tag), outgoing.incidental);
            if let Err(cause) = transport.submit(self.connect(""), call) {
                self.engine.handle_reply(outgoing.tag, Err(cause), now);
            }
        }
        had_calls
    }

    /// Without its accounts, the next user would have fresh credit and no debts.
    pub(crate) fn is_worth_keeping(&self, now: Instant) -> bool {
        let is_recent = self.used_at.is_some_and(|at| now - at < LINGER);
        self.connection.is_some() && (is_recent || self.engine.account_count() > 0)
    }
}
