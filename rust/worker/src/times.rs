//! What nginx has measured of a request, and what a tracker and its guards are told of it.

use std::time::Duration;

use ratelimitly_config::Source;
use ratelimitly_engine::Timing;

/// As `timing.lua` gives them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub request: Duration,
    pub client_left: bool,
    /// The wait for the upstream's header, if there was an upstream.
    pub upstream: Option<Duration>,
    /// The upstream never ended that wait: the client left, or nothing connected.
    pub is_cut_short: bool,
    /// The upstream's time or else the request's, without what the client added, if that is known.
    pub backend: Option<Duration>,
}

impl Times {
    /// `greatest_ms` is the threshold that fails all of the tracker's guards, if it has any. The request
    /// was `held` here for so long.
    pub fn timing(&self, source: Source, greatest_ms: Option<u32>, held: Duration) -> Timing {
        // The servers read the least sample, so a short wait would let a client stop the shedding by hanging up.
        let fails_all = |waited: &Duration| match greatest_ms {
            Some(threshold) => waited.as_millis() >= threshold.into(),
            None => self.client_left,
        };
        let reported = match source {
            Source::Request => (!self.client_left).then_some(self.request),
            Source::Upstream => self.upstream.filter(|it| !self.is_cut_short || fails_all(it)),
        };
        let backend = match (self.upstream, source) {
            (Some(_), _) => self.backend,
            (None, Source::Request) => self.backend.map(|time| time.saturating_sub(held)),
            (None, Source::Upstream) => None,
        };
        Timing { age: self.request, backend, is_cut_short: self.is_cut_short, reported }
    }
}
