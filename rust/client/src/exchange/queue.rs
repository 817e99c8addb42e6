//! The requests that wait for a route or for room on the wire, and how long any request waits.
//!
//! A lone request ends at its horizon, unless the servers are still answering earlier ones. In a
//! crowd, a delay or a loss may be the crowd's own doing, and a client must not be able to reach
//! the fail policy by making one. So a crowd waits for as long as the servers answer anything, and
//! what is then overdue is refused as an overload.

use std::time::{Duration, Instant};

use ratelimitly_common::Cause;
use ratelimitly_proto::Policy;

use super::{Exchange, Now, Output};
use crate::call::Call;

/// This many requests at once are a crowd, and it is one for a while after it has thinned.
const CROWD: usize = 32;
const CROWD_LINGERS: Duration = Duration::from_secs(1);
/// What a crowd allows past the horizon, because a flood can keep a server from the processor.
pub(super) const GRACE: Duration = Duration::from_millis(250);

/// How long a crowd's request may wait while servers answer. One that is sent at the last moment
/// still has its horizon.
pub fn longest_wait(policy: &Policy) -> Duration {
    Duration::from_secs(5).max(2 * policy.horizon())
}

pub(super) struct Queued {
    pub call: Box<Call>,
    pub submitted: Instant,
}

impl<P: Clone> Exchange<P> {
    /// Sends as much of the queue as may go. Call it after [`Self::handle_timeout`].
    pub fn send_queued(&mut self, now: Now, out: &mut Output<P>) {
        self.send_lost(now, out);
        while !self.queue.is_empty() {
            let route = match self.route() {
                Ok(Some(route)) if self.has_room(now.instant) => Ok(route),
                Ok(_) => return,
                Err(cause) => Err(cause),
            };
            let Some(queued) = self.queue.pop_front() else { return };
            let start = if self.is_crowded(now.instant) { now.instant } else { queued.submitted };
            let horizon = start + self.config.policy.horizon();
            match route {
                Ok(route) if now.instant < horizon => self.launch(queued, route, horizon, now, out),
                Ok(_) => self.fail(queued.call, Cause::NoServer, out),
                Err(cause) => self.fail(queued.call, cause, out),
            }
        }
    }

    /// Whether the servers are being asked, and have answered nothing for so long that it is an outage.
    pub fn is_silent(&self, now: Instant) -> bool {
        !self.flights.is_empty()
            && self.silence.since().is_some_and(|since| self.outage_after(since) <= now)
    }

    pub(super) fn enqueue(&mut self, call: Box<Call>, now: Now, out: &mut Output<P>) {
        self.queue.push_back(Queued { call, submitted: now.instant });
        self.note_crowd(now.instant);
        self.send_queued(now, out);
    }

    pub(super) fn expire_queue(&mut self, now: Instant, out: &mut Output<P>) {
        while let Some((deadline, cause)) = self.queue_expiry()
            && deadline <= now
            && let Some(queued) = self.queue.pop_front()
        {
            self.fail(queued.call, cause, out);
        }
    }

    pub(super) fn queue_deadline(&self) -> Option<Instant> {
        let (expiry, _) = self.queue_expiry()?;
        let room = self.window.reopens().filter(|_| self.has_route());
        Some(room.map_or(expiry, |room| room.min(expiry)))
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        self.window.admits(now) || !self.is_crowded(now)
    }

    pub(super) fn note_crowd(&mut self, now: Instant) {
        if self.holds_a_crowd() {
            self.crowded_until = Some(now + CROWD_LINGERS);
        }
    }

    pub(super) fn is_crowded(&self, at: Instant) -> bool {
        self.holds_a_crowd() || self.crowded_until.is_some_and(|until| at < until)
    }

    /// When a silence that began at `since` becomes an outage.
    pub(super) fn outage_after(&self, since: Instant) -> Instant {
        let horizon = since + self.config.policy.horizon();
        if self.is_crowded(horizon) { horizon + GRACE } else { horizon }
    }

    pub(super) fn overdue_after(&self, submitted: Instant) -> Instant {
        submitted + longest_wait(&self.config.policy)
    }

    fn holds_a_crowd(&self) -> bool {
        self.flights.len() + self.queue.len() >= CROWD
    }

    /// When the oldest in the queue is to be given up, and why.
    fn queue_expiry(&self) -> Option<(Instant, Cause)> {
        let submitted = self.queue.front()?.submitted;
        if !self.has_route() {
            return Some((self.outage_after(submitted), Cause::NoServer));
        }
        let overdue = self.overdue_after(submitted);
        Some(match self.silence.since().map(|since| self.outage_after(since)) {
            Some(outage) if outage <= overdue => {
                (outage.max(submitted + self.config.policy.horizon()), Cause::Timeout)
            }
            _ => (overdue, Cause::Overload),
        })
    }
}
