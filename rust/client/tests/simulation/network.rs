//! An exchange and scripted servers, joined by a simulated network under a fake clock.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::StdRng;
use ratelimitly_client::{Call, Exchange, Now, Output, ServerList, Supply};
use ratelimitly_common::{Cause, ConnectionConfig, Servers};
use ratelimitly_proto::*;

/// What a server does with one transmission.
#[derive(Clone, Copy, Debug, Default)]
pub struct Answer {
    pub after_ms: u64,
    pub deficit: u32,
    pub change_port: bool,
    pub wrong_bucket: bool,
    /// Replies under another server ID.
    pub claims: Option<u64>,
}

/// One datagram that a server received.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at_ms: u64,
    pub server: u64,
    pub port: u16,
    pub header: Header,
    pub nonce: Nonce,
    pub protocol: Protocol,
    /// It is the exchange's own, and charges nothing.
    pub is_probe: bool,
}

/// How a request ended: when, and on a verdict by which server.
pub type Ending = (u64, Result<(Verdict, u64), Cause>);

/// Given a datagram and how many its server had received before, the replies.
type Script = Box<dyn FnMut(Sent, usize) -> Vec<Answer>>;

pub struct Network {
    pub exchange: Exchange<u16>,
    pub sent: Vec<Sent>,
    pub endings: Vec<Ending>,
    pub now_ms: u64,
    /// The protocols in which the servers understand a guard.
    pub speaks: Vec<Protocol>,
    /// They answer a guard that they do not understand, with other IDs.
    pub babbles: bool,
    script: Script,
    output: Output<u16>,
    envelope: Envelope,
    start: Instant,
    /// Replies on their way, by arrival time and then order of sending.
    in_transit: BTreeMap<(u64, usize), Vec<u8>>,
    replies: usize,
    /// How many datagrams each server has had.
    received: BTreeMap<u64, usize>,
}

pub fn after(after_ms: u64) -> Answer {
    Answer { after_ms, ..Answer::default() }
}

/// A server's ID is its port.
pub fn servers(ids: &[u64]) -> Supply<ServerList> {
    Supply::Ready(
        ids.iter().map(|&id| (Some(id), SocketAddr::from(([127, 0, 0, 1], id as u16)))).collect(),
    )
}

impl Network {
    pub fn new(
        policy: Policy,
        servers: Supply<ServerList>,
        mut script: impl FnMut(u64, usize) -> Vec<Answer> + 'static,
    ) -> Self {
        Self::scripted(policy, servers, Box::new(move |sent, earlier| script(sent.server, earlier)))
    }

    /// One server, whose replies depend on the time in milliseconds.
    pub fn timed(policy: Policy, mut script: impl FnMut(u64) -> Vec<Answer> + 'static) -> Self {
        Self::scripted(policy, servers(&[1]), Box::new(move |sent, _| script(sent.at_ms)))
    }

    fn scripted(policy: Policy, servers: Supply<ServerList>, script: Script) -> Self {
        let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
        let config = ConnectionConfig {
            key: key.clone(),
            servers: Servers::Discovered { name: "unused.test".into(), resolvers: Vec::new() },
            protocol: None,
            policy,
            bind: None,
            breaker: true,
            debug: false,
        };
        let mut network = Self {
            exchange: Exchange::new(Arc::new(config), servers, StdRng::seed_from_u64(1)),
            sent: Vec::new(),
            endings: Vec::new(),
            now_ms: 0,
            speaks: vec![Protocol::V1, Protocol::V2],
            babbles: false,
            script,
            output: Output::default(),
            envelope: Envelope::new(&key),
            start: Instant::now(),
            in_transit: BTreeMap::new(),
            replies: 0,
            received: BTreeMap::new(),
        };
        network.with(|exchange, now, out| exchange.set_port(Supply::Ready(1), now, out));
        network
    }

    pub fn submit(&mut self) -> &mut Self {
        self.submit_with(None)
    }

    pub fn submit_guarded(&mut self) -> &mut Self {
        let settings =
            TrackerSettings { ttl_ms: 1, max_samples: 1, buffer_size: Some(1), min_samples: 1 };
        self.submit_with(Some(Guard::new(Tracker::in_both(b"service", settings), 100)))
    }

    fn submit_with(&mut self, guard: Option<Guard>) -> &mut Self {
        let mut call = Box::<Call>::default();
        call.request.blocks.guards.extend(guard);
        call.request.blocks.resources.push(Resource::new(
            b"a",
            Rate { limit: 9, window_ms: 1000 },
            1,
        ));
        self.with(|exchange, now, out| exchange.submit(call, now, out));
        self
    }

    pub fn flood(&mut self, requests: usize) -> &mut Self {
        for _ in 0..requests {
            self.submit();
        }
        self
    }

    /// How many requests have ended with a verdict, for `None`, or with this failure.
    pub fn ended(&self, failure: Option<Cause>) -> usize {
        self.endings.iter().filter(|(_, outcome)| outcome.err() == failure).count()
    }

    /// Jumps from event to event until `end_ms`.
    pub fn run_until(&mut self, end_ms: u64) -> &mut Self {
        loop {
            let deadline = self
                .exchange
                .next_deadline()
                .map(|at| (at - self.start).as_nanos().div_ceil(1_000_000) as u64);
            let arrival = self.in_transit.keys().next().map(|key| key.0);
            match deadline.into_iter().chain(arrival).min().filter(|&next| next <= end_ms) {
                Some(next) => self.wake_at(next),
                None => break self.wake_at(end_ms),
            };
        }
    }

    /// Wakes the client at one time, however much it slept through.
    pub fn wake_at(&mut self, ms: u64) -> &mut Self {
        self.now_ms = ms;
        while let Some(entry) = self.in_transit.first_entry().filter(|entry| entry.key().0 <= ms) {
            let ((arrived, _), mut datagram) = entry.remove_entry();
            let arrived = self.start + Duration::from_millis(arrived);
            self.with(|exchange, now, out| {
                exchange.handle_datagram(&mut datagram, arrived, now, out)
            });
        }
        self.with(|exchange, now, out| {
            exchange.handle_timeout(now, out);
            exchange.send_queued(now, out);
        });
        self
    }

    /// When each datagram was sent, and to which server.
    pub fn timeline(&self) -> Vec<(u64, u64)> {
        self.sent.iter().map(|sent| (sent.at_ms, sent.server)).collect()
    }

    /// Calls the exchange and carries out what it asks for.
    pub fn with(&mut self, call: impl FnOnce(&mut Exchange<u16>, Now, &mut Output<u16>)) {
        let now =
            Now { instant: self.start + Duration::from_millis(self.now_ms), unix_ms: self.now_ms };
        call(&mut self.exchange, now, &mut self.output);
        let mut datagrams = Vec::new();
        self.output.outbox.drain(|destination, batch| {
            for address in destination.addresses() {
                datagrams.extend(
                    batch
                        .datagrams()
                        .map(|bytes| (*destination.port(), address.port(), bytes.to_vec())),
                );
            }
        });
        for (port, server, datagram) in datagrams {
            self.serve(port, server.into(), datagram);
        }
        for call in self.output.finished.drain(..) {
            let ending = call.outcome.map(|verdict| (verdict, call.response.usages[0].used.into()));
            self.endings.push((self.now_ms, ending));
        }
    }

    /// A server signs its answer by writing its ID as the tokens used.
    fn serve(&mut self, port: u16, server: u64, mut datagram: Vec<u8>) {
        let nonce = datagram[44..56].try_into().unwrap();
        let (header, pdu) = self.envelope.open(&mut datagram).unwrap();
        let mut request = Request::default();
        let parses = |&protocol: &Protocol| pdu.read_request(protocol, &mut request).is_ok();
        let protocol = [Protocol::V1, Protocol::V2].into_iter().find(parses).unwrap();
        let Blocks { mut guards, resources } = request.blocks;
        let is_probe = resources.iter().all(|&resource| resource == Resource::never_granted());
        let received = self.received.entry(server).or_default();
        let earlier = std::mem::replace(received, *received + 1);
        let sent = Sent { at_ms: self.now_ms, server, port, header, nonce, protocol, is_probe };
        self.sent.push(sent);
        if !guards.is_empty() && !self.speaks.contains(&protocol) {
            if !self.babbles {
                return;
            }
            guards[0].tracker.id.0[0] ^= 1;
        }

        for answer in (self.script)(sent, earlier) {
            let usages = resources.iter().map(|resource| {
                let mut usage = resource.answer(server as u32, answer.deficit);
                usage.id.0[0] ^= u8::from(answer.wrong_bucket);
                usage
            });
            let response = Response::new(guards.clone(), usages.collect());
            let header = Header {
                sender: answer.claims.unwrap_or(server),
                keep_port: !answer.change_port,
                ..header
            };
            let mut reply = Vec::new();
            self.envelope
                .seal(&header, &[0; 12], &mut reply, |out| Pdu::write_response(&response, out));
            self.replies += 1;
            self.in_transit.insert((self.now_ms + answer.after_ms, self.replies), reply);
        }
    }
}
