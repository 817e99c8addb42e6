//! Deciding in host memory alone.

use ratelimitly_engine::*;
use ratelimitly_host::Moment;
use ratelimitly_proto::{Resource, Sample};

use crate::support::{Request, *};

fn meet(engine: &mut Engine, rules: Vec<Rule>) -> (Decision, Request) {
    let mut request = Request::default();
    let decision = request.meet_in(engine, access(0), rules, GRANT);
    assert_eq!(request.sent, [[]; 0]);
    (decision, request)
}

fn admits(engine: &mut Engine, rules: &[Rule]) -> usize {
    (0..10).take_while(|_| meet(engine, rules.into()).0.outcome == Outcome::Allowed).count()
}

fn free(name: Name) -> Rule {
    let resource = Resource { tokens: 0, ..item(name).resource().unwrap() };
    let mode = Mode { has_final_cost: true, ..Mode::default() };
    Rule { ask: Ask::Tokens { resource, local_rate: None }, mode, ..item(name) }
}

#[test]
fn a_scope_is_charged_whole_or_not_at_all_and_a_dry_run_apart() {
    let mut engine = Engine::embedded(host());
    assert_eq!(admits(&mut engine, &items(&[A, C])), 1);
    assert_eq!(admits(&mut engine, &[dry_zone(A), item(C)]), 2);
    assert_eq!(admits(&mut engine, &items(&[B, B])), 1);
}

#[test]
fn a_free_zone_that_is_named_twice_needs_two_tokens() {
    assert_eq!(admits(&mut Engine::embedded(host()), &[free(C), free(C)]), 1);
}

#[test]
fn a_guard_that_fails_sheds_and_charges_nothing() {
    let (mut engine, Ask::Latency(guard)) = (Engine::embedded(host()), item(G).ask) else {
        panic!()
    };
    engine.record(&Sample { tracker: guard.tracker, observed_ms: 100 }, Moment::BOOT);
    let (decision, _) = meet(&mut engine, items(&[A, G]));
    assert_eq!((decision.outcome, decision.at_fault), (Outcome::Shed, Some(G)));
    engine.record(&Sample { tracker: guard.tracker, observed_ms: 99 }, Moment::BOOT);
    assert_eq!(admits(&mut engine, &items(&[A, G])), 1);
}

#[test]
fn requests_that_cost_nothing_hold_a_token_each_until_they_end_with_or_without_a_final_cost() {
    let mut engine = Engine::embedded(host());
    let [mut failed, mut succeeded, unlogged] =
        [(); 3].map(|()| meet(&mut engine, vec![free(C)]).1.state);
    assert_eq!(admits(&mut engine, &[free(C)]), 0);

    let before = failed.clone();
    engine.complete(&mut failed, 401, |_| Some(1), Moment::BOOT);
    engine.complete(&mut succeeded, 200, |_| Some(0), Moment::BOOT);
    let held = [&before, &unlogged, &unlogged].map(|state| engine.abandon(state, Moment::BOOT));
    assert_eq!((held, admits(&mut engine, &[free(C)])), ([false, true, false], 2));
}

#[test]
fn one_final_cost_is_at_most_ten_buckets_and_their_sum_has_no_cap() {
    let (mut engine, resource) = (Engine::embedded(host()), item(C).resource().unwrap());
    for _ in 0..3 {
        engine.charge(
            Resource { tokens: u32::MAX, ..resource },
            Mode::default(),
            None,
            Moment::BOOT,
        );
    }
    let (decision, _) = meet(&mut engine, items(&[C]));
    assert_eq!(decision.retry_after_s, Some(30 * 30));
}
