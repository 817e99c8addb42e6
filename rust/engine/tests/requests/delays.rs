//! Delays, against nginx's own arithmetic.

use std::time::Duration;

use ratelimitly_engine::*;
use ratelimitly_host::Moment;
use ratelimitly_proto::{Rate, Request, Resource, Response};

use crate::support::{engine, plan};

/// One request a second.
const RATE: Rate = Rate { limit: 100, window_ms: 100_000 };

fn zone(delay: u32) -> Rule {
    Rule { delay: Some(delay), ..Rule::zone(0, Resource::new(b"bucket", RATE, 1)) }
}

/// The delay of a request to which the server says that so many tokens are used, and lacking.
fn delay_s(
    engine: &mut Engine,
    rules: Vec<Rule>,
    (used, deficit): (u32, u32),
    state: &mut RequestState,
    now: Moment,
) -> f64 {
    let (check, mut request) =
        (engine.begin(&mut plan(rules), ScopeOptions::default(), state, now), Request::default());
    while let Some(call) = engine.poll_call(&mut request) {
        let usages = request.blocks.resources.iter().map(|resource| resource.answer(used, deficit));
        engine.handle_reply(call.tag, Ok(&Response::new(vec![], usages.collect())), now);
    }
    let finished = engine.finish(check, state, now).unwrap();
    finished.delay.map_or(0.0, |delay| delay.as_secs_f64())
}

fn granted_s(engine: &mut Engine, rules: Vec<Rule>, used: u32, now: Moment) -> f64 {
    delay_s(engine, rules, (used, 0), &mut RequestState::default(), now)
}

/// How much longer than under `limit_req` each request is delayed, with the requests dealt to workers.
fn lateness(workers: usize, delay: u32) -> Vec<f64> {
    let mut engines: Vec<_> = (0..workers).map(|_| engine()).collect();
    let (mut now, mut used) = (Moment::now(), 0.0_f64);
    let late = (0..2000).map(|n: usize| {
        let pause = Duration::from_millis((n * n * 37 % 2203) as u64);
        now = now + pause;
        used = (used - pause.as_secs_f64()).max(0.0) + 1.0;
        let engine = &mut engines[n * n / 7 % workers];
        granted_s(engine, vec![zone(delay)], (used - 1e-9).ceil() as u32, now)
            - (used - 1.0 - f64::from(delay)).max(0.0)
    });
    late.collect()
}

#[test]
fn one_worker_delays_exactly_as_long_as_nginx() {
    for delay in [0, 1, 3] {
        assert!(lateness(1, delay).iter().all(|late| late.abs() < 0.002), "delay={delay}");
    }
}

#[test]
fn a_grant_that_is_not_delayed_still_tells_when_the_next_is_due() {
    let (mut engine, now) = (engine(), Moment::now());
    let nodelay = Rule { delay: None, written_rate: Some(RATE), ..zone(0) };
    assert_eq!(granted_s(&mut engine, vec![nodelay], 1, now), 0.0);
    assert_eq!(granted_s(&mut engine, vec![zone(0)], 2, now + Duration::from_millis(750)), 0.25);
}

#[test]
fn several_workers_delay_no_shorter_and_at_most_a_token_longer() {
    for workers in [2, 8] {
        let late = lateness(workers, 0);
        assert!(late.iter().all(|late| (-0.002..=1.002).contains(late)), "{workers} workers");
    }
}

#[test]
fn the_longest_delay_stands_and_only_a_fresh_enforced_grant_has_one() {
    let now = Moment::now();
    let delay = |rules, used| granted_s(&mut engine(), rules, used, now);
    assert_eq!(delay(vec![zone(0), zone(3)], 5), 4.0);
    assert_eq!(delay(vec![zone(3)], 4), 0.0);
    assert_eq!(delay(vec![Rule { delay: None, ..zone(0) }], 5), 0.0);
    assert_eq!(delay(vec![Rule { dry_run: true, ..zone(0) }], 5), 0.0);
    assert_eq!(
        delay_s(&mut engine(), vec![zone(0)], (5, 1), &mut RequestState::default(), now),
        0.0
    );

    let mut state = RequestState::default();
    let twice = [(); 2].map(|()| delay_s(&mut engine(), vec![zone(0)], (5, 0), &mut state, now));
    assert_eq!(twice, [4.0, 0.0]);
}
