//! The server's rules, under a fake clock.

use std::net::Ipv4Addr;

use ratelimitly_proto::*;
use ratelimitly_server::{Answer, Arrival, Decider, Dropped, Now};

/// From t/vectors.json: 100 buckets, 3 services, a buffer of 50 and a 300 ms horizon.
const KEY: &str = "rl-cookie1jggqqqqqqqqqqqqpqgpsgpgxquyqjzstpsxsurcszyfpx9q4zct3sxg6rvwp68slvsqqqqqrqqqqqpcqqqqryqqqqqkqzqqqg0axlc";
const UNIX_MS: u64 = 1_800_000_000_000;

struct Rig {
    decider: Decider,
    envelope: Envelope,
    header: Header,
    /// The client's.
    protocol: Protocol,
    now_ms: u64,
    /// How long each datagram has been in the socket by `now_ms`.
    waited_ms: u64,
}

impl Rig {
    fn new() -> Self {
        Self::answering(Some(Protocol::V1))
    }

    fn answering(only: Option<Protocol>) -> Self {
        let key = ApiKey::parse(KEY.as_bytes()).unwrap();
        let header = Header {
            sender: key.id,
            request_id: RequestId([0; 16]),
            unix_ms: UNIX_MS,
            keep_port: false,
        };
        Self {
            envelope: Envelope::new(&key),
            decider: Decider::new(vec![key], only, 7),
            header,
            protocol: Protocol::V1,
            now_ms: 0,
            waited_ms: 0,
        }
    }

    fn send(&mut self, pdu: impl FnOnce(&mut Vec<u8>)) -> Option<Response> {
        let (mut datagram, mut response) = (Vec::new(), Response::default());
        self.envelope.seal(&self.header, &[0; 12], &mut datagram, pdu);
        let now = Now { monotonic_ms: self.now_ms, unix_ms: UNIX_MS };
        let arrival = Arrival { from: Ipv4Addr::LOCALHOST.into(), waited_ms: self.waited_ms };
        let mut reply = self.decider.handle(&mut datagram, arrival, now)?;
        let (header, pdu) = self.envelope.open(&mut reply).unwrap();
        assert_eq!(
            (header.sender, header.request_id, header.keep_port),
            (7, self.header.request_id, true)
        );
        pdu.read_response(self.protocol, &mut response).unwrap();
        Some(response)
    }

    /// Under the latest request ID again.
    fn replay(&mut self, resources: &[Resource], guards: &[Guard]) -> Option<Response> {
        let blocks = Blocks { resources: resources.into(), guards: guards.into() };
        self.send(|out| {
            Pdu::write_request(
                &Request { blocks, label: b"label".into(), operation: None },
                u32::MAX,
                out,
            )
        })
    }

    fn ask(&mut self, resources: &[Resource], guards: &[Guard]) -> Option<Response> {
        self.header.request_id =
            RequestId((u128::from_le_bytes(self.header.request_id.0) + 1).to_le_bytes());
        self.replay(resources, guards)
    }

    /// The tokens used and the deficit of each resource.
    fn charge(&mut self, resources: &[Resource]) -> Vec<(u32, u32)> {
        usages(self.ask(resources, &[]))
    }

    fn report(&mut self, tracker: Tracker, latencies: &[u32]) {
        let samples: Vec<_> =
            latencies.iter().map(|&observed_ms| Sample { tracker, observed_ms }).collect();
        assert_eq!(self.send(|out| Pdu::write_report(&samples, out)), None);
    }

    fn held(&self) -> [usize; 3] {
        let stats = self.decider.stats();
        ["buckets", "trackers", "replies"].map(|kind| stats.held[kind].count)
    }

    fn use_key(&mut self, key: &ApiKey) {
        (self.envelope, self.header.sender) = (Envelope::new(key), key.id);
    }

    fn latency(&mut self, tracker: Tracker) -> u32 {
        self.ask(&[], &[Guard::new(tracker, 1)]).unwrap().guards[0].latency_ms
    }
}

fn usages(response: Option<Response>) -> Vec<(u32, u32)> {
    response.unwrap().usages.iter().map(|usage| (usage.used, usage.deficit)).collect()
}

fn bucket(name: impl ToString, limit: u32, tokens: u32) -> Resource {
    Resource::new(name.to_string().as_bytes(), Rate { limit, window_ms: 1000 }, tokens)
}

fn local_key(auth: Auth, id: u64, secret: u8) -> ApiKey {
    ApiKey::parse(ApiKey::spell_local(auth, id, &[secret; 32]).as_bytes()).unwrap()
}

fn tracker(name: &str, buffer_size: u32, min_samples: u32) -> Tracker {
    Tracker::new(
        name.as_bytes(),
        TrackerSettings {
            ttl_ms: 1000,
            max_samples: 3,
            buffer_size: Some(buffer_size),
            min_samples,
        },
    )
}

#[test]
fn a_bucket_refills_continuously_up_to_its_rate() {
    let mut rig = Rig::new();
    for (now_ms, tokens, expected) in [
        (0, 3, (3, 0)),
        (0, 3, (3, 2)),
        (0, 1, (4, 0)),
        (249, 1, (4, 1)),
        (250, 1, (4, 0)),
        (9000, 5, (0, 1)),
        (9000, 4, (4, 0)),
    ] {
        rig.now_ms = now_ms;
        assert_eq!(rig.charge(&[bucket("a", 4, tokens)]), [expected], "{tokens} at {now_ms}");
    }
}

#[test]
fn charging_is_all_or_nothing_and_a_bucket_named_twice_pays_twice() {
    let (mut rig, wide, narrow) = (Rig::new(), bucket("wide", 9, 1), bucket("narrow", 3, 1));
    assert_eq!(rig.charge(&[narrow, wide, narrow]), [(2, 0), (1, 0), (2, 0)]);
    assert_eq!(rig.charge(&[narrow, wide, narrow]), [(2, 0), (1, 0), (2, 1)]);
    rig.report(tracker("slow", 8, 0), &[100]);
    assert_eq!(
        rig.ask(&[wide], &[Guard::new(tracker("slow", 8, 0), 100)]).unwrap().verdict(),
        Verdict::Shed
    );
    assert_eq!(rig.charge(&[narrow, wide]), [(3, 0), (2, 0)]);
}

#[test]
fn extreme_and_zero_rates_do_no_harm() {
    let mut rig = Rig::new();
    let resource =
        |limit, window_ms| Resource::new(b"a", Rate { limit, window_ms }, Resource::BLOCK_TOKENS);
    assert_eq!(rig.charge(&[resource(u32::MAX, u32::MAX)]), [(65535, 0)]);
    assert_eq!(rig.charge(&[resource(0, 1), resource(1, 0)]), [(0, 65535), (1, 65535)]);
}

#[test]
fn a_replay_is_answered_from_memory_for_as_long_as_the_key_allows() {
    let (mut rig, slow) =
        (Rig::new(), [Resource::new(b"a", Rate { limit: 5, window_ms: 3_600_000 }, 1)]);
    assert_eq!(rig.charge(&slow), [(1, 0)]);
    for (now_ms, used) in [(299, 1), (300, 2), (599, 2)] {
        rig.now_ms = now_ms;
        assert_eq!(usages(rig.replay(&slow, &[])), [(used, 0)], "at {now_ms}");
        rig.decider.storage().expire(now_ms);
    }
}

#[test]
fn a_request_that_waited_past_its_ttl_is_not_charged_nor_are_its_later_copies() {
    let (mut rig, asked) = (Rig::new(), [bucket("a", 9, 1)]);
    (rig.now_ms, rig.waited_ms) = (1000, 300);
    assert_eq!(rig.ask(&asked, &[]), None);
    rig.waited_ms = 100;
    assert_eq!(rig.replay(&asked, &[]), None);
    rig.waited_ms = 299;
    assert_eq!(rig.charge(&asked), [(1, 0)]);
    assert_eq!(rig.decider.stats().drops[&Dropped::Late], 2);
}

#[test]
fn a_sender_that_waits_past_the_ttl_gets_its_denial_and_can_ask_again() {
    let (mut rig, asked) = (Rig::new(), [bucket("a", 1, 1)]);
    (rig.now_ms, rig.waited_ms) = (1000, 400);
    assert_eq!(rig.ask(&asked, &[]), None);
    rig.waited_ms = 0;
    assert_eq!(usages(rig.replay(&asked, &[])), [(1, 0)]);
    rig.waited_ms = 400;
    assert_eq!(rig.charge(&asked), [(1, 1)]);
}

#[test]
fn a_replay_that_arrived_in_time_is_not_charged_however_late_it_is_read() {
    let slow = [Resource::new(b"a", Rate { limit: 5, window_ms: 3_600_000 }, 1)];
    for waited_ms in [1, 299, 300, 301, 5000] {
        let mut rig = Rig::new();
        rig.charge(&slow);
        (rig.now_ms, rig.waited_ms) = (299 + waited_ms, waited_ms);
        rig.decider.storage().expire(rig.now_ms);
        rig.replay(&slow, &[]);
        rig.waited_ms = 0;
        assert_eq!(rig.charge(&slow), [(2, 0)], "after {waited_ms}");
    }
}

#[test]
fn a_long_stall_blames_no_clock_and_makes_no_old_sample_new() {
    let (mut rig, backend) = (Rig::new(), tracker("backend", 8, 0));
    (rig.now_ms, rig.waited_ms, rig.header.unix_ms) = (90_000, 60_000, UNIX_MS - 60_000);
    rig.report(backend, &[500]);
    assert_eq!(rig.ask(&[bucket("a", 9, 1)], &[]), None);
    let drops = rig.decider.stats().drops;
    assert_eq!([drops[&Dropped::Clock], drops[&Dropped::Late]], [0, 1]);
    (rig.waited_ms, rig.header.unix_ms) = (0, UNIX_MS);
    assert_eq!(rig.latency(backend), 0);
}

#[test]
fn what_is_stale_foreign_or_in_the_other_protocol_gets_no_answer() {
    let mut rig = Rig::new();
    for (unix_ms, answered) in
        [(UNIX_MS - 30_001, false), (UNIX_MS + 30_001, false), (UNIX_MS - 30_000, true)]
    {
        rig.header.unix_ms = unix_ms;
        assert_eq!(rig.ask(&[bucket("a", 1, 1)], &[]).is_some(), answered);
    }
    assert_eq!(rig.send(|out| Pdu::write_response(&Response::default(), out)), None);
    let version_2 =
        Tracker::new(b"a", TrackerSettings { buffer_size: None, ..tracker("a", 1, 1).settings });
    assert_eq!(rig.ask(&[bucket("a", 1, 1)], &[Guard::new(version_2, 1)]), None);
    rig.header.sender += 1;
    assert_eq!(rig.ask(&[bucket("a", 1, 1)], &[]), None);
    rig.header.sender -= 1;
    rig.use_key(&local_key(Auth::Cookie, 4242, 0));
    assert_eq!(rig.ask(&[bucket("a", 1, 1)], &[]), None);

    let drops = rig.decider.stats().drops;
    let reasons = [Dropped::Clock, Dropped::Malformed, Dropped::Protocol, Dropped::Key];
    assert_eq!(reasons.map(|why| drops[&why]), [2, 1, 1, 2]);
}

#[test]
fn no_label_makes_a_request_pass_for_one_of_the_other_protocol() {
    let shapes = (0..5).flat_map(|guards| (0..20).map(move |label| (guards, label)));
    for (guards, label) in shapes {
        for only in [None, Some(Protocol::V1), Some(Protocol::V2)] {
            for (protocol, buffer_size) in [(Protocol::V1, Some(8)), (Protocol::V2, None)] {
                let mut rig = Rig { protocol, ..Rig::answering(only) };
                let settings = TrackerSettings { buffer_size, ..tracker("", 8, 0).settings };
                let (tracker, resource) = (Tracker::new(b"a", settings), bucket("a", 9, 2));
                rig.report(tracker, &[40]);
                let guard = Guard::new(tracker, 50);
                let blocks = Blocks { guards: vec![guard; guards], resources: vec![resource] };
                let request = Request { blocks, label: vec![b'x'; label], operation: None };
                let expected = Response {
                    guards: vec![Guard { latency_ms: 40, ..guard }; guards],
                    usages: vec![resource.answer(2, 0)],
                    ..Response::default()
                };
                let is_answered = guards == 0 || only.is_none_or(|only| only == protocol);
                assert_eq!(
                    rig.send(|out| Pdu::write_request(&request, 100, out)),
                    is_answered.then_some(expected),
                    "{protocol:?} to {only:?}, with {guards} guards and a label of {label}"
                );
            }
        }
    }
}

#[test]
fn several_keys_share_the_buckets_even_with_one_id() {
    let keys =
        [local_key(Auth::Aes, 1, 1), local_key(Auth::Aes, 1, 2), local_key(Auth::Cookie, 2, 3)];
    let mut rig = Rig::new();
    rig.decider.set_keys(keys.to_vec());
    for (used, key) in (1..).zip(&keys) {
        rig.use_key(key);
        assert_eq!(rig.charge(&[bucket("a", 9, 1)]), [(used, 0)]);
    }
    rig.decider.set_keys(vec![keys[1].clone()]);
    assert_eq!(rig.ask(&[bucket("a", 9, 1)], &[]), None);
    rig.use_key(&keys[1]);
    assert_eq!(rig.charge(&[bucket("a", 9, 1)]), [(4, 0)]);
}

#[test]
fn a_guard_reads_the_least_of_the_latest_unexpired_samples_once_there_are_enough() {
    let (mut rig, backend, small) = (Rig::new(), tracker("backend", 8, 2), tracker("small", 2, 0));
    assert_eq!(rig.latency(small), 0);
    rig.report(small, &[1, 30, 20]);
    assert_eq!(rig.latency(small), 20);

    rig.report(backend, &[10]);
    assert_eq!(rig.latency(backend), 0);
    rig.report(backend, &[50, 60]);
    assert_eq!(rig.latency(backend), 10);
    rig.now_ms = 500;
    rig.report(backend, &[90, 80]);
    for (now_ms, latency) in [(999, 60), (1000, 80), (1500, 0)] {
        rig.now_ms = now_ms;
        assert_eq!(rig.latency(backend), latency, "at {now_ms}");
    }
}

#[test]
fn a_full_table_serves_newcomers_and_keeps_the_spent_buckets_of_any_rate() {
    let (mut rig, spent) = (Rig::new(), [bucket("ann", 10, 10), bucket("bob", 3, 3)]);
    assert_eq!(rig.charge(&spent), [(10, 0), (3, 0)]);
    for name in 0..5000 {
        assert_eq!(rig.charge(&[bucket(name, 10, 1)]), [(1, 0)]);
    }
    assert_eq!(rig.charge(&spent), [(10, 10), (3, 3)]);
    assert_eq!((rig.held()[0], rig.decider.stats().evictions), (100, 4902));
}

#[test]
fn a_table_of_spent_buckets_locks_nobody_out() {
    let mut rig = Rig::new();
    assert!((0..500).all(|name| rig.charge(&[bucket(name, 1, 1)]) == [(1, 0)]));
    assert_eq!(rig.charge(&[bucket("user", 5, 5)]), [(5, 0)]);
    assert_eq!(rig.charge(&[bucket("user", 5, 1)]), [(5, 1)]);
}

#[test]
fn a_key_whose_quota_is_no_buckets_is_granted_none() {
    let (mut rig, mut key) = (Rig::new(), ApiKey::parse(KEY.as_bytes()).unwrap());
    key.quotas.buckets = 0;
    rig.decider.set_keys(vec![key]);
    assert_eq!(rig.charge(&[bucket("a", 5, 1)]), [(0, 1)]);
    assert_eq!((rig.held()[0], rig.decider.stats().decisions[&Answer::Full]), (0, 1));
}

#[test]
fn state_is_bounded_and_idle_state_expires() {
    let mut rig = Rig::new();
    for name in ["a", "b", "c", "d"] {
        rig.report(tracker(name, 8, 0), &[1]);
    }
    for name in 0..150 {
        rig.charge(&[bucket(name, 1, 1)]);
    }
    for _ in 0..200_100 {
        rig.ask(&[], &[]);
    }
    assert_eq!(rig.held(), [100, 3, 200_000]);
    assert_eq!(rig.decider.stats().samples_dropped, 1);
    assert!(rig.decider.storage().expire(1000), "one call forgets only a share");
    while rig.decider.storage().expire(1000) {}
    assert_eq!(rig.held(), [0, 0, 0]);
}
