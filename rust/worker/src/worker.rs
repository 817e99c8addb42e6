//! All of a worker's sessions, and the one transport that carries their calls.

use std::cmp::Reverse;
use std::rc::Rc;
use std::time::Duration;

use ratelimitly_client::Transport;
use ratelimitly_common::Store;
use ratelimitly_engine::{CheckId, Plan, RequestState, ScopeOptions};
use ratelimitly_host::Moment;
use ratelimitly_proto::{Sample, Tracker};
use slab::Slab;

use crate::memory::MemorySource;
use crate::monitor::Monitor;
use crate::session::Session;

/// How long a session outlives its last user, for a caller that makes a client for each request.
const LINGER: Duration = Duration::from_secs(5);
/// The most sessions that are kept without a user.
const MAX_UNUSED: usize = 16;
/// How long a process that is ending waits for the replies to its last payments.
const LAST_PAYMENTS: Duration = Duration::from_millis(500);

/// The index of a session, which stays open for as long as anyone holds this. After that the index
/// is still good for finishing the checks that have begun.
pub type SessionHandle = Rc<usize>;

#[derive(Default)]
pub struct Worker {
    pub transport: Transport,
    pub memory: MemorySource,
    pub(crate) monitor: Monitor,
    entries: Slab<Entry>,
    /// The process has been told to exit.
    is_closing: bool,
    /// The sessions that have had replies or failures since the last turn.
    answered: Vec<usize>,
}

struct Entry {
    handle: SessionHandle,
    store: Store,
    /// When it was last known to have a user. `None` once it is closed.
    used_at: Option<Moment>,
    session: Option<Session>,
}

/// What the caller is to do about a check that it has begun.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Finish,
    /// It is ready too, but a payment waits for the next [`Worker::turn`].
    FinishAndSend,
    /// [`Worker::turn`] will name it.
    Wait,
}

impl Worker {
    /// Finds or makes the session with these settings, and returns whether it is new. It opens
    /// nothing, so the master may call it.
    pub fn join(&mut self, store: Store) -> (SessionHandle, bool) {
        let now = Moment::now();
        for (_, entry) in &mut self.entries {
            if entry.used_at.is_some() && entry.store == store {
                entry.used_at = Some(now);
                return (entry.handle.clone(), false);
            }
        }
        let handle = Rc::new(self.entries.vacant_key());
        self.entries.insert(Entry {
            handle: handle.clone(),
            store,
            used_at: Some(now),
            session: None,
        });
        self.close_unused(now);
        (handle, true)
    }

    pub fn store(&self, index: usize) -> &Store {
        &self.entries[index].store
    }

    /// Only for a worker.
    pub fn session(&mut self, index: usize) -> &mut Session {
        self.open(index).0
    }

    /// Starts a session's socket and discovery.
    pub fn start(&mut self, index: usize, is_counted: bool) {
        let (session, transport) = self.open(index);
        session.start(transport, is_counted);
    }

    /// Begins a check in a session's engine, and queues its calls.
    pub fn begin(
        &mut self,
        index: usize,
        plan: &mut Plan,
        options: ScopeOptions,
        state: &RequestState,
        now: Moment,
    ) -> (CheckId, Next) {
        let (session, transport) = self.open(index);
        let check = session.engine.begin(plan, options, state, now);
        let next = match session.send_calls(index, transport, now) {
            false => Next::Finish,
            true if session.engine.is_ready(check) => {
                self.answered.push(index);
                Next::FinishAndSend
            }
            true => Next::Wait,
        };
        (check, next)
    }

    /// Queues what a session's engine has to send, such as the payments for a final cost. Returns
    /// whether there was anything.
    pub fn send_calls(&mut self, index: usize, now: Moment) -> bool {
        let (session, transport) = self.open(index);
        session.send_calls(index, transport, now)
    }

    /// Forgets the usage of the plan's buckets and lifts their bans, or says why it cannot.
    pub fn reset(&mut self, index: usize, plan: &Plan) -> Result<(), &'static str> {
        if !self.store(index).is_our_own() {
            return Err(
                "the RateLimitly service cannot reset a bucket; set server to embedded, or to a server of your own",
            );
        }
        let now = Moment::now();
        self.session(index).engine.reset(plan, now);
        self.send_calls(index, now);
        Ok(())
    }

    /// Takes a latency sample, and returns whether it was queued. The wire holds whole milliseconds, from 1.
    pub fn report(&mut self, index: usize, tracker: Tracker, latency: Duration) -> bool {
        let (session, transport) = self.open(index);
        let observed_ms = ((latency.as_secs_f64() * 1e3).round() as u32).max(1);
        session.send_sample(transport, Sample { tracker, observed_ms })
    }

    /// Sends what is queued, hands the replies to the engines, and gives `wake` each check that has
    /// become ready. Returns whether [`Self::maintain`] is due.
    pub fn turn(&mut self, mut wake: impl FnMut(CheckId)) -> bool {
        loop {
            self.transport.flush();
            let now = Moment::now();
            let is_due = self.transport.collect(|call| {
                let ((index, tag), reply) = (call.tag, call.outcome.map(|_| &call.response));
                if let Some(session) = &mut self.entries[index].session {
                    session.engine.handle_reply(tag, reply, now);
                }
                self.answered.push(index);
            });
            let mut has_queued = false;
            self.answered.dedup();
            while let Some(index) = self.answered.pop() {
                has_queued |= self.send_calls(index, now);
                std::iter::from_fn(|| self.session(index).engine.poll_ready()).for_each(&mut wake);
            }
            if !has_queued {
                return is_due;
            }
        }
    }

    /// Queues the payments that have come due, and ends the sessions that nobody needs. Returns
    /// whether the transport's thread is alive.
    pub fn maintain(&mut self) -> bool {
        let now = Moment::now();
        self.memory.host().maintain();
        self.close_unused(now);
        self.each_engine(|session| session.engine.maintain(now), now);
        let is_alive = self.transport.is_running();
        if is_alive {
            self.transport.revive();
        }
        is_alive
    }

    /// Ends every session's leases and credit, and leaves the debts to the other workers. Returns
    /// whether no payment of a debt awaits its reply.
    pub fn close(&mut self) -> bool {
        self.is_closing = true;
        let now = Moment::now();
        self.each_engine(|session| session.engine.close(now), now);
        !self.is_repaying()
    }

    pub(crate) fn running(&mut self) -> impl Iterator<Item = &mut Session> {
        self.entries.iter_mut().filter_map(|(_, entry)| entry.session.as_mut())
    }

    fn open(&mut self, index: usize) -> (&mut Session, &mut Transport) {
        let Entry { session, store, .. } = &mut self.entries[index];
        let session = session.get_or_insert_with(|| {
            let mut session = Session::new(store, self.memory.host());
            if self.is_closing {
                session.engine.close(Moment::now());
            }
            session
        });
        (session, &mut self.transport)
    }

    fn is_repaying(&mut self) -> bool {
        self.running().any(|session| session.engine.is_repaying())
    }

    fn await_payments(&mut self) {
        let deadline = Moment::now() + LAST_PAYMENTS;
        self.turn(drop);
        while self.is_repaying() && Moment::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
            self.turn(drop);
        }
    }

    fn each_engine(&mut self, work: impl Fn(&mut Session), now: Moment) {
        for (index, entry) in &mut self.entries {
            if let Some(session) = &mut entry.session {
                work(session);
                session.send_calls(index, &mut self.transport, now);
            }
        }
    }

    /// A session with no user stays for as long as there are debts that no other will pay.
    fn close_unused(&mut self, now: Moment) {
        let (mut unused, mut payers) = (Vec::new(), Vec::new());
        for (index, Entry { handle, used_at, session, store }) in &mut self.entries {
            match *used_at {
                Some(_) if Rc::strong_count(handle) > 1 => {
                    *used_at = Some(now);
                    payers.extend(store.connection().filter(|_| session.is_some()).cloned());
                }
                Some(at) => unused.push((Reverse(at), index)),
                None => {}
            }
        }
        unused.sort_unstable();
        for (rank, (Reverse(at), index)) in unused.into_iter().enumerate() {
            let Entry { session, used_at, store, .. } = &mut self.entries[index];
            let counts = store.connection().map(|config| config.counts_id());
            let has_heir = || payers.iter().any(|config| Some(config.counts_id()) == counts);
            let is_needed = |session: &mut Session| {
                now - at < LINGER || (session.engine.has_debts(now) && !has_heir())
            };
            if rank >= MAX_UNUSED || !session.as_mut().is_some_and(is_needed) {
                *used_at = None;
                if let Some(session) = session {
                    session.engine.pay_debts(now);
                    session.send_calls(index, &mut self.transport, now);
                }
            }
        }
        self.entries.retain(|_, Entry { used_at, session, .. }| {
            used_at.is_some() || session.as_ref().is_some_and(|session| !session.engine.is_idle())
        });
    }
}

/// nginx may be stopping, and then the host's debts end with it. The event loop is over, so waiting
/// here holds up no request.
impl Drop for Worker {
    fn drop(&mut self) {
        if self.running().next().is_none() {
            return;
        }
        self.close();
        self.await_payments();
        // Workers that end meanwhile leave their last costs to the one that is paying.
        let deadline = Moment::now() + 2 * LAST_PAYMENTS;
        let mut is_paying = true;
        while is_paying && Moment::now() < deadline {
            let now = Moment::now();
            self.each_engine(|session| session.engine.pay_debts(now), now);
            is_paying = self.is_repaying();
            self.await_payments();
        }
        self.publish(None);
    }
}
