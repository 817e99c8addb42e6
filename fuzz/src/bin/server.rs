//! Datagrams to the server: a series of them, so that buckets and trackers build up.

#![no_main]

use std::net::{IpAddr, Ipv4Addr};

use libfuzzer_sys::fuzz_target;
use ratelimitly_fuzz::{peer, seal, with_true_size};
use ratelimitly_proto::{Envelope, Header, MAX_DATAGRAM, RequestId, Response};
use ratelimitly_server::{Arrival, Decider, Now};

const FROM: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// A request ID, the milliseconds since the datagram before, those that it waited, and the bytes.
type Datagram<'a> = (u8, u16, u8, &'a [u8]);

fuzz_target!(|input: (u8, Vec<Datagram<'_>>)| {
    let (key, protocol) = peer(input.0);
    let (envelope, sender) = (Envelope::new(&key), key.id);
    let decider = Decider::new(vec![key], Some(protocol), 1);
    let mut now = Now { monotonic_ms: 0, unix_ms: 1 << 40 };

    for (id, elapsed_ms, waited_ms, bytes) in input.1 {
        let arrival = Arrival { from: FROM, waited_ms: waited_ms.into() };
        now.monotonic_ms += u64::from(elapsed_ms);
        decider.storage().expire(now.monotonic_ms);
        let request_id = RequestId([id; 16]);
        let header = Header { sender, request_id, unix_ms: now.unix_ms, keep_port: false };
        let _ = decider.handle(&mut bytes.to_vec(), arrival, now);

        for pdu in [bytes, &with_true_size(bytes)] {
            let mut datagram = seal(&envelope, &header, pdu);
            let Some(mut reply) = decider.handle(&mut datagram, arrival, now) else { continue };
            assert!(reply.len() <= MAX_DATAGRAM);
            let (header, response) = envelope.open(&mut reply).unwrap();
            assert_eq!(header.request_id, request_id);
            response.read_response(protocol, &mut Response::default()).unwrap();
        }
    }
    while decider.storage().expire(u64::MAX) {}
    let stats = decider.stats();
    let held = ["buckets", "trackers", "replies"].map(|kind| stats.held[kind].count);
    assert_eq!(held, [0; 3], "everything is forgotten in the end");
});
