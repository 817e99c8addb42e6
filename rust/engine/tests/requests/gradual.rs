//! A gradual guard, one request at a time: which pass as probes, and which count as in progress.

use std::time::Duration;

use ratelimitly_engine::*;
use ratelimitly_host::{Host, Memory, Moment};
use ratelimitly_proto::{Guard, Sample};

use crate::support::{Request, *};

const FAILS: Servers = Servers::Deny(&[G]);

fn guard() -> Guard {
    let Ask::Latency(guard) = item(G).ask else { panic!() };
    guard
}

fn rules(names: &[Name]) -> Vec<Rule> {
    let gradual = |name| (name == G).then(Gradual::default);
    names.iter().map(|&name| Rule { gradual: gradual(name), ..item(name) }).collect()
}

fn ask(engine: &mut Engine, ms: u64, names: &[Name], servers: Servers) -> (Outcome, Request) {
    let mut request = Request { reports_to: vec![guard().tracker.id], ..Request::after_ms(ms) };
    (request.meet_in(engine, access(0), rules(names), servers).outcome, request)
}

fn outcomes<const N: usize>(
    engine: &mut Engine,
    at_ms: [u64; N],
    servers: Servers,
) -> [Outcome; N] {
    at_ms.map(|ms| ask(engine, ms, &[G], servers).0)
}

fn in_progress(engine: &Engine, ms: u64) -> u32 {
    engine.load(0, Moment::BOOT + Duration::from_millis(ms)).in_progress
}

#[test]
fn after_a_second_one_request_at_a_time_goes_through() {
    let engine = &mut engine();
    assert_eq!(outcomes(engine, [0, 999], FAILS), [Outcome::Shed; 2]);
    let (outcome, probe) = ask(engine, 1000, &[G], FAILS);
    assert_eq!((outcome, &probe.sent[..]), (Outcome::Allowed, &[vec![G]][..]));
    assert_eq!(outcomes(engine, [1001, 1150], FAILS), [Outcome::Shed; 2]);

    let timing = Timing { age: Duration::from_millis(200), ..Timing::default() };
    let ended = probe.now() + timing.age;
    engine.leave(probe.state.visit(), guard().tracker.settings, &timing, ended);
    // The second probe never ends.
    let expected = [Outcome::Allowed, Outcome::Shed, Outcome::Allowed];
    assert_eq!(outcomes(engine, [1200, 2199, 2200], FAILS), expected);
}

#[test]
fn a_guard_that_has_passed_refuses_its_next_first_failure() {
    let engine = &mut engine();
    assert_eq!(outcomes(engine, [0], FAILS), [Outcome::Shed]);
    assert_eq!(outcomes(engine, [500], GRANT), [Outcome::Allowed]);
    assert_eq!(outcomes(engine, [5000, 5999], FAILS), [Outcome::Shed; 2]);
}

#[test]
fn a_probe_pays_its_zones_and_a_client_over_its_limit_takes_no_turn() {
    let engine = &mut engine();
    ask(engine, 0, &[G], FAILS);
    assert_eq!(ask(engine, 1000, &[A, G], Servers::Deny(&[A, G])).0, Outcome::Limited);
    let (outcome, probe) = ask(engine, 1001, &[A, G], FAILS);
    assert_eq!((outcome, probe.sent), (Outcome::Allowed, vec![vec![A, G], vec![A]]));
}

#[test]
fn a_probe_is_charged_under_embedded() {
    let engine = &mut Engine::embedded(host());
    let expected = [(0, Outcome::Shed), (1000, Outcome::Allowed), (2000, Outcome::Limited)];
    for (ms, outcome) in expected {
        let now = Request::after_ms(ms).now();
        engine.record(&Sample { tracker: guard().tracker, observed_ms: 100 }, now);
        assert_eq!(ask(engine, ms, &[A, G], GRANT).0, outcome);
    }
}

#[test]
fn a_guard_that_waits_for_reports_has_no_probes_until_there_is_one() {
    let engine = &mut engine();
    let gradual = Some(Gradual { needs_reports: true, ..Gradual::default() });
    let meet = |engine: &mut Engine, ms| {
        Request::after_ms(ms).meet_in(engine, access(0), vec![Rule { gradual, ..item(G) }], FAILS)
    };
    for ms in [0, 5000] {
        let decision = meet(engine, ms);
        assert_eq!((decision.outcome, decision.retry_after_s), (Outcome::Shed, None));
    }
    let (visit, now) = (Visit::new(guard().tracker.id, None), Request::after_ms(5000).now());
    engine.leave(&visit, guard().tracker.settings, &Timing::default(), now);
    assert_eq!(meet(engine, 5001).outcome, Outcome::Allowed);
}

#[test]
fn a_request_is_counted_once_and_only_while_no_scope_has_refused_it() {
    let engine = &mut engine();
    let mut request = Request { reports_to: vec![guard().tracker.id], ..Request::default() };
    let report = Some(Report { tracker: 0, upstreams_before: 0 });
    for scope in 0..2 {
        request.meet_in(engine, ScopeOptions { report, ..access(scope) }, rules(&[G]), GRANT);
        assert_eq!(in_progress(engine, 0), 1);
    }
    request.meet_in(engine, access(2), rules(&[A]), Servers::Deny(&[A]));
    ask(engine, 0, &[A, G], Servers::Deny(&[A]));
    assert_eq!(in_progress(engine, 0), 0);
}

#[test]
fn requests_stop_counting_when_they_are_old_or_their_worker_is_killed_but_not_at_a_reload() {
    let memory = Memory::new(Memory::MIN_SIZE, 1).unwrap();
    let worker = || Engine::embedded(Host::join(&memory).into());
    let [mut stays, mut leaves, killed] = [worker(), worker(), worker()];
    ask(&mut stays, 0, &[G], GRANT);
    assert_eq!([375, 425].map(|ms| in_progress(&stays, ms)), [1, 0]);

    leaves.close(Moment::BOOT);
    drop(leaves);
    let _successor = worker();
    assert_eq!(in_progress(&stays, 1), 1);
    drop(killed);
    let _successor = worker();
    assert_eq!(in_progress(&stays, 1), 0);
}

#[test]
fn a_request_of_any_age_can_end() {
    let engine = &mut engine();
    let (_, request) = ask(engine, 0, &[G], GRANT);
    let age = Duration::from_micros(u64::MAX);
    let timing = Timing { age, backend: Some(age), is_cut_short: false, reported: Some(age) };
    for _ in 0..100 {
        engine.leave(request.state.visit(), guard().tracker.settings, &timing, request.now());
    }
    let load = engine.load(0, request.now());
    assert_eq!((load.in_progress, load.limit.is_some()), (1, true));
}

#[test]
fn a_guard_whose_threshold_has_changed_counts_a_request_once() {
    let engine = &mut engine();
    ask(engine, 0, &[G], GRANT);
    let ask = Ask::Latency(Guard { threshold_ms: 200, ..guard() });
    let mut request = Request { reports_to: vec![guard().tracker.id], ..Request::after_ms(1000) };
    request.meet_in(engine, access(0), vec![Rule { ask, ..rules(&[G]).remove(0) }], GRANT);
    assert_eq!(in_progress(engine, 1000), 1);
}
