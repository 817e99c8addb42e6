//! Holds, against nginx's own arithmetic.

use std::time::{Duration, Instant};

use ratelimitly_decision::*;
use ratelimitly_proto::{Rate, Resource};

/// One request a second.
const RATE: Rate = Rate { limit: 100, window_ms: 100_000 };

fn granted(used: u32, delay: u32) -> Item {
    let resource = Resource::new(b"bucket", RATE, 1);
    Item {
        delay: Some(delay),
        state: State::Granted(By::Server),
        figures: Some(Figures::Bucket(resource.answer(used, 0))),
        ..Item::zone(0, resource)
    }
}

fn hold_s(pacing: &mut Pacing, items: Vec<Item>, now: Instant) -> f64 {
    pacing.hold(&Plan { items, label: Vec::new() }, || now).map_or(0.0, |hold| hold.as_secs_f64())
}

/// How much longer than under `limit_req` each request is held, with the requests dealt to workers.
fn lateness(workers: usize, delay: u32) -> Vec<f64> {
    let mut pacings: Vec<_> = (0..workers).map(|_| Pacing::default()).collect();
    let (mut now, mut used) = (Instant::now(), 0.0_f64);
    let late = (0..2000).map(|n: usize| {
        let pause = Duration::from_millis((n * n * 37 % 2203) as u64);
        now += pause;
        used = (used - pause.as_secs_f64()).max(0.0) + 1.0;
        let pacing = &mut pacings[n * n / 7 % workers];
        let hold = hold_s(pacing, vec![granted((used - 1e-9).ceil() as u32, delay)], now);
        hold - (used - 1.0 - f64::from(delay)).max(0.0)
    });
    late.collect()
}

#[test]
fn one_worker_holds_exactly_as_long_as_nginx() {
    for delay in [0, 1, 3] {
        assert!(lateness(1, delay).iter().all(|late| late.abs() < 0.002), "delay={delay}");
    }
}

#[test]
fn a_grant_that_is_not_held_still_tells_when_the_next_is_due() {
    let (mut pacing, now) = (Pacing::default(), Instant::now());
    let nodelay = Item { delay: None, written_rate: Some(RATE), ..granted(1, 0) };
    assert_eq!(hold_s(&mut pacing, vec![nodelay], now), 0.0);
    assert_eq!(hold_s(&mut pacing, vec![granted(2, 0)], now + Duration::from_millis(750)), 0.25);
}

#[test]
fn several_workers_hold_no_shorter_and_at_most_a_token_longer() {
    for workers in [2, 8] {
        let late = lateness(workers, 0);
        assert!(late.iter().all(|late| (-0.002..=1.002).contains(late)), "{workers} workers");
    }
}

#[test]
fn the_longest_hold_stands_and_only_a_fresh_enforced_grant_holds() {
    let hold = |items| hold_s(&mut Pacing::default(), items, Instant::now());
    assert_eq!(hold(vec![granted(5, 0), granted(5, 3)]), 4.0);
    assert_eq!(hold(vec![granted(4, 3)]), 0.0);
    for item in [
        Item { delay: None, ..granted(5, 0) },
        Item { trial: true, ..granted(5, 0) },
        Item { recalled: true, ..granted(5, 0) },
        Item { state: State::Skipped, ..granted(5, 0) },
    ] {
        assert_eq!(hold(vec![item]), 0.0);
    }
}
