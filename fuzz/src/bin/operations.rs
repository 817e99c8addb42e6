//! Operations on a few buckets, each sent twice. The repeat of one that took effect must change nothing.

#![no_main]

use std::net::Ipv4Addr;

use libfuzzer_sys::fuzz_target;
use ratelimitly_fuzz::{peer, seal};
use ratelimitly_proto::*;
use ratelimitly_server::{Arrival, Decider, Now};

/// Which of them, its limit and window, its tokens, its ban, and the bounds of its periods.
type Asked = (u8, [u32; 2], u32, Option<u32>, Option<[u8; 3]>);
/// The operation's ID, its action with a number and a note, the milliseconds before it, and its resources.
type Step<'a> = (u8, u8, u64, &'a str, u16, Vec<Asked>);

const START_S: u32 = 1 << 30;

fuzz_target!(|steps: Vec<Step<'_>>| {
    let (key, _) = peer(1);
    let envelope = Envelope::new(&key);
    let (decider, mut sent) = (Decider::new(vec![key.clone()], None, 1), 0u128);
    let mut now = Now { monotonic_ms: 1, unix_ms: u64::from(START_S) * 1000 };
    let mut ask = |request: &Request, now: Now| {
        sent += 1;
        let request_id = RequestId(sent.to_le_bytes());
        let header = Header { sender: key.id, request_id, unix_ms: now.unix_ms, keep_port: false };
        let (mut pdu, mut response) = (Vec::new(), Response::default());
        Pdu::write_request(request, 60, &mut pdu);
        let arrival = Arrival { from: Ipv4Addr::LOCALHOST.into(), waited_ms: 0 };
        let mut reply = decider.handle(&mut seal(&envelope, &header, &pdu), arrival, now)?;
        envelope.open(&mut reply).unwrap().1.read_response(Protocol::V2, &mut response).unwrap();
        assert!(response.judge(request).is_ok() || request.blocks.resources.len() > 1);
        Some(response)
    };
    for (id, kind, number, note, elapsed_ms, asked) in steps {
        now.monotonic_ms += u64::from(elapsed_ms);
        now.unix_ms += u64::from(elapsed_ms);
        // What has expired is then gone before the first of the two, as it is before the second.
        ask(&operation(0, Action::List { after: None }, vec![]), now);
        while decider.storage().expire(now.monotonic_ms) {}
        let resources = asked.into_iter().map(resource).collect();
        let request = operation(id, action(kind, number, note), resources);
        let [(answer, first), (_, again)] = [(); 2].map(|()| {
            let read =
                |bucket| operation(0, Action::Read, vec![Resource::by_id(Id([bucket; 16]), 0)]);
            (ask(&request, now), [0, 1, 2, 3].map(|bucket| ask(&read(bucket), now).unwrap()))
        });
        if answer
            .is_some_and(|it| it.progress == Progress::Done && it.verdict() == Verdict::Granted)
        {
            assert_eq!(first, again);
        }
    }
});

fn operation(id: u8, action: Action, resources: Vec<Resource>) -> Request {
    Request {
        operation: Some(Operation { id: Id([id; 16]), action }),
        ..Request::new(vec![], resources)
    }
}

fn resource((bucket, [limit, window_ms], tokens, ban_ms, bounds): Asked) -> Resource {
    let periods = bounds.map(|bounds| Periods::new(bounds.map(|it| START_S + u32::from(it)), 0));
    let terms = ban_ms.map(|ban_ms| Terms { ban_ms, periods });
    Resource { id: Id([bucket % 4; 16]), rate: Rate { limit, window_ms }, tokens, terms }
}

fn action(kind: u8, number: u64, note: &str) -> Action {
    let rate = Rate { limit: number as u32, window_ms: (number >> 32) as u32 };
    let overriding = |effect| Action::Override { effect, for_ms: number, note: note.into() };
    match kind % 13 {
        0 => Action::Charge,
        1 => Action::Cancel,
        2 => Action::Spend,
        3 => Action::Refund { generation: number.try_into().ok() },
        4 => Action::Read,
        5 => Action::Reset,
        6 => Action::Grant,
        7 => overriding(Effect::Block),
        8 => overriding(Effect::Allow),
        9 => overriding(Effect::Rate(rate)),
        10 => Action::ClearOverride,
        11 => Action::Describe,
        _ => Action::List { after: None },
    }
}
