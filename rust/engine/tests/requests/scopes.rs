use std::time::Duration;

use ratelimitly_common::Cause;
use ratelimitly_engine::*;
use ratelimitly_host::Moment;

use crate::support::Servers::{Deny, Fail as Failing};
use crate::support::{Request, *};

#[test]
fn a_later_scope_asks_only_for_what_is_new() {
    let mut request = Request::default();
    request.meet(check(0), items(&[A, G]), GRANT);
    let decision = request.meet(access(1), items(&[A, B, G]), GRANT);
    assert_eq!(request.sent, [vec![A, G], vec![B]]);
    assert_eq!((decision.outcome, decision.refusal), (Outcome::Allowed, None));
}

#[test]
fn a_scope_is_counted_once_even_if_it_has_nothing_to_ask() {
    let mut request = Request::default();
    let counted = [0, 1, 1, 0].map(|scope| request.meet(access(scope), items(&[A]), GRANT).counted);
    assert_eq!(counted, [true, true, false, false]);
    assert_eq!(request.sent.len(), 1);
}

#[test]
fn a_denial_settles_only_the_items_at_fault() {
    let mut request = Request::default();
    request.meet(dry_run(0), items(&[A, B]), Deny(&[B]));
    assert_eq!(request.meet(access(1), items(&[A]), GRANT).refusal, None);
    assert_eq!(request.sent, [vec![A, B], vec![A]]);
}

#[test]
fn the_zone_with_the_longest_wait_is_at_fault_and_a_zone_comes_before_a_guard() {
    let decision = Request::default().meet(access(0), items(&[A, C, B, G]), Deny(&[A, B, C, G]));
    assert_eq!((decision.at_fault, decision.retry_after_s), (Some(C), Some(30)));
    let denied: Vec<_> = decision.denials.iter().map(|denial| denial.name).collect();
    assert_eq!(denied, [C, B, A, G]);

    let decision = Request::default().meet(access(0), items(&[A, G]), Deny(&[G]));
    assert_eq!(decision.refusal, Some(Refusal::Shed));
    assert_eq!((decision.at_fault, decision.retry_after_s), (Some(G), None));
}

#[test]
fn what_check_refused_the_next_access_enforces_without_charging() {
    let mut request = Request::default();
    request.meet(check(0), items(&[A]), Deny(&[A]));
    let decision = request.meet(access(1), items(&[B]), GRANT);
    assert_eq!((decision.refusal, decision.at_fault), (Some(Refusal::Limited), Some(A)));
    assert_eq!(request.sent, [[A]]);
}

#[test]
fn a_request_is_refused_once_and_owes_no_report() {
    let mut request = Request::default();
    let report = Some(Report { tracker: 0, upstreams_before: 0 });
    request.meet(ScopeOptions { report, ..access(0) }, items(&[A]), Deny(&[A]));
    let error_page = request.meet(access(1), items(&[A, B]), GRANT);
    assert_eq!((error_page.refusal, error_page.shown), (None, Outcome::Limited));
    assert_eq!((request.sent.len(), request.state.report()), (1, None));
}

#[test]
fn a_dry_run_names_its_zone_but_gives_no_wait_to_a_real_refusal() {
    let mut request = Request::default();
    let tried = request.meet(dry_run(0), items(&[C]), Deny(&[C]));
    assert_eq!((tried.refusal, tried.at_fault, tried.retry_after_s), (None, Some(C), None));
    let real = request.meet(access(1), items(&[A]), Deny(&[A]));
    assert_eq!((real.at_fault, real.retry_after_s), (Some(A), Some(10)));
}

#[test]
fn a_dry_runs_denial_is_enforced_by_a_later_scope_and_listed_again() {
    let mut request = Request::default();
    let denial = |enforced| [Denial { name: A, outcome: Outcome::Limited, enforced }];
    assert_eq!(request.meet(dry_run(0), items(&[A]), Deny(&[A])).denials, denial(false));
    let real = request.meet(access(1), items(&[A, B]), GRANT);
    assert_eq!((real.refusal, &real.denials[..]), (Some(Refusal::Limited), &denial(true)[..]));
    assert_eq!(request.sent, [[A]]);
}

#[test]
fn a_zone_in_a_dry_run_travels_alone_and_changes_no_outcome() {
    let mut request = Request::default();
    let decision = request.meet(access(0), vec![dry_zone(B), item(A)], Deny(&[B]));
    assert_eq!(request.sent, [[A], [B]]);
    assert_eq!((decision.shown, decision.refusal), (Outcome::Allowed, None));
    assert_eq!((decision.at_fault, decision.denials[0].enforced), (Some(B), false));
}

#[test]
fn only_an_outage_that_an_enforcing_scope_waited_out_stands_for_a_later_scope() {
    for (first, cause, asked_again) in [
        (check(0), Cause::Timeout, false),
        (check(0), Cause::OverQuota, true),
        (check(0), Cause::TooLarge, true),
        (dry_run(0), Cause::Timeout, true),
        (dry_run(0), Cause::OverQuota, true),
    ] {
        let mut request = Request::default();
        request.meet(first, items(&[A, B]), Failing(cause));
        let decision = request.meet(access(1), items(&[A]), Deny(&[A]));
        assert_eq!(decision.refusal.is_some(), asked_again, "{first:?} {cause:?}");
    }
}

#[test]
fn an_unusable_item_leaves_the_others_to_be_decided_and_is_rendered_again() {
    let mut request = Request::default();
    let unusable = Rule::new(B, Ask::Unusable { deny: false, why: "why".into() });
    let decision = request.meet(check(0), vec![item(A), unusable], GRANT);
    assert_eq!((decision.outcome, decision.unusable), (Outcome::Invalid, Some("why".into())));
    request.meet(access(1), items(&[A, B]), GRANT);
    assert_eq!(request.sent, [[A], [B]]);
}

#[test]
fn other_light_threads_know_what_is_on_the_wire_until_it_is_forgotten() {
    let (mut engine, mut request, now) = (engine(), Request::default(), Moment::now());
    let id = engine.begin(&mut plan(items(&[A])), check(0), &request.state, now);
    engine.note_asked(id, 7, &mut request.state);
    assert_eq!(request.state.waiter_asking([B, A].into_iter()), Some(7));
    assert_eq!(request.state.waiter_asking([B].into_iter()), None);

    let finished = engine.finish(id, &mut request.state, now).unwrap();
    assert_eq!(finished.decision.failure, Some(Cause::Timeout));
    request.state.forget(7);
    assert_eq!(request.state.waiter_asking([A].into_iter()), None);
}

#[test]
fn the_check_of_a_killed_request_is_dropped_but_not_for_a_pause_of_the_process() {
    let (mut engine, now) = (engine(), Moment::now());
    engine.begin(&mut Plan::default(), check(0), &RequestState::default(), now);
    for _ in 0..100 {
        engine.maintain(now);
    }
    engine.maintain(now + Duration::from_secs(60));
    assert!(!engine.is_idle());
    (1..=8).for_each(|beat| engine.maintain(now + Duration::from_millis(60_000 + 250 * beat)));
    assert!(engine.is_idle());
}

#[test]
fn bytes_that_are_no_state_read_as_an_empty_one() {
    let mut request = Request::default();
    request.meet(check(0), items(&[A]), GRANT);
    request.state.read(b"not a state");
    assert_eq!(request.state, RequestState::default());
}
