//! Finding the node that takes our writes, through any failover.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ratelimitly_proto::Description;
use redis::{Connection, RedisResult};

use crate::address::{Node, Settings};
use crate::batch::Batch;
use crate::examine;
use crate::script::{Called, Caller, Error};

const EXAMINE_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Finder {
    settings: Arc<Settings>,
    caller: Caller,
    /// Those to ask, of which the first is the last that helped.
    nodes: Vec<Node>,
    connections: HashMap<Node, Connection>,
    examined: Option<(Node, Instant)>,
    description: Description,
    latest: Option<Node>,
}

impl Finder {
    pub fn new(settings: Arc<Settings>) -> Self {
        let (caller, nodes) = (Caller::new(&settings), settings.address.nodes.clone());
        Self {
            settings,
            caller,
            nodes,
            connections: HashMap::new(),
            examined: None,
            description: Description::default(),
            latest: None,
        }
    }

    /// The primary, once it has taken a write. The error is that of the first node.
    pub fn find(&mut self) -> Result<(Node, Description), Error> {
        let (primary, called) = self.reach().inspect_err(|_| self.examined = None)?;
        self.examine(&primary, called.now_ms);
        self.latest = Some(primary.clone());
        Ok((primary, Description { counts: Some(called.id), ..self.description.clone() }))
    }

    fn reach(&mut self) -> Result<(Node, Called), Error> {
        let (mut first_error, has_sentinels) = (None, self.settings.address.name.is_some());
        for node in self.nodes.clone() {
            match self.find_through(&node) {
                Ok((primary, called)) => {
                    self.put_first(if has_sentinels { node } else { primary.clone() });
                    return Ok((primary, called));
                }
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
        // A primary outlives its Sentinels.
        let latest = self.latest.clone().filter(|_| has_sentinels);
        let reached =
            latest.and_then(|primary| self.write_to(&primary).ok().map(|called| (primary, called)));
        reached.ok_or_else(|| first_error.expect("an address has a node"))
    }

    fn find_through(&mut self, node: &Node) -> Result<(Node, Called), Error> {
        let settings = self.settings.clone();
        let mut primary = match &settings.address.name {
            Some(name) => self.ask_sentinel(node, name)?,
            None => node.clone(),
        };
        let mut called = self.write_to(&primary);
        if let Some((moved_to, _)) = called.as_ref().err().and_then(|error| error.redirect_node())
            && let Some((host, Ok(port))) =
                moved_to.rsplit_once(':').map(|(host, port)| (host, port.parse()))
        {
            primary = primary.peer(host, port);
            called = self.write_to(&primary);
        }
        let called = called.map_err(|error| Error::of(&error, &primary, &settings))?;
        Ok((primary, called))
    }

    fn ask_sentinel(&mut self, node: &Node, name: &str) -> Result<Node, Error> {
        let question = redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).take();
        match self
            .with(node, Settings::connect_to_sentinel, |_, connection| question.query(connection))
        {
            Ok(Some((host, port))) => Ok(Node { host, port }),
            Ok(None) => {
                Err(Error::Away(format!("the Sentinel {node} knows no primary called {name}")))
            }
            Err(error) => Err(Error::of(&error, node, &self.settings)),
        }
    }

    fn write_to(&mut self, node: &Node) -> RedisResult<Called> {
        self.with(node, Settings::connect, |caller, connection| {
            caller.call(connection, &Batch::default(), None)
        })
    }

    fn examine(&mut self, primary: &Node, now_ms: u64) {
        let is_fresh = self
            .examined
            .as_ref()
            .is_some_and(|(node, at)| node == primary && at.elapsed() < EXAMINE_EVERY);
        let Some(connection) = self.connections.get_mut(primary).filter(|_| !is_fresh) else {
            return;
        };
        self.examined = Some((primary.clone(), Instant::now()));
        self.description = examine::describe(connection, now_ms);
        let (given, peers) =
            (&self.settings.address.nodes, examine::cluster_nodes(connection, primary));
        if !peers.is_empty() {
            self.nodes = peers
                .into_iter()
                .filter(|peer| !given.contains(peer))
                .chain(given.clone())
                .collect();
        }
    }

    fn put_first(&mut self, node: Node) {
        self.nodes.retain(|other| *other != node);
        self.nodes.insert(0, node);
    }

    /// A connection is kept until it fails. One that the store has closed meanwhile is no failure.
    fn with<T>(
        &mut self,
        node: &Node,
        connect: fn(&Settings, &Node) -> RedisResult<Connection>,
        ask: impl Fn(&mut Caller, &mut Connection) -> RedisResult<T>,
    ) -> RedisResult<T> {
        let (is_new, mut entry) = match self.connections.entry(node.clone()) {
            Entry::Occupied(entry) => (false, entry),
            Entry::Vacant(entry) => (true, entry.insert_entry(connect(&self.settings, node)?)),
        };
        let answer = ask(&mut self.caller, entry.get_mut());
        let Err(error) = &answer else { return answer };
        entry.remove();
        if is_new || !error.is_connection_dropped() {
            answer
        } else {
            self.with(node, connect, ask)
        }
    }
}
