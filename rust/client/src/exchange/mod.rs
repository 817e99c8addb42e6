//! All of one connection's requests. No sockets and no clock: `P` stands for a source port.
//!
//! A request waits in the queue until it has a route and the send window has room, and is then a flight.

mod breaker;
mod flight;
mod mismatch;
mod output;
mod probes;
mod queue;
mod replays;
mod sealer;
mod silence;
mod version;
mod window;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;
use rand::rngs::StdRng;
use ratelimitly_common::{Cause, ConnectionConfig};
use ratelimitly_proto::{RequestId, Response, Sample, ServerSet};

use crate::call::Call;
use crate::notice::Notice;
use crate::servers::ServerList;
use crate::stats::Stats;
use breaker::Breaker;
use flight::Flight;
use mismatch::ProtocolMismatch;
use output::Route;
pub use output::{Destination, Output};
use probes::Probes;
use queue::Queued;
pub use queue::longest_wait;
use replays::Replays;
use sealer::Sealer;
use silence::Silence;
use version::Version;
use window::SendWindow;

const MAX_PARKED_REPORTS: usize = 256;
/// A port is left after this long without a reply. A NAT keeps sending a port's datagrams to the same
/// place for as long as they come, even if the server has moved.
const PORT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Exchange<P> {
    pub stats: Stats,
    config: Arc<ConnectionConfig>,
    sealer: Sealer,
    servers: Supply<ServerList>,
    port: Supply<P>,
    /// Present when both of the above are ready.
    route: Option<Arc<Route<P>>>,
    /// A server has asked us to leave the current port, or none answers it.
    wants_new_port: bool,
    /// When to leave the current port, unless a reply comes first.
    port_deadline: Option<Instant>,
    flights: HashMap<RequestId, Flight<P>>,
    /// Each flight's deadline. An entry outlives its flight until it comes to the top.
    deadlines: BinaryHeap<Reverse<(Instant, RequestId)>>,
    queue: VecDeque<Queued>,
    /// Reports that wait for a route.
    parked_reports: Vec<Sample>,
    window: SendWindow,
    replays: Replays,
    probes: Probes,
    crowded_until: Option<Instant>,
    /// When a flight last had a reply.
    answered: Option<Instant>,
    silence: Silence,
    /// Under the wrong protocol, servers ignore requests with guards and answer the rest.
    guarded_silence: Silence,
    breaker: Breaker,
    version: Version,
    mismatch: ProtocolMismatch,
    reply: Response,
}

/// Something that requests need. They wait for it while it is awaited, and fail while it is missing.
#[derive(Clone, Debug)]
pub enum Supply<T> {
    Awaited,
    Ready(T),
    Missing,
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Every deadline is on this clock.
    pub instant: Instant,
    /// Only for the timestamp on the wire.
    pub unix_ms: u64,
}

impl Now {
    pub fn read() -> Self {
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Self { instant: Instant::now(), unix_ms }
    }
}

impl<P: Clone> Exchange<P> {
    /// `rng` must not be shared with another process: it makes request IDs and nonces.
    pub fn new(config: Arc<ConnectionConfig>, servers: Supply<ServerList>, rng: StdRng) -> Self {
        Self {
            stats: Stats::default(),
            sealer: Sealer::new(&config, rng),
            silence: Silence::new(config.policy.horizon()),
            guarded_silence: Silence::new(config.policy.horizon()),
            version: Version::new(&config),
            window: SendWindow::new(config.policy.horizon()),
            config,
            servers,
            port: Supply::Awaited,
            route: None,
            wants_new_port: false,
            port_deadline: None,
            flights: HashMap::default(),
            deadlines: BinaryHeap::new(),
            queue: VecDeque::new(),
            parked_reports: Vec::new(),
            replays: Replays::default(),
            probes: Probes::default(),
            crowded_until: None,
            answered: None,
            breaker: Breaker::default(),
            mismatch: ProtocolMismatch::default(),
            reply: Response::default(),
        }
    }

    pub fn submit(&mut self, call: Box<Call>, now: Now, out: &mut Output<P>) {
        if self.breaker.admit(now.instant) {
            self.enqueue(call, now, out);
        } else {
            self.fail(call, Cause::Breaker, out);
        }
    }

    pub fn report(&mut self, sample: Sample, now: Now, out: &mut Output<P>) {
        let allowed = self.config.key.quotas.allows_buffer(sample.tracker.settings.buffer_size);
        match self.route() {
            Ok(Some(route)) if allowed => {
                let tracker = sample.tracker.in_protocol(self.version.protocol());
                let (sample, servers) =
                    (Sample { tracker, ..sample }, ServerSet::first(route.servers.len()));
                out.outbox.push(Destination { route, servers, first: false }, |out| {
                    self.sealer.report(sample, now, out)
                });
                self.confirm_version(tracker, now, out);
                self.stats.reports_sent += 1;
                self.debug(out, || {
                    format!("reported {}ms to tracker {}", sample.observed_ms, sample.tracker.id)
                });
            }
            Ok(None) if self.parked_reports.len() < MAX_PARKED_REPORTS => {
                self.parked_reports.push(sample)
            }
            _ => self.stats.reports_dropped += 1,
        }
    }

    /// Takes a datagram that `arrived` at or before `now`, on whichever port.
    pub fn handle_datagram(
        &mut self,
        datagram: &mut [u8],
        arrived: Instant,
        now: Now,
        out: &mut Output<P>,
    ) {
        let opened = self.sealer.envelope.open(datagram).and_then(|(header, pdu)| {
            let protocol = self.version.of_reply(header.request_id);
            pdu.read_response(protocol, &mut self.reply).map(|()| header)
        });
        let Ok(header) = opened else { return self.stats.dropped_invalid += 1 };
        if !self.handle_version_reply(header.request_id, arrived, now, out)
            && !self.handle_probe_reply(header.request_id, arrived)
        {
            self.handle_reply(&header, arrived, now, out);
        }
    }

    /// When it last had any reply, and one with guards.
    pub fn last_replies(&self) -> [Option<Instant>; 2] {
        [self.silence.heard(), self.guarded_silence.heard()]
    }

    /// Takes the latest of [`Self::last_replies`] among the host's workers, so that servers which
    /// others keep busy are not taken for silent ones.
    pub fn handle_replies_on_host(&mut self, [any, guarded]: [Option<Instant>; 2]) {
        self.silence.handle_reply_on_host(any);
        self.guarded_silence.handle_reply_on_host(guarded);
    }

    /// Ends a request whose first transmission reached no address.
    pub fn handle_send_failure(&mut self, id: RequestId, now: Now, out: &mut Output<P>) {
        self.land(id, Some(Cause::Send), now, out);
    }

    /// Does whatever is due. Call it after the datagrams that have already arrived.
    pub fn handle_timeout(&mut self, now: Now, out: &mut Output<P>) {
        self.expire_flights(now, out);
        self.expire_queue(now.instant, out);
        self.try_other_version(now, out);
        self.wants_new_port |= self.port_deadline.take_if(|at| *at <= now.instant).is_some();
    }

    /// When [`Self::handle_timeout`] and [`Self::send_queued`] are next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        let of_flights = self.deadlines.peek().map(|&Reverse((deadline, _))| deadline);
        let deadlines =
            [of_flights, self.queue_deadline(), self.version.deadline(), self.port_deadline];
        deadlines.into_iter().flatten().min()
    }

    /// Later requests go to these servers; those in flight keep theirs.
    pub fn set_servers(&mut self, servers: Supply<ServerList>, now: Now, out: &mut Output<P>) {
        self.servers = servers;
        self.reroute(now, out);
    }

    /// Later requests leave from this port; those in flight keep theirs.
    pub fn set_port(&mut self, port: Supply<P>, now: Now, out: &mut Output<P>) {
        (self.port, self.wants_new_port, self.port_deadline) = (port, false, None);
        self.reroute(now, out);
    }

    /// Fails everything, because nothing will receive for it any more.
    pub fn abandon(&mut self, now: Now, out: &mut Output<P>) {
        self.set_port(Supply::Missing, now, out);
        self.deadlines.clear();
        for (_, flight) in std::mem::take(&mut self.flights) {
            self.fail(flight.call, Cause::NotRunning, out);
        }
    }

    pub fn wants_new_port(&self) -> bool {
        self.wants_new_port
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty() && self.queue.is_empty() && self.parked_reports.is_empty()
    }

    pub fn has_route(&self) -> bool {
        self.route.is_some()
    }

    /// Whether the servers have been silent for a horizon, and some request has been waiting since `then`.
    pub fn is_unanswered(&self, then: Instant, now: Instant) -> bool {
        self.silence.has_waited_after(then)
            && self.silence.since().is_some_and(|since| since + self.config.policy.horizon() <= now)
    }

    pub fn breaker_is_open(&self) -> bool {
        self.breaker.is_open()
    }

    pub fn servers(&self) -> ServerList {
        if let Supply::Ready(servers) = &self.servers {
            servers.clone()
        } else {
            ServerList::default()
        }
    }

    /// `Ok(None)` while a route is worth waiting for.
    fn route(&self) -> Result<Option<Arc<Route<P>>>, Cause> {
        match (&self.port, &self.servers) {
            (Supply::Missing, _) => Err(Cause::NotRunning),
            (_, Supply::Missing) => Err(Cause::NoServer),
            _ => Ok(self.route.clone()),
        }
    }

    fn reroute(&mut self, now: Now, out: &mut Output<P>) {
        self.route = match (self.port.clone(), self.servers.clone()) {
            (Supply::Ready(port), Supply::Ready(servers)) => {
                Some(Arc::new(Route { port, servers }))
            }
            _ => None,
        };
        for sample in std::mem::take(&mut self.parked_reports) {
            self.report(sample, now, out);
        }
        self.send_queued(now, out);
    }

    /// Notes that a server is there, whatever it has answered.
    fn note_reply(&mut self, arrived: Instant) {
        self.silence.handle_reply(arrived);
        self.port_deadline = None;
    }

    fn fail(&self, mut call: Box<Call>, failure: Cause, out: &mut Output<P>) {
        call.outcome = Err(failure);
        self.debug(out, || format!("a request failed: {}", failure.name()));
        out.finished.push(call);
    }

    pub(crate) fn debug(&self, out: &mut Output<P>, text: impl FnOnce() -> String) {
        if self.config.debug {
            out.notices.push(Notice::Debug(text()));
        }
    }
}
