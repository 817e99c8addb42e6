//! One request's delivery: whom to send to, which reply to take, and when to stop.

use std::time::Instant;

use crate::policy::Policy;

/// The most servers that one request goes to.
pub const MAX_SERVERS: usize = 64;

/// The state of a request that has been sent to every server once.
///
/// Servers are known by rank: 0 is the oldest. The caller holds the replies; this says which to keep.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    /// `None` in the final wait.
    round: Option<u16>,
    deadline: Instant,
    horizon: Instant,
    silent: ServerSet,
    kept: Option<usize>,
}

/// A set of server ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerSet(u64);

/// What to do with a valid reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reception {
    /// A better reply is already kept.
    Ignore,
    /// It came at or after the horizon.
    Late,
    /// Keep it in place of any other, and go on waiting.
    Keep,
    /// End the request with it.
    Finish,
}

/// What to do at a deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    /// Send again, under the same request ID, to these servers.
    Replay(ServerSet),
    /// End the request with the kept reply.
    Finish,
    TimedOut,
}

impl Delivery {
    /// `horizon` is a whole policy's horizon after `sent`, less any time spent waiting for discovery.
    pub fn new(policy: &Policy, servers: usize, sent: Instant, horizon: Instant) -> Self {
        let deadline = horizon.min(sent + policy.round(0));
        Self { round: Some(0), deadline, horizon, silent: ServerSet::first(servers), kept: None }
    }

    /// When to call [`Self::handle_timeout`] next.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub fn handle_reply(&mut self, rank: usize, arrived: Instant) -> Reception {
        if arrived >= self.horizon {
            return Reception::Late;
        }
        self.silent.remove(rank);
        if self.kept.is_some_and(|kept| kept <= rank) {
            Reception::Ignore
        } else if rank == 0 || self.round != Some(0) {
            Reception::Finish
        } else {
            self.kept = Some(rank);
            Reception::Keep
        }
    }

    /// Deadlines count from the first send, so a late call skips rounds instead of stretching them.
    pub fn handle_timeout(&mut self, policy: &Policy, now: Instant) -> Step {
        if now < self.deadline {
            return Step::Wait;
        }
        if self.kept.is_some() {
            return Step::Finish;
        }
        if now >= self.horizon {
            return Step::TimedOut;
        }
        while self.deadline <= now {
            self.round = self.round.filter(|&round| round < policy.replays).map(|round| round + 1);
            self.deadline = match self.round {
                Some(round) => self.horizon.min(self.deadline + policy.round(round)),
                None => self.horizon,
            };
        }
        self.round.map_or(Step::Wait, |_| Step::Replay(self.silent))
    }

    /// The servers to send to once more, now that the request has ended with a grant or a denial.
    pub fn completion(&self, policy: &Policy, now: Instant) -> Option<ServerSet> {
        (policy.completion_delivery && now < self.horizon && self.silent.0 != 0)
            .then_some(self.silent)
    }
}

impl ServerSet {
    /// The `count` oldest servers.
    pub fn first(count: usize) -> Self {
        Self(if count < MAX_SERVERS { (1 << count) - 1 } else { u64::MAX })
    }

    pub fn contains(self, rank: usize) -> bool {
        rank < MAX_SERVERS && self.0 >> rank & 1 == 1
    }

    fn remove(&mut self, rank: usize) {
        if self.contains(rank) {
            self.0 ^= 1 << rank;
        }
    }
}
