//! Tells an outage from a flood: how long the servers have left the host without any reply.

use std::time::{Duration, Instant};

pub(super) struct Silence {
    /// After this long with nothing in flight, an earlier silence says nothing about the present.
    memory: Duration,
    since: Option<Instant>,
    heard: Option<Instant>,
    /// The latest reply to any of the host's workers.
    heard_on_host: Option<Instant>,
    /// When a request was last sent or found unanswered.
    waited: Option<Instant>,
}

impl Silence {
    pub fn new(horizon: Duration) -> Self {
        Self {
            memory: horizon + Duration::from_secs(1),
            since: None,
            heard: None,
            heard_on_host: None,
            waited: None,
        }
    }

    /// `None` if the servers have answered since we last asked.
    pub fn since(&self) -> Option<Instant> {
        self.since.map(|since| self.heard_on_host.map_or(since, |heard| heard.max(since)))
    }

    pub fn heard(&self) -> Option<Instant> {
        self.heard
    }

    pub fn heard_on_host(&self) -> Option<Instant> {
        self.heard_on_host
    }

    pub fn has_waited_after(&self, then: Instant) -> bool {
        self.waited.is_some_and(|waited| waited > then)
    }

    pub fn handle_send(&mut self, now: Instant) {
        if self.since.is_none() || self.waited.is_some_and(|waited| now > waited + self.memory) {
            self.since = Some(now);
        }
        self.waited = Some(now);
    }

    /// Notes that a request which was `sent` is still unanswered. Returns when the silence began.
    pub fn handle_timeout(&mut self, sent: Instant, now: Instant) -> Instant {
        self.waited = Some(now);
        self.since.get_or_insert(self.heard.map_or(sent, |heard| heard.max(sent)));
        self.since().unwrap_or(sent)
    }

    pub fn handle_reply_on_host(&mut self, arrived: Option<Instant>) {
        self.heard_on_host = arrived;
    }

    pub fn handle_reply(&mut self, arrived: Instant) {
        self.since = None;
        self.heard = Some(arrived);
    }
}
