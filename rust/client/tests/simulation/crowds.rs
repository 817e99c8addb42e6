//! Many requests at once.

use ratelimitly_common::Cause;
use ratelimitly_proto::Policy;

use crate::network::{Answer, Network, after, servers};

/// A server that takes `cost_us` for each datagram, and drops what its buffer cannot hold.
fn server(cost_us: u64, buffer: u64, round_trip_ms: u64) -> impl FnMut(u64) -> Vec<Answer> {
    let mut busy_until_us = 0u64;
    move |now_ms| {
        let waiting_us = busy_until_us.saturating_sub(now_ms * 1000);
        if waiting_us / cost_us >= buffer {
            return Vec::new();
        }
        busy_until_us = now_ms * 1000 + waiting_us + cost_us;
        vec![after(round_trip_ms + (waiting_us + cost_us).div_ceil(1000))]
    }
}

fn last_ending(network: &Network) -> u64 {
    network.endings.last().unwrap().0
}

#[test]
fn a_flood_fits_a_stock_buffer_and_is_all_decided() {
    let mut network = Network::timed(Policy::default(), server(20, 300, 0));
    network.flood(5000).run_until(10_000);
    assert_eq!((network.ended(None), network.sent.len()), (5000, 5000));
    assert!(last_ending(&network) > 60, "the horizon was counted from the submission");
}

#[test]
fn a_flood_is_all_decided_though_the_buffer_overflows() {
    for buffer in [8, 50] {
        let mut network = Network::timed(Policy::default(), server(20, buffer, 0));
        network.flood(2000).run_until(10_000);
        assert_eq!(network.ended(None), 2000);
        assert!(network.sent.len() > 2000);
    }
}

#[test]
fn a_crowd_whose_every_datagram_was_lost_is_replayed_in_time() {
    for crowd in [20, 128] {
        let mut network = Network::timed(Policy::default(), |now| vec![after(1); (now > 0).into()]);
        network.flood(crowd).run_until(10_000);
        assert_eq!(network.ended(None), crowd);
        assert!(last_ending(&network) < 30);
    }
}

#[test]
fn a_long_round_trip_does_not_cap_the_rate() {
    // 50 requests a millisecond need 2,500 on the wire.
    let mut network = Network::timed(Policy::standard(100).unwrap(), |_| vec![after(50)]);
    for ms in 1..=700 {
        network.flood(50).run_until(ms);
    }
    network.run_until(10_000);
    assert_eq!((network.ended(None), last_ending(&network)), (35_000, 910));
}

#[test]
fn replays_add_little_to_a_server_that_is_only_slow() {
    for (delay_ms, per_tick) in [(30, 1), (30, 20), (100, 20)] {
        let mut network = Network::timed(Policy::default(), move |_| vec![after(delay_ms)]);
        for tick in 1..=500 {
            network.flood(per_tick).run_until(2 * tick);
        }
        network.run_until(10_000);
        let requests = 500 * per_tick;
        assert_eq!(network.ended(None), requests);
        assert!(network.sent.len() < requests + requests / 5, "{}", network.sent.len());
    }
}

#[test]
fn a_slow_server_that_loses_nothing_gets_each_request_of_a_crowd_once() {
    for cost_us in [333, 700] {
        let mut network = Network::timed(Policy::default(), server(cost_us, u64::MAX, 0));
        network.flood(6144).run_until(10_000);
        let requests = network.sent.iter().filter(|sent| !sent.is_probe).count();
        assert_eq!((network.ended(None), requests), (6144, 6144));
    }
}

#[test]
fn a_crowd_outlasts_a_server_that_stalls_past_the_horizon() {
    let mut network =
        Network::timed(Policy::default(), |now| vec![after(200u64.saturating_sub(now))]);
    network.flood(1000).run_until(10_000);
    assert_eq!(network.ended(None), 1000);
}

#[test]
fn in_an_outage_the_first_crowd_waits_a_grace_and_later_ones_at_most_two_horizons() {
    let mut network = Network::timed(Policy::default(), |_| Vec::new());
    network.flood(5000).run_until(300).flood(5000).run_until(10_000);
    assert_eq!(network.ended(Some(Cause::Timeout)), 10_000);
    assert_eq!(network.endings[4999].0, 310);
    assert!(last_ending(&network) <= 420);
}

#[test]
fn what_waits_five_seconds_while_the_server_answers_is_an_overload() {
    let mut network = Network::timed(Policy::default(), server(2000, 1000, 0));
    network.flood(5000).run_until(10_000);
    let (decided, refused) = (network.ended(None), network.ended(Some(Cause::Overload)));
    assert!(decided > 2000 && refused > 2000 && decided + refused == 5000, "{decided} {refused}");
    assert!(last_ending(&network) <= 5060);
}

#[test]
fn occasional_loss_does_not_cap_the_rate() {
    let script = |_, earlier: usize| vec![after(10); (!earlier.is_multiple_of(50)).into()];
    let mut network = Network::new(Policy::default(), servers(&[1]), script);
    for ms in 1..=300 {
        network.flood(50).run_until(ms);
    }
    network.run_until(10_000);
    assert_eq!(network.ended(None), 15_000);
    assert!(last_ending(&network) < 400);
}

#[test]
fn a_round_trip_that_varies_or_grows_does_not_cap_the_rate() {
    let jittery = |_, earlier: usize| vec![after(20 + (earlier as u64 * 7919) % 61)];
    let grown = |_, earlier: usize| vec![after(if earlier < 10 { 0 } else { 50 })];
    let policy = Policy::standard(200).unwrap();
    for mut network in
        [Network::new(policy, servers(&[1]), jittery), Network::new(policy, servers(&[1]), grown)]
    {
        for ms in 1..=1000 {
            network.flood(20).run_until(ms);
        }
        network.run_until(10_000);
        assert_eq!(network.ended(None), 20_000);
        assert!(last_ending(&network) < 1200, "{}", last_ending(&network));
    }
}

#[test]
fn a_few_requests_wait_for_a_server_that_is_working_through_them() {
    let mut network = Network::timed(Policy::default(), server(5000, 1000, 0));
    network.flood(31).run_until(10_000);
    assert_eq!(network.ended(None), 31);
}

#[test]
fn a_flood_starts_with_few_on_the_wire_and_keeps_a_slow_servers_queue_short() {
    let mut network = Network::timed(Policy::default(), server(1000, u64::MAX, 0));
    for start_ms in [0, 5000] {
        let before = network.run_until(start_ms).sent.len();
        assert_eq!(network.flood(3000).sent.len() - before, 31);
        network.run_until(start_ms + 2000);
        let on_wire =
            network.sent.iter().filter(|sent| !sent.is_probe).count() - network.endings.len();
        assert!((8..80).contains(&on_wire), "{on_wire}");
    }
}

#[test]
fn requests_wait_for_a_server_that_is_answering_the_hosts_other_workers() {
    for (requests, others_hear, decided) in
        [(1, true, 1), (100, true, 100), (1, false, 0), (100, false, 0)]
    {
        let mut network =
            Network::timed(Policy::default(), |now| vec![after(900u64.saturating_sub(now))]);
        (0..requests).for_each(|_| _ = network.submit_guarded());
        for ms in (10..1000).step_by(10) {
            network.run_until(ms).with(|exchange, now, _| {
                exchange.handle_replies_on_host([others_hear.then_some(now.instant); 2])
            });
        }
        assert_eq!(network.run_until(10_000).ended(None), decided);
    }
}

#[test]
fn a_request_that_the_server_passes_over_ends_at_its_horizon() {
    let mut network = Network::timed(Policy::default(), |now| vec![after(1); (now == 5).into()]);
    network.submit().run_until(5).submit().run_until(10_000);
    assert_eq!(network.endings[1], (60, Err(Cause::Timeout)));
}

#[test]
fn later_requests_do_not_restart_a_silence_under_a_long_horizon() {
    let mut network = Network::timed(Policy::standard(600).unwrap(), |_| Vec::new());
    network.flood(40).run_until(1500).submit().run_until(3000).submit().run_until(10_000);
    assert_eq!((network.ended(Some(Cause::Timeout)), network.endings[39].0), (42, 2050));
}

#[test]
fn servers_that_are_not_being_asked_are_not_silent() {
    let mut network = Network::timed(Policy::default(), |_| Vec::new());
    network.submit().run_until(50).submit();
    for (ms, silent) in [(55, false), (100, true), (200, false)] {
        network
            .run_until(ms)
            .with(|exchange, now, _| assert_eq!(exchange.is_silent(now.instant), silent));
    }
}
