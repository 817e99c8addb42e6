//! The connection on which batches are decided.

use std::sync::Arc;
use std::time::Instant;

use ratelimitly_server::{Bounds, Dropped, Job, Now, Outcome, unix_ms};
use redis::Connection;

use crate::address::{Node, Settings};
use crate::answers;
use crate::batch::{self, Batch};
use crate::script::{Called, Caller, Error};

pub(crate) struct Session {
    settings: Arc<Settings>,
    node: Node,
    connection: Connection,
    caller: Caller,
    /// The store's time at `opened`. It needs that to tell how long a request has waited, also in
    /// its own queue, however its clock differs from ours.
    opened_ms: i64,
    opened: Instant,
}

impl Session {
    pub fn open(settings: &Arc<Settings>, node: Node) -> Result<Self, Error> {
        let connection =
            settings.connect(&node).map_err(|error| Error::of(&error, &node, settings))?;
        let (settings, caller, opened) = (settings.clone(), Caller::new(settings), Instant::now());
        let mut session = Self { settings, node, connection, caller, opened_ms: 0, opened };
        session.call(&Batch::default())?;
        Ok(session)
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The jobs' waits and ages are as of `read`.
    pub fn decide(&mut self, jobs: &mut [Job], read: Now, bounds: Bounds) -> Result<(), Error> {
        let since_ms = unix_ms().saturating_sub(read.unix_ms) as i64;
        let read_ms = self.opened_ms + self.running_ms() - since_ms;
        let mut batch = Batch::default();
        let (late, mut fresh): (Vec<_>, Vec<_>) = jobs.iter_mut().partition(|job| is_late(job));
        late.into_iter().for_each(|job| job.outcome = Outcome::Dropped(Dropped::Late));
        fresh.iter().for_each(|job| batch.add(job, read_ms as u64, bounds));
        if !fresh.is_empty() {
            answers::finish(&mut fresh, &self.call(&batch)?.answers);
        }
        Ok(())
    }

    fn call(&mut self, batch: &Batch) -> Result<Called, Error> {
        let sent_ms = self.running_ms();
        let called = self.caller.call(&mut self.connection, batch, None);
        let called = called.map_err(|error| Error::of(&error, &self.node, &self.settings))?;
        // The store read its clock somewhere between our two readings.
        let store_ms = called.now_ms as i64;
        self.opened_ms = self.opened_ms.clamp(store_ms - self.running_ms(), store_ms - sent_ms);
        Ok(called)
    }

    fn running_ms(&self) -> i64 {
        self.opened.elapsed().as_millis() as i64
    }
}

/// Such jobs never reach the store, or a slow one would spend its time on a queue that nobody waits for.
fn is_late(job: &Job) -> bool {
    job.waited_ms >= batch::ttl_ms(job).into()
}
