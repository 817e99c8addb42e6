//! Which protocol to speak, where the settings name none.
//!
//! Nothing on the wire names it, and a server ignores a guard in the wrong one. So when a guard goes
//! unanswered, a probe asks for it in both. If only the other protocol is answered, several times in
//! a row, that one is spoken from then on, and the waiting requests are sent again in it.

use std::time::{Duration, Instant};

use ratelimitly_common::{Cause, ConnectionConfig};
use ratelimitly_proto::{Blocks, Guard, Protocol, RequestId, Response, Tracker};

use super::{Exchange, Now, Output};
use crate::call::Call;
use crate::notice::Notice;

/// One lost datagram must not move a worker away from the trackers that the others use.
const ANSWERS_TO_MOVE: u32 = 3;

pub(super) struct Version {
    protocol: Protocol,
    is_fixed: bool,
    /// A guard has been answered in this protocol.
    is_confirmed: bool,
    horizon: Duration,
    /// A tracker that has been asked for with no guard answered since, and when to try it in both.
    unanswered: Option<(Tracker, Instant)>,
    probes: Option<Pair>,
}

/// The latest probes for a tracker.
#[derive(Clone, Copy)]
struct Pair {
    tracker: Tracker,
    sent: Instant,
    in_ours: Option<RequestId>,
    in_other: Option<RequestId>,
    /// How many pairs just before this one were answered in the other protocol alone.
    answers: u32,
}

impl Version {
    pub fn new(config: &ConnectionConfig) -> Self {
        Self {
            protocol: config.protocol.unwrap_or_default(),
            is_fixed: config.protocol.is_some(),
            is_confirmed: config.protocol.is_some(),
            horizon: config.policy.horizon(),
            unanswered: None,
            probes: None,
        }
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The protocol in which the reply to this request is to be read.
    pub fn of_reply(&self, id: RequestId) -> Protocol {
        match self.probes {
            Some(pair) if pair.in_other == Some(id) => self.protocol.other(),
            _ => self.protocol,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.unanswered.map(|(_, deadline)| deadline)
    }

    /// Whether the other protocol has been answered, and ours has not.
    pub fn is_moving(&self) -> bool {
        self.probes.is_some_and(|pair| pair.answers > 0)
    }

    /// A server of the other protocol may answer a guard with nonsense rather than ignore it.
    pub fn is_misread(&self, call: &Call, reply: &Response) -> bool {
        let asked = call.request.blocks.guards.first();
        !self.is_confirmed && asked.is_some_and(|asked| !answers(reply, asked.tracker))
    }

    /// Puts the guards of a request that is about to be sent in our protocol.
    pub fn handle_send(&mut self, guards: &mut [Guard], now: Instant) {
        for guard in guards.iter_mut().filter(|_| !self.is_fixed) {
            guard.tracker = guard.tracker.in_protocol(self.protocol);
        }
        if let Some(guard) = guards.first() {
            self.expect_answer(guard.tracker, now);
        }
    }

    pub fn confirm(&mut self) {
        (self.is_confirmed, self.unanswered, self.probes) = (true, None, None);
    }

    fn expect_answer(&mut self, tracker: Tracker, now: Instant) {
        if !self.is_fixed && self.unanswered.is_none() && !self.is_probing(now) {
            // Probe early the first time, so that the request can still be resent within its horizon.
            let patience = if self.is_confirmed { self.horizon } else { self.horizon / 3 };
            self.unanswered = Some((tracker, now + patience));
        }
    }

    fn is_probing(&self, now: Instant) -> bool {
        self.probes.is_some_and(|pair| now < pair.sent + self.horizon)
    }
}

impl<P: Clone> Exchange<P> {
    /// A report is never answered, so a host that only reports must ask for a guard to find out.
    pub(super) fn confirm_version(&mut self, tracker: Tracker, now: Now, out: &mut Output<P>) {
        let version = &mut self.version;
        if version.is_confirmed || version.unanswered.is_some() || version.is_probing(now.instant) {
            return;
        }
        version.expect_answer(tracker, now.instant);
        let in_ours = self.probe_in(self.version.protocol, tracker, now, out);
        self.version.probes =
            Some(Pair { tracker, sent: now.instant, in_ours, in_other: None, answers: 0 });
    }

    pub(super) fn try_other_version(&mut self, now: Now, out: &mut Output<P>) {
        if let Some((tracker, _)) = self.version.unanswered.take_if(|(_, at)| *at <= now.instant) {
            self.probe_in_both(tracker, 0, now, out);
        }
    }

    /// Returns whether `self.reply` is to one of the latest probes.
    pub(super) fn handle_version_reply(
        &mut self,
        id: RequestId,
        arrived: Instant,
        now: Now,
        out: &mut Output<P>,
    ) -> bool {
        let is_probe = |pair: &Pair| [pair.in_ours, pair.in_other].contains(&Some(id));
        let Some(pair) = self.version.probes.filter(is_probe) else { return false };
        let protocol = self.version.of_reply(id);
        if !answers(&self.reply, pair.tracker.in_protocol(protocol)) {
            return true;
        }
        self.note_reply(arrived);
        self.guarded_silence.handle_reply(arrived);
        if protocol == self.version.protocol {
            self.version.confirm();
        } else if pair.answers + 1 < ANSWERS_TO_MOVE {
            self.probe_in_both(pair.tracker, pair.answers + 1, now, out);
        } else {
            self.version.protocol = protocol;
            self.version.confirm();
            self.requeue_guarded(now.instant);
            let text = format!(
                "the servers answer only protocol {0}, so this worker has moved to it; set protocol \
                 to {0} to start there",
                protocol as u8
            );
            out.notices.push(Notice::Problem { cause: Cause::Protocol, text });
        }
        true
    }

    /// Ours goes first, so a server that speaks both answers it first.
    fn probe_in_both(&mut self, tracker: Tracker, answers: u32, now: Now, out: &mut Output<P>) {
        let in_ours = self.probe_in(self.version.protocol, tracker, now, out);
        let in_other = self.probe_in(self.version.protocol.other(), tracker, now, out);
        self.version.probes = Some(Pair { tracker, sent: now.instant, in_ours, in_other, answers });
    }

    fn probe_in(
        &mut self,
        protocol: Protocol,
        tracker: Tracker,
        now: Now,
        out: &mut Output<P>,
    ) -> Option<RequestId> {
        let guards = vec![Guard::new(tracker.in_protocol(protocol), 1)];
        self.send_probe(Blocks { guards, resources: Vec::new() }, now, out)
    }
}

fn answers(reply: &Response, tracker: Tracker) -> bool {
    reply.guards.iter().any(|guard| guard.tracker.id == tracker.id)
}
