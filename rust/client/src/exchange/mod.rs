//! All of one link's requests in flight. No sockets and no clock: `P` stands for a source port.

mod breaker;
mod output;
mod sealer;
mod suspicion;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use foldhash::HashMap;
use rand::rngs::StdRng;
use ratelimitly_common::{Cause, Connection};
use ratelimitly_proto::{Delivery, Reception, RequestId, Response, Sample, ServerSet, Step};

use crate::call::Call;
use crate::notice::Notice;
use crate::servers::ServerList;
use crate::stats::Stats;
use breaker::Breaker;
use output::Route;
pub use output::{Destination, Output};
use sealer::Sealer;
use suspicion::Suspicion;

const MAX_PARKED_REPORTS: usize = 256;

pub struct Exchange<P> {
    pub stats: Stats,
    connection: Arc<Connection>,
    sealer: Sealer,
    servers: Supply<ServerList>,
    port: Supply<P>,
    /// Present when both of the above are ready.
    route: Option<Arc<Route<P>>>,
    /// A server has asked us to leave the current port.
    steered: bool,
    flights: HashMap<RequestId, Flight<P>>,
    /// Each flight's deadline. An entry outlives its flight until it comes to the top.
    deadlines: BinaryHeap<Reverse<(Instant, RequestId)>>,
    /// What waits for a route, with the time it was submitted.
    parked: VecDeque<(Instant, Box<Call>)>,
    parked_reports: Vec<Sample>,
    breaker: Breaker,
    suspicion: Suspicion,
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

struct Flight<P> {
    call: Box<Call>,
    submitted: Instant,
    delivery: Delivery,
    route: Arc<Route<P>>,
}

impl Now {
    pub fn read() -> Self {
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Self { instant: Instant::now(), unix_ms }
    }
}

impl<P: Clone> Exchange<P> {
    /// `rng` must not be shared with another process: it makes request IDs and nonces.
    pub fn new(connection: Arc<Connection>, servers: Supply<ServerList>, rng: StdRng) -> Self {
        Self {
            stats: Stats::default(),
            sealer: Sealer::new(&connection, rng),
            connection,
            servers,
            port: Supply::Awaited,
            route: None,
            steered: false,
            flights: HashMap::default(),
            deadlines: BinaryHeap::new(),
            parked: VecDeque::new(),
            parked_reports: Vec::new(),
            breaker: Breaker::default(),
            suspicion: Suspicion::default(),
            reply: Response::default(),
        }
    }

    pub fn submit(&mut self, call: Box<Call>, now: Now, out: &mut Output<P>) {
        if self.breaker.admit(now.instant) {
            self.dispatch(call, now.instant, now, out);
        } else {
            self.fail(call, Cause::Breaker, out);
        }
    }

    pub fn report(&mut self, sample: Sample, now: Now, out: &mut Output<P>) {
        let allowed = self.connection.key.quotas.allows_buffer(sample.tracker.settings.buffer_size);
        match self.route() {
            Ok(Some(route)) if allowed => {
                let servers = ServerSet::first(route.servers.len());
                out.outbox.push(Destination { route, servers, first: false }, |out| {
                    self.sealer.report(sample, now, out)
                });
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
            pdu.read_response(self.connection.protocol, &mut self.reply).map(|()| header)
        });
        let Ok(header) = opened else { return self.stats.dropped_invalid += 1 };
        let received = self.flights.get_mut(&header.request_id).and_then(|flight| {
            let reception =
                flight.delivery.handle_reply(flight.route.servers.rank(header.sender)?, arrived);
            (reception != Reception::Late).then_some((flight, reception))
        });
        let Some((flight, reception)) = received else { return self.stats.dropped_unexpected += 1 };

        self.breaker.handle_reply();
        // A request that left from an older port has had its wish already.
        self.steered |= !header.keep_port
            && self.route.as_ref().is_some_and(|route| Arc::ptr_eq(route, &flight.route));
        if reception != Reception::Ignore {
            std::mem::swap(&mut flight.call.response, &mut self.reply);
        }
        if reception == Reception::Finish {
            self.land(header.request_id, None, now, out);
        }
    }

    /// Ends a request whose first transmission reached no address.
    pub fn handle_send_failure(&mut self, id: RequestId, now: Now, out: &mut Output<P>) {
        self.land(id, Some(Cause::Send), now, out);
    }

    /// Does whatever is due. Call it after the datagrams that have already arrived.
    pub fn handle_timeout(&mut self, now: Now, out: &mut Output<P>) {
        while self.parked_deadline().is_some_and(|deadline| deadline <= now.instant)
            && let Some((_, call)) = self.parked.pop_front()
        {
            self.fail(call, Cause::NoServer, out);
        }
        while let Some(&Reverse((deadline, id))) = self.deadlines.peek() {
            let flight = self.flights.get_mut(&id);
            if flight.is_some() && deadline > now.instant {
                break;
            }
            self.deadlines.pop();
            let Some(flight) = flight else { continue };
            match flight.delivery.handle_timeout(&self.connection.policy, now.instant) {
                Step::Finish => self.land(id, None, now, out),
                Step::TimedOut => self.land(id, Some(Cause::Timeout), now, out),
                step => {
                    self.deadlines.push(Reverse((flight.delivery.deadline(), id)));
                    if let Step::Replay(servers) = step {
                        flight.send(id, servers, false, &mut self.sealer, now, out);
                        self.stats.replays += 1;
                        self.debug(out, || format!("replayed request {}", hex(id)));
                    }
                }
            }
        }
    }

    /// When [`Self::handle_timeout`] is next due. `None` means that no request is waiting.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines
            .peek()
            .map(|deadline| deadline.0.0)
            .into_iter()
            .chain(self.parked_deadline())
            .min()
    }

    /// Later requests go to these servers; those in flight keep theirs.
    pub fn set_servers(&mut self, servers: Supply<ServerList>, now: Now, out: &mut Output<P>) {
        self.servers = servers;
        self.reroute(now, out);
    }

    /// Later requests leave from this port; those in flight keep theirs.
    pub fn set_port(&mut self, port: Supply<P>, now: Now, out: &mut Output<P>) {
        (self.port, self.steered) = (port, false);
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
        self.steered
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty() && self.parked.is_empty() && self.parked_reports.is_empty()
    }

    pub fn has_route(&self) -> bool {
        self.route.is_some()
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
        for (submitted, call) in std::mem::take(&mut self.parked) {
            self.dispatch(call, submitted, now, out);
        }
        for sample in std::mem::take(&mut self.parked_reports) {
            self.report(sample, now, out);
        }
    }

    fn parked_deadline(&self) -> Option<Instant> {
        self.parked.front().map(|(submitted, _)| *submitted + self.connection.policy.horizon())
    }

    fn dispatch(&mut self, call: Box<Call>, submitted: Instant, now: Now, out: &mut Output<P>) {
        let horizon = submitted + self.connection.policy.horizon();
        let route = match self.route() {
            Err(failure) => return self.fail(call, failure, out),
            Ok(_) if now.instant >= horizon => return self.fail(call, Cause::NoServer, out),
            Ok(None) => return self.parked.push_back((submitted, call)),
            Ok(Some(route)) => route,
        };
        let (id, servers) = (self.sealer.new_id(), route.servers.len());
        let delivery = Delivery::new(&self.connection.policy, servers, now.instant, horizon);
        let flight = Flight { call, submitted, delivery, route };
        flight.send(id, ServerSet::first(servers), true, &mut self.sealer, now, out);
        self.deadlines.push(Reverse((delivery.deadline(), id)));
        self.flights.insert(id, flight);
    }

    /// Ends a flight, with `failure` or else with the reply that it holds.
    fn land(&mut self, id: RequestId, failure: Option<Cause>, now: Now, out: &mut Output<P>) {
        let Some(mut flight) = self.flights.remove(&id) else { return };
        let call = &mut *flight.call;
        call.outcome = match failure {
            Some(failure) => Err(failure),
            None => call.response.judge(&call.request.blocks).map_err(|_| Cause::Mismatch),
        };
        let call = &flight.call;
        if call.outcome.is_ok()
            && let Some(silent) = flight.delivery.completion(&self.connection.policy, now.instant)
        {
            flight.send(id, silent, false, &mut self.sealer, now, out);
        }
        if call.outcome == Err(Cause::Timeout) && self.connection.breaker {
            self.breaker.handle_timeout(now.instant);
        }
        if self.suspicion.observe(call) {
            out.notices.push(suspicion::notice(self.connection.protocol));
        }
        self.stats.observe(now.instant - flight.submitted);
        self.debug(out, || {
            let buckets: Vec<_> =
                call.request.blocks.resources.iter().map(|resource| resource.id).collect();
            let trackers: Vec<_> =
                call.request.blocks.guards.iter().map(|guard| guard.tracker.id).collect();
            format!(
                "request {} for buckets {buckets:?} and trackers {trackers:?}: {:?}",
                hex(id),
                call.outcome
            )
        });
        out.finished.push(flight.call);
    }

    fn fail(&self, mut call: Box<Call>, failure: Cause, out: &mut Output<P>) {
        call.outcome = Err(failure);
        self.debug(out, || format!("a request failed: {}", failure.name()));
        out.finished.push(call);
    }

    pub(crate) fn debug(&self, out: &mut Output<P>, text: impl FnOnce() -> String) {
        if self.connection.debug {
            out.notices.push(Notice::Debug(text()));
        }
    }
}

impl<P> Flight<P> {
    fn send(
        &self,
        id: RequestId,
        servers: ServerSet,
        first: bool,
        sealer: &mut Sealer,
        now: Now,
        out: &mut Output<P>,
    ) {
        let destination = Destination { route: self.route.clone(), servers, first };
        out.outbox.push(destination, |out| sealer.request(id, &self.call.request, now, out));
    }
}

fn hex(id: RequestId) -> String {
    format!("{:032x}", u128::from_be_bytes(id.0))
}
