//! The host's side: queueing, flushing and collecting, for all of a process's connections.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Instant;

use ratelimitly_common::Cause;
use ratelimitly_proto::Sample;

use crate::call::Call;
use crate::connection::{Connection, Shared};
use crate::exchange::{Exchange, Now, Output, Supply};
use crate::mailbox::Mailbox;
use crate::notice::{ConnectionNotice, MAX_NOTICES, Notice};
use crate::ports::Port;
use crate::reactor::Reactor;
use crate::task::Task;

/// The most requests that may wait at once. Further ones end without waiting.
const MAX_PENDING: usize = 65_536;
const MAX_INCIDENTAL: usize = 16_384;
/// Spare calls beyond this are freed, so that a burst leaves little behind.
const MAX_SPARE: usize = 1024;
/// So many leave without waiting for a flush, and the servers decide them while the host reads more requests.
const EARLY_BATCH: usize = 32;

/// Holds no thread and no socket until something is flushed or a doorbell is installed.
#[derive(Default)]
pub struct Transport {
    mailbox: Arc<Mailbox>,
    reactor: Option<Reactor>,
    queue: Vec<Queued>,
    output: Output<Port>,
    notices: Vec<ConnectionNotice>,
    #[allow(clippy::vec_box, reason = "a call changes hands several times")]
    spare: Vec<Box<Call>>,
    pending: usize,
    incidental: usize,
    /// The connections that are to run even with no requests.
    started: Vec<Weak<Shared>>,
}

struct Queued {
    connection: Arc<Shared>,
    /// Sorting by this puts datagrams of one size together, and keeps their order.
    order: (usize, usize),
    job: Job,
}

enum Job {
    Call(Box<Call>),
    Report(Sample),
}

impl Transport {
    /// A call to fill in. Its fields hold whatever they held last.
    pub fn new_call(&mut self) -> Box<Call> {
        self.spare.pop().unwrap_or_default()
    }

    /// Queues a call, until the next [`Self::flush`] at most. Unless this fails, the call comes back exactly
    /// once from [`Self::collect`], whether or not anyone still wants it.
    pub fn submit(&mut self, connection: &Connection, mut call: Box<Call>) -> Result<(), Cause> {
        connection.0.config.prepare(&mut call.request)?;
        self.room(connection, &call)?;
        if call.incidental {
            self.incidental += 1;
        } else {
            self.pending += 1;
        }
        self.enqueue(connection, call.request.size(), Job::Call(call));
        if self.queue.len() >= EARLY_BATCH {
            self.flush();
        }
        Ok(())
    }

    /// Queues a report for the next [`Self::flush`].
    pub fn report(&mut self, connection: &Connection, sample: Sample) {
        self.enqueue(connection, 0, Job::Report(sample));
        // A host that reports in a loop without yielding must not grow the queue for ever.
        if self.queue.len() > MAX_PENDING {
            self.flush();
        }
    }

    /// Starts a connection's socket and discovery ahead of its first request.
    pub fn start(&mut self, connection: &Connection) {
        let weak = Arc::downgrade(&connection.0);
        if !self.started.iter().any(|started| started.ptr_eq(&weak)) {
            self.started.push(weak);
            self.revive();
        }
    }

    /// Restarts each connection given to [`Self::start`] that has lost its task and waited out its
    /// back-off. A request would too, but a balancer sends none to a host that is not ready.
    pub fn revive(&mut self) {
        self.started.retain(|connection| connection.strong_count() > 0);
        for connection in self.started.iter().filter_map(Weak::upgrade).collect::<Vec<_>>() {
            self.with_exchange(&connection, |_, _, _| {});
        }
    }

    /// Sends all that is queued. Calls that fail here ring no bell, so collect afterwards.
    pub fn flush(&mut self) {
        let mut queue = std::mem::take(&mut self.queue);
        queue.sort_unstable_by_key(|queued| (Arc::as_ptr(&queued.connection), queued.order));
        let mut jobs = queue.drain(..).peekable();
        while let Some(connection) = jobs.peek().map(|queued| queued.connection.clone()) {
            self.with_exchange(&connection, |exchange, now, output| {
                // One batch at a time, so that our thread is not kept from the replies for long.
                let batch = std::iter::from_fn(|| {
                    jobs.next_if(|queued| Arc::ptr_eq(&queued.connection, &connection))
                });
                for queued in batch.take(64) {
                    match queued.job {
                        Job::Call(call) => exchange.submit(call, now, output),
                        Job::Report(sample) => exchange.report(sample, now, output),
                    }
                }
            });
        }
        drop(jobs);
        self.queue = queue;
    }

    /// Shows `visit` each finished call. Returns whether maintenance is due: see [`Self::take_notices`].
    pub fn collect(&mut self, mut visit: impl FnMut(&Call)) -> bool {
        let maintenance = self.mailbox.collect(&mut self.output.finished);
        let incidental = self.output.finished.iter().filter(|call| call.incidental).count();
        self.incidental -= incidental;
        self.pending -= self.output.finished.len() - incidental;
        for call in self.output.finished.drain(..) {
            visit(&call);
            if self.spare.len() < MAX_SPARE {
                self.spare.push(call);
            }
        }
        maintenance || !self.notices.is_empty()
    }

    /// Maintenance is due with every notice and four times a second.
    pub fn take_notices(&mut self) -> Vec<ConnectionNotice> {
        let mut notices = self.mailbox.take_notices();
        notices.append(&mut self.notices);
        notices
    }

    /// Starts the thread if need be and makes a new doorbell. Returns a loopback port and a
    /// password: whichever socket sends the one to the other is rung from then on.
    pub fn install_doorbell(&mut self) -> io::Result<(u16, String)> {
        self.reactor()?;
        self.mailbox.install_bell()
    }

    /// Rings the doorbell, as the heartbeat does.
    pub fn ring(&self) {
        self.mailbox.beat();
    }

    /// Whether the thread is there to ring the doorbell.
    pub fn is_running(&self) -> bool {
        self.reactor.as_ref().is_some_and(Reactor::is_running)
    }

    fn room(&self, connection: &Connection, call: &Call) -> Result<(), Cause> {
        let has_room = if call.incidental {
            self.incidental < MAX_INCIDENTAL
        } else {
            self.pending < MAX_PENDING
        };
        if has_room {
            Ok(())
        } else if connection.0.lock().exchange.is_silent(Instant::now()) {
            Err(Cause::Timeout)
        } else {
            Err(Cause::Overload)
        }
    }

    fn enqueue(&mut self, connection: &Connection, size: usize, job: Job) {
        self.queue.push(Queued {
            connection: connection.0.clone(),
            order: (size, self.queue.len()),
            job,
        });
    }

    /// Runs `work` under the connection's lock, then sends what it made and sees that a task follows it up.
    fn with_exchange(
        &mut self,
        connection: &Arc<Shared>,
        work: impl FnOnce(&mut Exchange<Port>, Now, &mut Output<Port>),
    ) {
        let now = Now::read();
        let mut state = connection.lock();
        let start = state.startable.take_if(|at| *at <= now.instant).is_some();
        if start {
            state.exchange.set_port(Supply::Awaited, now, &mut self.output);
        }
        work(&mut state.exchange, now, &mut self.output);
        let deadline = state.exchange.next_deadline();
        let wake =
            deadline.is_some_and(|deadline| state.alarm.is_none_or(|alarm| deadline < alarm));
        if wake {
            state.alarm = deadline;
        }
        drop(state);

        connection.transmit(&mut self.output);
        if start {
            let task = Task::new(connection.clone(), self.mailbox.clone());
            match self.reactor() {
                Ok(reactor) => drop(reactor.handle.spawn(task.run())),
                Err(error) => {
                    let text = format!("cannot start the client's thread: {error}");
                    self.output.notices.push(Notice::Problem { cause: Cause::Thread, text });
                }
            }
        } else if wake {
            connection.wake.notify_one();
        }
        let notices = self.output.notices.drain(..);
        self.notices.extend(
            notices.map(|notice| ConnectionNotice { connection: connection.name.clone(), notice }),
        );
        self.notices.truncate(MAX_NOTICES);
    }

    fn reactor(&mut self) -> io::Result<&Reactor> {
        let reactor = match self.reactor.take().filter(Reactor::is_running) {
            Some(running) => running,
            None => Reactor::start(self.mailbox.clone())?,
        };
        Ok(self.reactor.insert(reactor))
    }
}
