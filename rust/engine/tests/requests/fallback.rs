use ratelimitly_common::Cause;
use ratelimitly_engine::*;
use ratelimitly_proto::Rate;

use crate::support::{Request, *};

const OUTAGE: Servers = Servers::Fail(Cause::Timeout);

fn local(options: ScopeOptions) -> ScopeOptions {
    ScopeOptions { fail: Fail::Local, ..options }
}

#[test]
fn each_policy_has_its_outcome_in_an_outage() {
    for (fail, outcome) in [
        (Fail::Open, Outcome::Unavailable),
        (Fail::Close, Outcome::UnavailableRefused),
        (Fail::Local, Outcome::LocalAllowed),
    ] {
        let decision =
            Request::default().meet(ScopeOptions { fail, ..access(0) }, items(&[A, G]), OUTAGE);
        assert_eq!((decision.outcome, decision.failure), (outcome, Some(Cause::Timeout)));
        assert_eq!(decision.at_fault, None);
    }
}

/// How many more requests for the zone the host's count admits.
pub fn left(engine: &mut Engine, name: Name) -> usize {
    let meet = |_: &_| {
        Request::default()
            .meet_in(engine, local(access(9)), items(&[name]), OUTAGE)
            .refusal
            .is_none()
    };
    (0..10).take_while(meet).count()
}

#[test]
fn a_zone_that_an_earlier_scope_skipped_is_charged_by_a_later_one() {
    let (mut engine, mut request) = (engine(), Request::default());
    request.meet_in(
        &mut engine,
        local(check(0)),
        vec![item(C), Rule::new(B, Ask::Nothing)],
        OUTAGE,
    );
    request.meet_in(&mut engine, local(access(1)), items(&[C, B]), OUTAGE);
    assert_eq!([B, C].map(|name| left(&mut engine, name)), [1, 2]);
}

#[test]
fn a_zone_that_a_dry_run_charged_is_asked_for_again_but_charged_once() {
    let (mut engine, mut request) = (engine(), Request::default());
    request.meet_in(&mut engine, local(dry_run(0)), items(&[C]), OUTAGE);
    request.meet_in(&mut engine, local(access(1)), items(&[C]), OUTAGE);
    assert_eq!((request.sent.len(), left(&mut engine, C)), (2, 2));
}

#[test]
fn an_exhausted_zone_refuses_and_the_others_are_not_charged() {
    let mut engine = engine();
    left(&mut engine, B);
    let decision =
        Request::default().meet_in(&mut engine, local(access(0)), items(&[A, B]), OUTAGE);
    assert_eq!(decision.outcome, Outcome::LocalLimited);
    assert_eq!((decision.at_fault, decision.retry_after_s), (Some(B), Some(20)));
    assert_eq!(left(&mut engine, A), 1);
}

#[test]
fn the_count_refills_evenly_at_the_local_rate_and_delays_by_it() {
    let bucket = Rate { limit: 3, window_ms: 3000 };
    let local_rate = Some(LocalRate { written: bucket, bucket });
    let ask = Ask::Tokens { resource: item(A).resource().unwrap(), local_rate };
    let (mut engine, zone) = (engine(), Rule { delay: Some(0), ..Rule::new(A, ask) });
    let delays_ms = [0, 0, 0, 0, 999, 1000, 1001, 2500].map(|ms| {
        let mut request = Request::after_ms(ms);
        let decision = request.meet_in(&mut engine, local(access(0)), vec![zone.clone()], OUTAGE);
        decision.refusal.is_none().then(|| request.delay.unwrap_or_default().as_millis())
    });
    assert_eq!(
        delays_ms,
        [Some(0), Some(1000), Some(2000), None, None, Some(2000), None, Some(1500)]
    );
}

#[test]
fn an_overload_is_refused_under_every_policy() {
    for (_, fail) in Fail::NAMES {
        let (mut engine, options) = (engine(), ScopeOptions { fail, ..access(0) });
        let overload = Servers::Fail(Cause::Overload);
        let decision = Request::default().meet_in(&mut engine, options, items(&[A]), overload);
        assert_eq!((decision.refusal, left(&mut engine, A)), (Some(Refusal::Unavailable), 1));
    }
}
