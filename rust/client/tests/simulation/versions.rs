//! Finding out which protocol the servers speak.

use ratelimitly_common::Cause;
use ratelimitly_proto::Policy;
use ratelimitly_proto::Protocol::{self, V1, V2};

use crate::network::{Network, after, servers};

fn latest_protocol(network: &mut Network) -> Protocol {
    network.submit_guarded().sent.last().unwrap().protocol
}

#[test]
fn the_first_requests_are_decided_by_servers_of_protocol_2() {
    let policies = [Policy::default(), Policy::single_round(60).unwrap()];
    for (policy, round_trip_ms, babbles) in policies
        .into_iter()
        .flat_map(|policy| [(policy, 0, false), (policy, 30, false), (policy, 1, true)])
    {
        for requests in [1, 1000] {
            let mut network = Network::timed(policy, move |_| vec![after(round_trip_ms)]);
            (network.speaks, network.babbles) = (vec![V2], babbles);
            for _ in 0..requests {
                network.submit_guarded();
            }
            assert_eq!(
                network.run_until(10_000).ended(None),
                requests,
                "{round_trip_ms} {babbles}"
            );
            assert_eq!(latest_protocol(&mut network), V2);
        }
    }
}

#[test]
fn an_outage_costs_one_horizon_and_moves_nobody() {
    for end_ms in 0..200 {
        let script = move |now| vec![after(1); (now >= end_ms).into()];
        let mut network = Network::timed(Policy::default(), script);
        network.submit_guarded().run_until(60);
        assert_eq!(network.endings.len(), 1);
        assert_eq!(network.ended(Some(Cause::Timeout)), usize::from(end_ms > 20));
        network.submit_guarded().run_until(1000);
        assert_eq!(latest_protocol(&mut network), V1);
    }
}

#[test]
fn servers_that_speak_both_keep_us_at_protocol_1_though_they_lose_a_fifth() {
    let script = |_, earlier: usize| vec![after(1); (earlier * 7919 % 101 >= 20).into()];
    let mut network = Network::new(Policy::default(), servers(&[1]), script);
    for tick in 1..=2000 {
        network.submit_guarded().run_until(200 * tick);
    }
    assert!(network.sent.iter().all(|sent| sent.is_probe || sent.protocol == V1));
}
