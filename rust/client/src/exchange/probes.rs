//! Requests of our own, which charge nothing, and whose replies only tell us about the servers.
//!
//! A server remembers a request's ID for one horizon. A replay that waits in its queue for longer
//! is charged again. So in a crowd, or past that horizon, a request is sent again only once it is
//! known to be lost. Where no later request can show that, a probe does.

use std::collections::VecDeque;
use std::time::Instant;

use ratelimitly_proto::{Blocks, Request, RequestId, Resource, ServerSet};

use super::{Destination, Exchange, Now, Output};

const MAX_AWAITED: usize = 64;

/// The latest probes for loss, each with the number of the first request that was sent after it.
#[derive(Default)]
pub(super) struct Probes(VecDeque<(RequestId, u64)>);

impl<P: Clone> Exchange<P> {
    pub(super) fn probe_for_loss(&mut self, now: Now, out: &mut Output<P>) {
        let blocks = Blocks { resources: vec![Resource::never_granted()], guards: Vec::new() };
        let Some(id) = self.send_probe(blocks, now, out) else { return };
        if self.probes.0.len() == MAX_AWAITED {
            self.probes.0.pop_front();
        }
        self.probes.0.push_back((id, self.window.next_number()));
    }

    /// Returns whether the reply is to a probe for loss. All that was sent before that has left the wire.
    pub(super) fn handle_probe_reply(&mut self, id: RequestId, arrived: Instant) -> bool {
        let Some(&(_, next)) = self.probes.0.iter().find(|(probe, _)| *probe == id) else {
            return false;
        };
        self.note_reply(arrived);
        self.replays.handle_reply(next);
        self.window.handle_end(next - 1);
        true
    }

    /// Sends it once, to every server. `None` while there is no route.
    pub(super) fn send_probe(
        &mut self,
        blocks: Blocks,
        now: Now,
        out: &mut Output<P>,
    ) -> Option<RequestId> {
        let (route, id) = (self.route.clone()?, self.sealer.new_id());
        let (servers, request) =
            (ServerSet::first(route.servers.len()), Request { blocks, ..Request::default() });
        let destination = Destination { route, servers, first: false };
        out.outbox.push(destination, |out| self.sealer.request(id, &request, now, out));
        Some(id)
    }
}
