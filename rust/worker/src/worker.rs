//! All of a worker's sessions, and the one transport that carries their calls.

use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use ratelimitly_client::Transport;
use ratelimitly_common::ConnectionConfig;
use ratelimitly_engine::{CheckId, Plan, RequestState, ScopeOptions};
use ratelimitly_proto::{Sample, Tracker};
use slab::Slab;

use crate::session::Session;

/// The most sessions that are kept without a user.
const MAX_UNUSED: usize = 16;

/// The index of a session, which stays open for as long as anyone holds this. After that the index
/// is still good for finishing the checks that have begun.
pub type SessionHandle = Rc<usize>;

#[derive(Default)]
pub struct Worker {
    pub transport: Transport,
    sessions: Slab<(SessionHandle, Session)>,
    /// The process is exiting.
    is_closing: bool,
    /// The sessions that have had replies or failures since the last turn.
    answered: Vec<usize>,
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
    /// Finds or makes the session with these settings, and returns whether it is new. It opens nothing.
    pub fn join(&mut self, config: Arc<ConnectionConfig>) -> (SessionHandle, bool) {
        let now = Instant::now();
        for (_, (handle, session)) in &mut self.sessions {
            if session.used_at.is_some() && session.config == config {
                session.used_at = Some(now);
                return (handle.clone(), false);
            }
        }
        let (handle, mut session) =
            (Rc::new(self.sessions.vacant_key()), Session::new(config, now));
        if self.is_closing {
            session.engine.close(now);
        }
        self.sessions.insert((handle.clone(), session));
        self.close_unused(now);
        (handle, true)
    }

    pub fn session(&mut self, index: usize) -> &mut Session {
        &mut self.sessions[index].1
    }

    pub fn sessions(&mut self) -> impl Iterator<Item = &mut Session> {
        self.sessions.iter_mut().map(|(_, (_, session))| session)
    }

    /// Starts a session's socket and discovery, with the servers that other workers know.
    pub fn start(&mut self, index: usize, known: &str, is_counted: bool) {
        let (_, session) = &mut self.sessions[index];
        session.is_counted |= is_counted;
        self.transport.start(session.connect(known));
    }

    /// Begins a check in a session's engine, and queues its calls.
    pub fn begin(
        &mut self,
        index: usize,
        plan: &mut Plan,
        options: ScopeOptions,
        state: &RequestState,
        now: Instant,
    ) -> (CheckId, Next) {
        let (_, session) = &mut self.sessions[index];
        let check = session.engine.begin(plan, options, state, now);
        let next = match session.send_calls(index, &mut self.transport, now) {
            false => Next::Finish,
            true if session.engine.is_ready(check) => {
                self.answered.push(index);
                Next::FinishAndSend
            }
            true => Next::Wait,
        };
        (check, next)
    }

    /// Queues what a session's engine has to send, such as the payments for a final cost.
    pub fn send_calls(&mut self, index: usize, now: Instant) -> bool {
        self.sessions[index].1.send_calls(index, &mut self.transport, now)
    }

    /// Queues a latency sample. The wire holds whole milliseconds, from 1.
    pub fn report(&mut self, index: usize, tracker: Tracker, milliseconds: f64) {
        let sample = Sample { tracker, observed_ms: (milliseconds.round() as u32).max(1) };
        self.transport.report(self.sessions[index].1.connect(""), sample);
    }

    /// Sends what is queued, hands the replies to the engines, and gives `wake` each check that has
    /// become ready. Returns whether [`Self::maintain`] is due.
    pub fn turn(&mut self, mut wake: impl FnMut(CheckId)) -> bool {
        loop {
            self.transport.flush();
            let now = Instant::now();
            let is_due = self.transport.collect(|call| {
                let ((index, tag), reply) = (call.tag, call.outcome.map(|_| &call.response));
                self.sessions[index].1.engine.handle_reply(tag, reply, now);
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
        let now = Instant::now();
        self.close_unused(now);
        for (index, (_, session)) in &mut self.sessions {
            session.engine.maintain(now);
            session.send_calls(index, &mut self.transport, now);
        }
        let is_alive = self.transport.is_running();
        if is_alive {
            self.transport.revive();
        }
        is_alive
    }

    /// Queues what every session can still pay, and ends their leases and credit.
    pub fn close(&mut self) {
        let now = Instant::now();
        self.is_closing = true;
        for (index, (_, session)) in &mut self.sessions {
            session.engine.close(now);
            session.send_calls(index, &mut self.transport, now);
        }
    }

    fn close_unused(&mut self, now: Instant) {
        let mut unused = Vec::new();
        for (index, (handle, session)) in &mut self.sessions {
            match session.used_at {
                Some(_) if Rc::strong_count(handle) > 1 => session.used_at = Some(now),
                Some(at) => unused.push((Reverse(at), index)),
                None => {}
            }
        }
        unused.sort_unstable();
        for (rank, (_, index)) in unused.into_iter().enumerate() {
            let session = self.session(index);
            if rank >= MAX_UNUSED || !session.is_worth_keeping(now) {
                session.used_at = None;
                session.engine.close(now);
                self.send_calls(index, now);
            }
        }
        self.sessions
            .retain(|_, (_, session)| session.used_at.is_some() || !session.engine.is_idle());
    }
}
