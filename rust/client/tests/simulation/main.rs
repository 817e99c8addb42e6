//! Delivery, on a simulated network. The default policy has rounds ending at 20 and 40 ms and a
//! horizon of 60 ms.

mod crowds;
mod network;
mod versions;

use network::{Answer, Network, after, servers};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratelimitly_client::Supply;
use ratelimitly_common::Cause;
use ratelimitly_proto::Verdict::{Granted, Limited};
use ratelimitly_proto::{Policy, Schedule};

/// One request to servers 1, 2 and 3, each of which answers its first datagram as told.
fn three(answers: [Vec<Answer>; 3]) -> Network {
    let script = move |server: u64, earlier| {
        if earlier == 0 { answers[server as usize - 1].clone() } else { vec![] }
    };
    let mut network = Network::new(Policy::default(), servers(&[3, 1, 2]), script);
    network.submit().run_until(1000);
    network
}

fn silent(policy: Policy) -> Network {
    Network::new(policy, servers(&[1]), |_, _| vec![])
}

const FAN_OUT: [(u64, u64); 3] = [(0, 1), (0, 2), (0, 3)];

#[test]
fn the_oldest_server_ends_a_request_at_once_and_the_silent_get_it_once_more() {
    let network = three([vec![Answer { deficit: 1, ..after(5) }], vec![after(1)], vec![]]);
    assert_eq!(network.endings, [(5, Ok((Limited, 1)))]);
    assert_eq!(network.timeline(), [&FAN_OUT[..], &[(5, 3)]].concat());
}

#[test]
fn without_the_oldest_the_first_round_ends_with_the_oldest_that_replied() {
    for (second, third) in [(2, 9), (9, 2)] {
        let network = three([vec![], vec![after(second)], vec![after(third), after(third + 1)]]);
        assert_eq!(network.endings, [(20, Ok((Granted, 2)))]);
        assert_eq!(network.timeline(), [&FAN_OUT[..], &[(20, 1)]].concat());
    }
}

#[test]
fn after_the_first_round_any_reply_ends_the_request() {
    for at in [21, 59] {
        assert_eq!(
            three([vec![after(60)], vec![], vec![after(at)]]).endings,
            [(at, Ok((Granted, 3)))]
        );
    }
}

#[test]
fn a_doubled_reply_counts_once() {
    let network =
        three([vec![after(1), Answer { deficit: 1, ..after(2) }], vec![after(0)], vec![after(0)]]);
    assert_eq!(network.endings, [(1, Ok((Granted, 1)))]);
    assert_eq!(network.timeline(), FAN_OUT);
    assert_eq!(network.exchange.stats.dropped_unexpected, 1);
}

#[test]
fn a_reply_at_the_horizon_or_from_a_server_not_asked_is_no_decision() {
    let network = three([vec![after(60)], vec![Answer { claims: Some(9), ..after(1) }], vec![]]);
    assert_eq!(network.endings, [(60, Err(Cause::Timeout))]);
}

#[test]
fn only_the_chosen_reply_must_match_and_a_mismatch_gets_no_completion_delivery() {
    let wrong = Answer { wrong_bucket: true, ..after(1) };
    assert_eq!(three([vec![after(2)], vec![wrong], vec![]]).endings, [(2, Ok((Granted, 1)))]);
    let network = three([vec![wrong], vec![after(0)], vec![]]);
    assert_eq!(network.endings, [(1, Err(Cause::Mismatch))]);
    assert_eq!(network.timeline(), FAN_OUT);
}

#[test]
fn a_replay_keeps_the_request_id_and_takes_a_fresh_nonce_and_timestamp() {
    let mut network =
        Network::new(Policy::default(), servers(&[1]), |_, earlier| vec![after(3); earlier]);
    network.submit().run_until(100);
    assert_eq!(network.endings, [(23, Ok((Granted, 1)))]);
    let [first, replay] = network.sent[..] else { panic!("{:?}", network.sent) };
    assert_eq!((replay.header.request_id, replay.header.unix_ms), (first.header.request_id, 20));
    assert_ne!(first.nonce, replay.nonce);
}

#[test]
fn each_schedule_sends_on_time_and_ends_at_its_horizon() {
    let custom = |gap, final_wait| Policy::custom(10, 3, gap, final_wait, false).unwrap();
    for (policy, sends, horizon) in [
        (Policy::default(), &[0, 20][..], 60),
        (Policy::single_round(7).unwrap(), &[0], 7),
        (custom(Schedule::Fixed(2), 0), &[0, 20, 40, 60], 80),
        (custom(Schedule::Linear { initial: 1, step: 2, max: 4 }, 1), &[0, 10, 40, 80], 130),
        (
            custom(Schedule::Exponential { initial: 1, factor: 3, max: 10 }, 2),
            &[0, 10, 40, 130],
            250,
        ),
    ] {
        let mut network = silent(policy);
        network.submit().run_until(1000);
        assert_eq!(network.sent.iter().map(|sent| sent.at_ms).collect::<Vec<_>>(), sends);
        assert_eq!(network.endings, [(horizon, Err(Cause::Timeout))]);
        assert_eq!(u64::from(policy.horizon_ms()), horizon);
    }
}

#[test]
fn a_late_timer_skips_rounds_and_moves_no_deadline() {
    let mut network = silent(Policy::custom(10, 4, Schedule::Fixed(1), 1, false).unwrap());
    network.submit().wake_at(35).run_until(1000);
    assert_eq!(network.timeline(), [(0, 1), (35, 1), (40, 1)]);
    assert_eq!(network.endings, [(60, Err(Cause::Timeout))]);
}

#[test]
fn after_a_stall_a_reply_counts_by_when_it_arrived_and_nothing_more_is_sent() {
    for (arrival, outcome) in [(59, Ok((Granted, 2))), (60, Err(Cause::Timeout))] {
        let script = move |server, _| vec![after(arrival); usize::from(server == 2)];
        let mut network = Network::new(Policy::default(), servers(&[1, 2]), script);
        network.submit().wake_at(500);
        assert_eq!(network.endings, [(500, outcome)]);
        assert_eq!(network.sent.len(), 2);
    }
}

#[test]
fn a_request_waits_for_the_first_discovery_within_its_horizon() {
    let mut network = Network::new(Policy::default(), Supply::Awaited, |_, _| vec![]);
    network.submit().run_until(30).submit().run_until(65);
    network.with(|exchange, now, out| exchange.set_servers(servers(&[1]), now, out));
    network.run_until(1000);
    assert_eq!(network.endings, [(60, Err(Cause::NoServer)), (90, Err(Cause::Timeout))]);
    assert_eq!(network.timeline(), [(65, 1), (85, 1)]);
}

#[test]
fn a_request_in_flight_keeps_its_servers_and_its_port() {
    let script =
        |_, earlier| vec![Answer { change_port: true, ..after(1) }; usize::from(earlier != 0)];
    let mut network = Network::new(Policy::default(), servers(&[1]), script);
    network.submit().submit().run_until(5);
    assert!(network.exchange.wants_new_port());
    network.with(|exchange, now, out| {
        exchange.set_port(Supply::Ready(2), now, out);
        exchange.set_servers(servers(&[7]), now, out);
    });
    network.submit().run_until(21);
    let routes: Vec<_> = network.sent.iter().map(|sent| (sent.port, sent.server)).collect();
    assert_eq!(routes, [(1, 1), (1, 1), (2, 7), (1, 1)]);
    assert_eq!(network.endings, [(1, Ok((Granted, 1))), (21, Ok((Granted, 1)))]);
    assert!(!network.exchange.wants_new_port(), "a reply to the old port asked again");
}

#[test]
fn a_port_is_left_after_two_seconds_without_a_reply_and_only_then() {
    for (answers, leaves) in [(false, true), (true, false)] {
        let mut network =
            Network::timed(Policy::default(), move |_| vec![after(1); answers.into()]);
        assert!(!network.submit().run_until(1999).exchange.wants_new_port());
        assert_eq!(network.run_until(2000).exchange.wants_new_port(), leaves);
        network.with(|exchange, now, out| exchange.set_port(Supply::Ready(2), now, out));
        assert!(!network.run_until(9000).exchange.wants_new_port(), "nothing was sent from it");
    }
}

#[test]
fn the_breaker_opens_on_the_fifth_timeout_probes_every_250_ms_and_closes_on_a_reply() {
    let policy = Policy::single_round(10).unwrap();
    let mut network =
        Network::new(policy, servers(&[1]), |_, earlier| vec![after(1); usize::from(earlier > 5)]);
    for tick in 1..=58 {
        network.submit().run_until(tick * 10);
    }
    let sends: Vec<_> = network.sent.iter().map(|sent| sent.at_ms).collect();
    assert_eq!(sends, [0, 10, 20, 30, 40, 300, 550, 560, 570]);
    assert_eq!(network.endings[5], (50, Err(Cause::Breaker)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Each datagram draws no, one or two replies, at any delay.
    #[test]
    fn whatever_the_network_does_a_request_ends_once_and_rightly(
        delays in vec(vec(vec(0..120u64, 0..3), 6), 1..5),
        (replays, gap, final_wait, completion) in (0..4u16, 1..3u32, 0..3u32, any::<bool>()),
    ) {
        let policy = Policy::custom(10, replays, Schedule::Fixed(gap), final_wait, completion).unwrap();
        let (horizon, first_round) = (u64::from(policy.horizon_ms()), u64::from(10 * gap));
        let ids: Vec<u64> = (1..=delays.len() as u64).collect();
        let table = delays.clone();
        let script = move |server: u64, earlier: usize| table[server as usize - 1][earlier].iter().map(|&ms| after(ms)).collect();
        let mut network = Network::new(policy, servers(&ids), script);
        network.submit().run_until(1000);

        let mut arrivals = Vec::new();
        for &server in &ids {
            let sends = network.sent.iter().filter(|sent| sent.server == server);
            for (sent, delays) in sends.zip(&delays[server as usize - 1]) {
                arrivals.extend(delays.iter().map(|delay| (sent.at_ms + delay, server)).filter(|&(at, _)| at < horizon));
            }
        }
        let [(ended, outcome)] = network.endings[..] else { panic!("{:?}", network.endings) };
        prop_assert!(network.sent.iter().all(|sent| sent.at_ms < horizon && sent.at_ms <= ended));
        prop_assert!(network.exchange.is_idle());

        let Some(&(earliest, _)) = arrivals.iter().min() else {
            prop_assert_eq!((ended, outcome), (horizon, Err(Cause::Timeout)));
            return Ok(());
        };
        let winner = outcome.unwrap().1;
        prop_assert!(arrivals.iter().any(|&(at, server)| server == winner && at <= ended));
        prop_assert!(ended <= earliest.max(first_round));
        if earliest < first_round {
            prop_assert!(arrivals.iter().all(|&(at, server)| server >= winner || at >= first_round));
        }
    }
}
