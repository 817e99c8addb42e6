//! Our own requests, under a fake clock.

use std::net::Ipv4Addr;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_proto::*;
use ratelimitly_server::{Arrival, Decider, Now};

const DAY_S: u32 = 86_400;
const TODAY_S: u32 = 20_000 * DAY_S;
const HOURLY: Rate = Rate { limit: 10, window_ms: 3_600_000 };

struct Rig {
    decider: Decider,
    envelope: Envelope,
    now: Now,
    /// How long ago each datagram was sealed.
    age_ms: u64,
    rng: StdRng,
}

impl Rig {
    fn new() -> Self {
        let key = ApiKey::parse(ApiKey::spell_local(Auth::Cookie, 1, &[1; 32]).as_bytes()).unwrap();
        let now = Now { monotonic_ms: 1, unix_ms: u64::from(TODAY_S) * 1000 + 5000 };
        let (envelope, rng) = (Envelope::new(&key), StdRng::seed_from_u64(1));
        Self { decider: Decider::new(vec![key], None, 1), envelope, now, age_ms: 0, rng }
    }

    fn pass(&mut self, ms: u64) {
        self.now = Now { monotonic_ms: self.now.monotonic_ms + ms, unix_ms: self.now.unix_ms + ms };
    }

    /// Under a new request ID. The envelope refuses a reply that is too large.
    fn send(&mut self, pdu: &[u8]) -> Option<Response> {
        let (request_id, unix_ms) = (RequestId(self.rng.random()), self.now.unix_ms - self.age_ms);
        let (mut datagram, mut response) = (Vec::new(), Response::default());
        let header = Header { sender: 1, request_id, unix_ms, keep_port: false };
        self.envelope.seal(&header, &[0; 12], &mut datagram, |out| out.extend(pdu));
        let arrival = Arrival { from: Ipv4Addr::LOCALHOST.into(), waited_ms: 0 };
        let mut reply = self.decider.handle(&mut datagram, arrival, self.now)?;
        self.envelope
            .open(&mut reply)
            .unwrap()
            .1
            .read_response(Protocol::V2, &mut response)
            .ok()?;
        Some(response)
    }

    fn operate(&mut self, action: Action, resource: Resource) -> Response {
        let pdu = operation(Id(self.rng.random()), action, &[resource]);
        self.send(&pdu).unwrap()
    }

    fn used(&mut self, resource: Resource) -> u32 {
        self.operate(Action::Read, resource).usages[0].status.unwrap().used
    }
}

fn pdu(request: &Request) -> Vec<u8> {
    let mut pdu = Vec::new();
    Pdu::write_request(request, 60, &mut pdu);
    pdu
}

fn operation(id: Id, action: Action, resources: &[Resource]) -> Vec<u8> {
    pdu(&Request {
        operation: Some(Operation { id, action }),
        ..Request::new(vec![], resources.into())
    })
}

/// A hundred in the day that starts so many seconds after today.
fn quota(start_s: i32, tokens: u32) -> Resource {
    let start_s = TODAY_S.saturating_add_signed(start_s);
    Resource::quota(
        b"plan",
        DAY_S,
        100,
        Periods::only(Period { start_s, end_s: start_s + DAY_S }),
        tokens,
    )
}

fn block(note: &str) -> Action {
    Action::Override { effect: Effect::Block, for_ms: 60_000, note: note.into() }
}

#[test]
fn each_operation_takes_effect_once_for_as_long_as_its_datagram_can_be_replayed() {
    let (mut rig, refund) = (Rig::new(), Action::Refund { generation: None });
    let actions =
        [Action::Charge, Action::Spend, Action::Reset, Action::Spend, refund, Action::Grant];
    let pdus: Vec<_> = (0..)
        .zip(actions)
        .map(|(id, it)| operation(Id([id; 16]), it, &[quota(0, 9 - u32::from(id))]))
        .collect();
    for _ in 0..3 {
        assert!(pdus.iter().all(|pdu| rig.send(pdu).unwrap().usages[0].deficit == 0));
        let status = rig.operate(Action::Read, quota(0, 0)).usages[0].status.unwrap();
        assert_eq!((status.used, status.rate.limit), (1, 104));
        rig.pass(29_900);
    }
}

#[test]
fn an_operation_from_before_the_start_waits_to_be_sent_again() {
    let (mut rig, grant) = (Rig::new(), operation(Id([1; 16]), Action::Grant, &[quota(0, 5)]));
    rig.age_ms = 2000;
    assert_eq!(rig.send(&grant).unwrap().progress, Progress::Later);
    rig.pass(2000);
    assert_eq!(rig.send(&grant).unwrap().usages[0].remaining(100), 105);
}

#[test]
fn a_cancelled_charge_is_undone_once_or_never_made() {
    let (mut rig, asked) = (Rig::new(), [quota(0, 7), Resource::new(b"a", HOURLY, 3)]);
    let send =
        |rig: &mut Rig, id, action| rig.send(&operation(Id([id; 16]), action, &asked)).is_some();
    assert!(send(&mut rig, 1, Action::Charge) && send(&mut rig, 2, Action::Charge));
    assert!([2, 2, 3].into_iter().all(|id| send(&mut rig, id, Action::Cancel)));
    assert!(!send(&mut rig, 2, Action::Charge) && !send(&mut rig, 3, Action::Charge));
    assert_eq!(asked.map(|resource| rig.used(resource)), [7, 3]);
}

#[test]
fn only_a_period_that_starts_later_starts_a_new_count() {
    let mut rig = Rig::new();
    let used = [0, -3600, 0, 4, 0]
        .map(|start_s| rig.operate(Action::Charge, quota(start_s, 10)).usages[0].used);
    assert_eq!(used, [10, 20, 30, 10, 20]);
}

#[test]
fn a_clock_that_is_far_ahead_for_a_while_ends_no_quota() {
    let mut rig = Rig::new();
    rig.operate(Action::Charge, quota(0, 10));
    let right = rig.now;
    rig.age_ms = 400 * 86_400_000;
    rig.pass(rig.age_ms);
    assert_eq!(rig.send(&operation(Id([1; 16]), Action::Read, &[quota(0, 0)])), None);
    rig.decider.storage().expire(rig.now.monotonic_ms);
    (rig.now.unix_ms, rig.age_ms) = (right.unix_ms, 0);
    assert_eq!(rig.used(quota(0, 0)), 10);
}

#[test]
fn a_vendors_request_gets_a_trailer_only_for_a_controlled_bucket_and_no_more_than_fits() {
    let (mut rig, resource) = (Rig::new(), Resource::new(b"a", HOURLY, 1));
    let plain = |count| pdu(&Request::new(vec![], vec![resource; count]));
    assert_eq!(rig.send(&plain(1)).unwrap().usages, [resource.answer(1, 0)]);
    rig.operate(Action::Spend, Resource { tokens: 65_544, ..resource });
    assert_eq!(
        rig.send(&plain(1)).unwrap().usages[0].deficit,
        65_535,
        "65,536 would read as a grant"
    );
    rig.operate(block(""), resource);
    for count in 1..=39 {
        let usages = rig.send(&plain(count)).unwrap().usages;
        assert!(
            usages.iter().all(|usage| usage.deficit > 0 && (count > 16 || usage.status.is_some()))
        );
    }
}

#[test]
fn a_listing_gives_every_ban_and_override_once() {
    let (mut rig, mut expected) = (Rig::new(), Vec::new());
    for number in 0..300u32 {
        let resource = Resource::new(&number.to_le_bytes(), HOURLY, 11);
        if number % 2 == 0 {
            rig.operate(
                Action::Charge,
                Resource { terms: Some(Terms { ban_ms: 9000, periods: None }), ..resource },
            );
            expected.push((resource.id, false));
        }
        if number % 3 == 0 {
            rig.operate(block(&"n".repeat(number as usize % 201)), resource);
            expected.push((resource.id, true));
        }
    }
    let mut listed: Vec<(Id, bool)> = Vec::new();
    loop {
        let list = Action::List { after: listed.last().map(|last| last.0) };
        match &rig.send(&operation(Id([0; 16]), list, &[])).unwrap().in_force[..] {
            [] => break,
            page => listed.extend(page.iter().map(|each| (each.bucket, each.effect.is_some()))),
        }
    }
    listed.sort();
    expected.sort();
    assert_eq!(listed, expected);
}

#[test]
fn garbled_operations_are_answered_or_dropped() {
    let (mut rig, mut answered) = (Rig::new(), 0);
    let slowed =
        Action::Override { effect: Effect::Rate(HOURLY), for_ms: u64::MAX, note: "é".into() };
    let actions =
        [Action::Charge, Action::Cancel, Action::Spend, Action::Reset, Action::Grant, slowed];
    for round in 0..20_000 {
        let resource = [quota(0, u32::MAX), Resource::new(b"a", HOURLY, u32::MAX)][round / 6 % 2];
        let mut pdu = operation(Id(rig.rng.random()), actions[round % 6].clone(), &[resource]);
        for _ in 0..rig.rng.random_range(0..3) {
            let at = rig.rng.random_range(24..pdu.len());
            pdu[at] = [0, 1, 0x7f, 0xff, rig.rng.random()][rig.rng.random_range(0..5)];
        }
        answered += usize::from(rig.send(&pdu).is_some());
        rig.pass(7);
    }
    assert!((8000..19_000).contains(&answered), "{answered}");
}
