use ratelimitly_common::Cause;
use ratelimitly_engine::*;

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

#[test]
fn a_zone_that_an_earlier_scope_skipped_is_charged_by_a_later_one() {
    let mut request = Request::default();
    request.meet(local(check(0)), vec![item(A), Rule::new(B, Ask::Nothing)], OUTAGE);
    request.meet(local(access(1)), items(&[A, B]), OUTAGE);
    assert_eq!(request.host.charged, [1, 2]);
}

#[test]
fn a_zone_that_a_dry_run_charged_is_asked_for_again_but_charged_once() {
    let mut request = Request::default();
    request.meet(local(dry_run(0)), items(&[A]), OUTAGE);
    request.meet(local(access(1)), items(&[A]), OUTAGE);
    assert_eq!((request.sent.len(), request.host.charged), (2, vec![1]));
}

#[test]
fn an_exhausted_zone_refuses_and_the_others_are_not_charged() {
    let mut request =
        Request { host: Host { empty: vec![2], ..Host::default() }, ..Request::default() };
    let decision = request.meet(local(access(0)), items(&[A, B]), OUTAGE);
    assert_eq!(decision.outcome, Outcome::LocalLimited);
    assert_eq!((decision.at_fault, decision.retry_after_s), (Some(B), Some(20)));
    assert_eq!(request.host.charged, []);
}

#[test]
fn an_overload_is_refused_under_every_policy() {
    for (_, fail) in Fail::NAMES {
        let (mut request, options) = (Request::default(), ScopeOptions { fail, ..access(0) });
        let decision = request.meet(options, items(&[A]), Servers::Fail(Cause::Overload));
        assert_eq!(decision.refusal, Some(Refusal::Unavailable));
        assert_eq!(request.host.charged, []);
    }
}
