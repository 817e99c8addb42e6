//! The library's connections. Clients with equal settings share one, and with it its socket, its
//! servers and its accounts.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ratelimitly_client::ServerList;
use ratelimitly_common::Connection;

use crate::desk::{Channel, Desk};

/// How long a connection outlives its last client, for a host that makes one for each request.
const LINGER: Duration = Duration::from_secs(5);
/// The most connections that are kept without a client.
const MAX_UNUSED: usize = 16;

/// In the order in which clients last joined them.
#[derive(Default)]
pub struct Pool(Vec<Rc<Shared>>);

pub struct Shared {
    pub connection: Arc<Connection>,
    /// Made on first use, which is in a worker.
    channel: OnceCell<Rc<Channel>>,
    /// When it was last known to have a client.
    held_at: Cell<Instant>,
    /// The latest check that was concluded went to the host's own counts.
    pub counts_locally: Cell<bool>,
}

impl Pool {
    /// Returns the connection with these settings, and whether it is new.
    pub fn join(&mut self, connection: Connection, desk: &mut Desk) -> (Rc<Shared>, bool) {
        let known = self.0.iter().rposition(|shared| *shared.connection == connection);
        let shared = match known {
            Some(index) => self.0.remove(index),
            None => Rc::new(Shared {
                connection: connection.into(),
                channel: OnceCell::new(),
                held_at: Cell::new(Instant::now()),
                counts_locally: Cell::new(false),
            }),
        };
        shared.held_at.set(Instant::now());
        self.0.push(shared.clone());
        if known.is_none() {
            self.sweep(desk);
        }
        (shared, known.is_none())
    }

    /// Closes the connections that have no client and nothing worth keeping.
    pub fn sweep(&mut self, desk: &mut Desk) {
        let now = Instant::now();
        let has_client = |shared: &Rc<Shared>| Rc::strong_count(shared) > 1;
        let mut unused = self.0.iter().filter(|shared| !has_client(shared)).count();
        self.0.retain(|shared| {
            if has_client(shared) {
                shared.held_at.set(now);
                return true;
            } else if unused <= MAX_UNUSED && shared.is_worth_keeping(now) {
                return true;
            }
            unused -= 1;
            if let Some(channel) = shared.channel.get() {
                desk.close(channel);
            }
            false
        });
    }
}

impl Shared {
    pub fn channel(&self) -> &Rc<Channel> {
        self.channel.get_or_init(|| Channel::new(&self.connection, ServerList::default()))
    }

    /// Without its accounts, the next client would have fresh credit and no debts.
    fn is_worth_keeping(&self, now: Instant) -> bool {
        self.channel.get().is_some_and(|channel| {
            now - self.held_at.get() < LINGER || channel.accounts.borrow().count() > 0
        })
    }
}
