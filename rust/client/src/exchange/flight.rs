//! A request from its first transmission to its end.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use ratelimitly_common::Cause;
use ratelimitly_proto::{Delivery, Header, Reception, RequestId, ServerSet, Step};

use super::output::Route;
use super::queue::Queued;
use super::replays::Replay;
use super::sealer::Sealer;
use super::{Destination, Exchange, Now, Output, PORT_PATIENCE};
use crate::call::Call;

pub(super) struct Flight<P> {
    pub call: Box<Call>,
    submitted: Instant,
    /// When it was first sent, or sent again for a known loss, and its number for that.
    sent: Instant,
    number: u64,
    /// The number of the first request that was sent after this one's latest transmission.
    follower: u64,
    /// It has waited past its first horizon, after which a server may have forgotten its ID.
    is_old: bool,
    /// It only waits out the TTL of its latest transmission, and will then fail for this cause.
    ending: Option<Cause>,
    /// A replay of it waits for evidence of loss.
    withheld: bool,
    /// A replay of it waits for room on the wire.
    lost: bool,
    delivery: Delivery,
    route: Arc<Route<P>>,
}

impl<P: Clone> Exchange<P> {
    pub(super) fn launch(
        &mut self,
        Queued { mut call, submitted }: Queued,
        route: Arc<Route<P>>,
        horizon: Instant,
        now: Now,
        out: &mut Output<P>,
    ) {
        let (id, servers, sent) = (self.sealer.new_id(), route.servers.len(), now.instant);
        let number = self.window.handle_send(sent);
        self.replays.handle_send();
        self.silence.handle_send(sent);
        self.port_deadline.get_or_insert(sent + PORT_PATIENCE);
        if call.is_guarded() {
            self.guarded_silence.handle_send(sent);
            self.version.handle_send(&mut call.request.blocks.guards, sent);
        }
        let delivery = Delivery::new(&self.config.policy, servers, sent, horizon);
        let follower = number + 1;
        let flight = Flight {
            call,
            submitted,
            sent,
            number,
            follower,
            is_old: false,
            ending: None,
            withheld: false,
            lost: false,
            delivery,
            route,
        };
        flight.send(id, ServerSet::first(servers), true, &mut self.sealer, now, out);
        self.deadlines.push(Reverse((delivery.deadline(), id)));
        self.flights.insert(id, flight);
    }

    /// Takes an authentic response, which is in `self.reply`.
    pub(super) fn handle_reply(
        &mut self,
        header: &Header,
        arrived: Instant,
        now: Now,
        out: &mut Output<P>,
    ) {
        let patient = self.is_patient(header.request_id, arrived);
        let flight = self.flights.get_mut(&header.request_id);
        if flight.as_ref().is_some_and(|flight| self.version.is_misread(&flight.call, &self.reply))
        {
            return self.stats.dropped_invalid += 1;
        }
        let route = flight.as_ref().map(|flight| &flight.route).or(self.route.as_ref());
        let Some(rank) = route.and_then(|route| route.servers.rank(header.sender)) else {
            return self.stats.dropped_unexpected += 1;
        };
        let reception = flight.map(|flight| (flight.delivery.handle_reply(rank, arrived), flight));
        if matches!(reception, Some((Reception::Late, _))) && !patient {
            return self.stats.dropped_unexpected += 1;
        }
        // Even a reply to a request that has ended shows that the server is there.
        self.silence.handle_reply(arrived);
        self.port_deadline = None;
        if !self.reply.guards.is_empty() {
            self.guarded_silence.handle_reply(arrived);
        }

        let Some((reception, flight)) = reception else {
            return self.stats.dropped_unexpected += 1;
        };
        if flight.call.is_guarded() {
            self.version.confirm();
        }
        self.answered = Some(arrived);
        self.breaker.handle_reply();
        self.replays.handle_reply(flight.number);
        // Ignore steering in replies to an older port: we have moved since.
        self.wants_new_port |= !header.keep_port
            && self.route.as_ref().is_some_and(|route| Arc::ptr_eq(route, &flight.route));
        if reception != Reception::Ignore {
            self.window.handle_reply(flight.number, arrived.saturating_duration_since(flight.sent));
            std::mem::swap(&mut flight.call.response, &mut self.reply);
        }
        if matches!(reception, Reception::Finish | Reception::Late) {
            self.land(header.request_id, None, now, out);
        }
    }

    /// Does what is due for each flight.
    pub(super) fn expire_flights(&mut self, now: Now, out: &mut Output<P>) {
        while let Some(&Reverse((deadline, id))) = self.deadlines.peek() {
            let flight = self.flights.get_mut(&id);
            if flight.is_some() && deadline > now.instant {
                break;
            }
            self.deadlines.pop();
            let Some(flight) = flight else { continue };
            match flight.delivery.handle_timeout(&self.config.policy, now.instant) {
                Step::Finish => self.land(id, None, now, out),
                Step::TimedOut => self.pass_horizon(id, now, out),
                Step::Replay(servers) => self.replay(id, servers, now, out),
                Step::Wait => {}
            }
            if let Some(flight) = self.flights.get(&id) {
                self.deadlines.push(Reverse((flight.delivery.deadline(), id)));
            }
        }
    }

    /// Replays what is known to be lost.
    pub(super) fn send_lost(&mut self, now: Now, out: &mut Output<P>) {
        while let Some(replay) = self.replays.release(|id| !self.flights.contains_key(&id)) {
            if let Some(flight) = self.flights.get_mut(&replay.id) {
                flight.withheld = false;
                self.replay(replay.id, replay.servers, now, out);
            }
        }
        while self.has_room(now.instant)
            && let Some(replay) = self.replays.lost.pop_front()
        {
            self.send_again(replay, now, out);
        }
    }

    /// Puts the flights with guards back in the queue, each with a new horizon.
    pub(super) fn requeue_guarded(&mut self, now: Instant) {
        let mut flights: Vec<_> =
            self.flights.extract_if(|_, flight| flight.call.is_guarded()).collect();
        flights.sort_unstable_by_key(|(_, flight)| flight.number);
        for (_, flight) in flights {
            self.window.handle_end(flight.number);
            self.queue.push_back(Queued { call: flight.call, submitted: now });
        }
    }

    /// Ends a flight, with `failure` or else with the reply that it holds.
    pub(super) fn land(
        &mut self,
        id: RequestId,
        failure: Option<Cause>,
        now: Now,
        out: &mut Output<P>,
    ) {
        self.note_crowd(now.instant);
        let Some(mut flight) = self.flights.remove(&id) else { return };
        self.window.handle_end(flight.number);
        let call = &mut *flight.call;
        call.outcome = match failure {
            Some(failure) => Err(failure),
            None => call.response.judge(&call.request).map_err(|_| Cause::Mismatch),
        };
        let call = &flight.call;
        if call.outcome.is_ok()
            && let Some(silent) = flight.delivery.completion(&self.config.policy, now.instant)
        {
            flight.send(id, silent, false, &mut self.sealer, now, out);
        }
        if call.outcome == Err(Cause::Timeout) && self.config.breaker {
            self.breaker.handle_timeout(now.instant);
        }
        if let Some(protocol) = self.config.protocol {
            out.notices.extend(self.mismatch.observe(call, protocol));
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

    /// Whether a flight may wait past its horizon: it is in a crowd, the servers are working
    /// through what the host sent before it, or it is about to be sent in the other protocol.
    fn is_patient(&self, id: RequestId, at: Instant) -> bool {
        let is_behind = |flight: &Flight<P>| {
            self.answered.max(self.silence.heard_on_host()) > Some(flight.sent)
                && !self.replays.is_overtaken(flight.number + 1)
        };
        let will_move = |flight: &Flight<P>| self.version.is_moving() && flight.call.is_guarded();
        self.is_crowded(at)
            || self.flights.get(&id).is_some_and(|flight| is_behind(flight) || will_move(flight))
    }

    /// Ends a flight that has no reply, unless it may wait on and the servers answer others.
    fn pass_horizon(&mut self, id: RequestId, now: Now, out: &mut Output<P>) {
        let Some(flight) = self.flights.get(&id) else { return };
        let mut since = self.silence.handle_timeout(flight.sent, now.instant);
        if flight.call.is_guarded() {
            since = since.min(self.guarded_silence.handle_timeout(flight.sent, now.instant));
        }
        let (outage, overdue) = (self.outage_after(since), self.overdue_after(flight.submitted));
        let ending = flight.ending.or_else(|| match self.is_patient(id, now.instant) {
            true if now.instant < outage => (overdue <= now.instant).then_some(Cause::Overload),
            _ => Some(Cause::Timeout),
        });
        let (policy, servers) = (&self.config.policy, flight.route.servers.len());
        let horizon = match ending {
            None => (now.instant + policy.horizon()).min(outage).min(overdue),
            // One that was sent again past its horizon has stated a whole TTL, within which a slow
            // server may still charge it.
            Some(_) if flight.is_old => (flight.sent + policy.horizon()).min(outage),
            Some(_) => now.instant,
        };
        if horizon <= now.instant {
            return self.land(id, ending, now, out);
        }
        let delivery = Delivery::new(policy, servers, now.instant, horizon);
        self.flights.entry(id).and_modify(|flight| {
            (flight.delivery, flight.is_old, flight.ending) = (delivery, true, ending)
        });
        self.replay(id, ServerSet::first(servers), now, out);
    }

    fn replay(&mut self, id: RequestId, servers: ServerSet, now: Now, out: &mut Output<P>) {
        let is_crowded = self.is_crowded(now.instant);
        let flight =
            self.flights.get_mut(&id).filter(|flight| !flight.lost && flight.ending.is_none());
        let Some(flight) = flight else { return };
        let replay = Replay { id, servers, follower: flight.follower };
        let newest = flight.number + 1 == self.window.next_number();
        if self.replays.is_overtaken(flight.follower) {
            flight.lost = true;
            self.window.handle_loss();
            return self.replays.lost.push_back(replay);
        }
        let is_affordable = self.replays.afford(newest, now.instant);
        if is_affordable && !is_crowded && !flight.is_old {
            return self.send_again(replay, now, out);
        }
        if !std::mem::replace(&mut flight.withheld, true) {
            self.replays.withheld.push_back(replay);
        }
        if is_affordable {
            self.probe_for_loss(now, out);
        }
    }

    fn send_again(&mut self, Replay { id, servers, .. }: Replay, now: Now, out: &mut Output<P>) {
        let Some(flight) = self.flights.get_mut(&id).filter(|it| it.ending.is_none()) else {
            return;
        };
        if flight.lost {
            // The port may have been left since, for being the one that gets no replies.
            let route = self.route.as_ref().filter(|route| route.servers == flight.route.servers);
            flight.route = route.unwrap_or(&flight.route).clone();
            flight.lost = false;
            flight.sent = now.instant;
            flight.number = self.window.handle_send(now.instant);
        }
        flight.follower = self.window.next_number();
        flight.send(id, servers, false, &mut self.sealer, now, out);
        self.stats.replays += 1;
        self.debug(out, || format!("replayed request {}", hex(id)));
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
