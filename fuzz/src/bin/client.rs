//! Datagrams to a client that has one request in flight.

#![no_main]

use std::sync::Arc;

use libfuzzer_sys::fuzz_target;
use rand::SeedableRng;
use rand::rngs::StdRng;
use ratelimitly_client::{Call, Exchange, Now, Output, ServerList, Supply};
use ratelimitly_common::{ConnectionConfig, Servers};
use ratelimitly_fuzz::{peer, seal, with_true_size};
use ratelimitly_proto::{
    Envelope, Guard, Header, Id, Policy, Protocol, Rate, RequestId, Resource, Tracker,
    TrackerSettings, Verdict,
};

fuzz_target!(|input: (u8, &[u8])| {
    let (choice, bytes) = input;
    let (key, protocol) = peer(choice);
    let envelope = Envelope::new(&key);
    // An exchange has no socket, so nothing is sent there.
    let address = ([127, 0, 0, 1], 1).into();
    let connection = ConnectionConfig {
        key,
        servers: Servers::Fixed(address),
        protocol: Some(protocol),
        policy: Policy::default(),
        bind: None,
        breaker: false,
        debug: true,
    };
    let servers = Supply::Ready(ServerList::fixed(&Servers::Fixed(address)));
    let mut exchange = Exchange::new(Arc::new(connection), servers, StdRng::seed_from_u64(0));
    let (now, out) = (Now::read(), &mut Output::default());
    exchange.set_port(Supply::Ready(()), now, out);
    exchange.submit(call(choice >> 2, protocol), now, out);
    let mut sent = None;
    out.outbox.drain(|_, batch| sent = batch.datagrams().next().and_then(RequestId::of));

    exchange.handle_datagram(&mut bytes.to_vec(), now.instant, now, out);
    assert!(out.finished.is_empty(), "bytes from a stranger ended a request");

    let header = Header { sender: 1, request_id: sent.unwrap(), unix_ms: 0, keep_port: true };
    for pdu in [bytes, &with_true_size(bytes)] {
        exchange.handle_datagram(&mut seal(&envelope, &header, pdu), now.instant, now, out);
    }
    assert!(out.finished.len() <= 1);
    if let Some(call) = out.finished.pop()
        && call.outcome == Ok(Verdict::Granted)
    {
        let (asked, answer) = (&call.request.blocks, &call.response);
        let resources = answer.usages.iter().map(|block| (block.id, block.deficit));
        assert!(resources.eq(asked.resources.iter().map(|block| (block.id, 0))));
        let guards = answer.guards.iter().map(|block| (block.tracker.id, block.passes()));
        assert!(guards.eq(asked.guards.iter().map(|block| (block.tracker.id, true))));
    }
});

/// One to four resources and up to three guards, with IDs that repeat and that a fuzzer can guess.
fn call(choice: u8, protocol: Protocol) -> Box<Call> {
    let id = |index: u8| Id([0xff * (index & 1); 16]);
    let buffer_size = (protocol == Protocol::V1).then_some(1);
    let settings = TrackerSettings { ttl_ms: 1, max_samples: 1, buffer_size, min_samples: 1 };
    let rate = Rate { limit: 1, window_ms: 1 };
    let mut call = Box::<Call>::default();
    let blocks = &mut call.request.blocks;
    blocks.resources.extend((0..=choice & 3).map(|i| Resource::of(id(i), rate, 1)));
    blocks.guards.extend(
        (0..choice >> 4).map(|i| Guard::new(Tracker { id: id(i), settings, other: None }, 1)),
    );
    call
}
