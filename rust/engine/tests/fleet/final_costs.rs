//! Final costs, debts, and zones that cost nothing.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rand::SeedableRng;
use rand::rngs::StdRng;
use ratelimitly_engine::{By, Mode, RetryAfter, Rule, State};
use ratelimitly_proto::Rate;

use crate::fleet::{CLEAN, Event, Fleet, Network, goes_on};
use crate::server::{REFILLS, Refill};
use crate::traffic::*;

pub const FINAL_COST: Mode = Mode { has_final_cost: true, ..ASK };
pub const MODES: [Mode; 4] = [
    FINAL_COST,
    Mode { has_final_cost: true, ..CACHE },
    Mode { has_final_cost: true, ..LEASE },
    Mode { has_final_cost: true, ..CREDIT },
];
/// 1,000 tokens refill in a second.
const TOKENS: Rate = Rate { limit: 10_000, window_ms: 10_000 };

pub fn tokens(cost: u32, mode: Mode) -> Rule {
    costing(slow_zone("tokens", TOKENS, mode), cost)
}

pub fn logins(mode: Mode) -> Rule {
    costing(slow_zone("logins", Rate { limit: 5, window_ms: 600_000 }, mode), 0)
}

fn fleet(workers: usize, final_cost: u32) -> Fleet {
    let mut fleet = Fleet::new(workers, Refill::Continuous, CLEAN, 1);
    fleet.final_cost = final_cost..final_cost + 1;
    fleet
}

impl Fleet {
    pub fn admitted_requests(&self) -> usize {
        self.ended.iter().filter(|(plan, _)| goes_on(plan)).count()
    }

    /// One request to worker 0, until its final cost has had time to be paid.
    pub fn spend(&mut self, item: &Rule) -> bool {
        let went_on = self.ask(0, std::slice::from_ref(item)).0;
        self.pass_ms(40);
        went_on
    }
}

#[test]
fn clients_that_try_ten_times_the_limit_get_the_rate_a_bucket_and_what_was_in_progress() {
    let workers = prop_oneof![1..=4usize, 1..=64usize];
    let fleets = (any::<u64>(), workers, any::<bool>(), select(&REFILLS[..]));
    let shapes = select(vec![Shape::Steady, Shape::Bursty]);
    let costs = (select(&MODES[..]), select(vec![0, 1, 50]), select(vec![100, 1000, 6000]));
    let scenarios = (fleets, shapes, costs, select(vec![0.0, 0.0, 0.02]));
    let config = Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&scenarios, |(fleet, shape, costs, loss)| {
        let ((seed, workers, skewed, refill), (mode, cost, mean)) = (fleet, costs);
        let hosts = workers.min(1 + seed as usize % 8);
        let mut fleet = Fleet::spread(workers, hosts, refill, Network { loss, ..CLEAN }, seed);
        for second in (0..200).step_by(7) {
            let place = second % workers;
            let event = match second % 2 {
                0 => Event::Reload { host: place % hosts },
                _ => Event::Kill { place },
            };
            fleet.schedule(second as u64 * SECOND_US, event);
        }
        fleet.final_cost = mean / 2..mean * 3 / 2;
        fleet.response_us = 1000..300_000;
        let per_second = u64::from(10_000 / mean).max(2);
        let traffic = Traffic { shape, per_second, seconds: 200, workers, skewed };
        let mut rng = StdRng::seed_from_u64(seed);
        fleet.serve(traffic.arrivals(&mut rng, |_| vec![tokens(cost, mode)]));

        let in_progress: u64 = fleet.hosts.iter().map(|host| host.most_in_progress).sum();
        prop_assert!(
            fleet.spent - fleet.cut_off <= 21 * 10_000 + in_progress,
            "{} spent",
            fleet.spent
        );
        prop_assert!(fleet.spent >= 17 * 10_000, "{} spent", fleet.spent);

        fleet.network = CLEAN;
        fleet.pass_ms(2_000_000);
        prop_assert!(!fleet.has_debts());
        Ok(())
    });
    result.unwrap();
}

#[test]
fn what_exceeds_the_cost_is_charged_and_nothing_is_refunded() {
    for (final_cost, granted) in [(2500, 2500), (100, 100), (0, 100)] {
        let mut fleet = fleet(1, final_cost);
        assert!(fleet.spend(&tokens(100, FINAL_COST)));
        assert_eq!(fleet.granted(), granted);
    }
}

#[test]
fn a_debt_takes_what_the_bucket_has_then_its_refill_and_refuses_meanwhile() {
    for refill in REFILLS {
        let (mut fleet, item) = (Fleet::new(1, refill, CLEAN, 1), tokens(100, FINAL_COST));
        fleet.final_cost = 25_000..25_001;
        assert!(fleet.spend(&item));
        assert!((10_000..10_100).contains(&fleet.granted()));
        for _ in 0..14 {
            fleet.pass_ms(1000);
            assert_eq!(fleet.ask(0, std::slice::from_ref(&item)), (false, Some(By::Cache)));
        }
        fleet.pass_ms(12_000);
        assert_eq!(fleet.granted(), 25_000);
        assert!(fleet.datagrams < 120, "{}", fleet.datagrams);
        assert!(fleet.spend(&item));
    }
}

#[test]
fn a_debt_refuses_a_zone_without_a_final_cost_that_shares_the_bucket() {
    let mut fleet = fleet(1, 25_000);
    fleet.spend(&tokens(1, FINAL_COST));
    fleet.pass_ms(200);
    assert_eq!(fleet.ask(0, &[tokens(1, ASK)]), (false, Some(By::Cache)));
}

#[test]
fn a_client_that_waits_as_told_is_served_and_one_that_waits_half_is_not() {
    for (limit, final_cost) in [(10_000, 25_000), (10_000, 99_000), (5, 12), (5, 7), (2, 3)] {
        let item = slow_zone("z", Rate { limit, window_ms: 10_000 }, FINAL_COST);
        let items = [Rule { retry_after: RetryAfter::Refill, ..item }];
        let mut fleet = fleet(1, final_cost);
        fleet.spend(&items[0]);
        let State::Denied { wait_s, .. } = fleet.burst(0, 1, &items)[0].items()[0].state() else {
            panic!("it was not denied");
        };
        fleet.pass_ms(500 * u64::from(wait_s));
        assert!(!fleet.ask(0, &items).0);
        fleet.pass_ms(500 * u64::from(wait_s));
        assert!(fleet.ask(0, &items).0, "{limit} {final_cost}");
    }
}

#[test]
fn one_final_cost_is_at_most_ten_buckets_and_their_sum_has_no_cap() {
    let mut fleet = fleet(1, u32::MAX - 1);
    fleet.response_us = SECOND_US..SECOND_US + 1;
    fleet.burst(0, 3, &[tokens(1, FINAL_COST)]);
    fleet.pass_ms(400_000);
    assert_eq!(fleet.granted(), 300_003);
}

#[test]
fn a_debt_refuses_through_an_outage_until_the_bucket_could_have_repaid_it() {
    let (mut fleet, items) = (fleet(1, 40_000), [tokens(100, FINAL_COST)]);
    fleet.spend(&items[0]);
    fleet.go_silent();
    fleet.pass_ms(29_000);
    assert_eq!(fleet.burst(0, 1, &items).len(), 1);
    fleet.pass_ms(2000);
    assert_eq!(fleet.burst(0, 1, &items), []);
    fleet.pass_ms(10_000);
    assert!(!fleet.has_debts());
}

#[test]
fn a_final_cost_is_paid_from_the_lease_first() {
    let mut fleet = fleet(1, 5);
    fleet.warm_up(&zone("z", 1_000_000, Mode { has_final_cost: true, ..LEASE }));
    assert!(fleet.datagrams < 500 && fleet.granted() >= fleet.spent, "{}", fleet.datagrams);
}

#[test]
fn one_client_with_large_final_costs_has_no_lease_bought_to_lapse() {
    let mut fleet = fleet(1, 500);
    fleet.response_us = 2 * SECOND_US..2 * SECOND_US + 1;
    for _ in 0..10 {
        fleet.spend(&tokens(10, Mode { has_final_cost: true, ..LEASE }));
        fleet.pass_ms(2000);
    }
    assert_eq!(fleet.granted(), 5000);
}

#[test]
fn of_parallel_failures_each_host_lets_through_no_more_than_the_bucket_holds() {
    for mode in MODES {
        for (hosts, refill) in [1, 2, 8].into_iter().zip(REFILLS) {
            let mut fleet = Fleet::spread(8 * hosts, hosts, refill, CLEAN, 1);
            (fleet.final_cost, fleet.response_us) = (1..2, 1000..40_000);
            let traffic = Traffic {
                shape: Shape::Flood,
                per_second: 1000,
                seconds: 1,
                workers: 8 * hosts,
                skewed: false,
            };
            fleet.serve(traffic.arrivals(&mut StdRng::seed_from_u64(1), |_| vec![logins(mode)]));
            assert!((5..=5 * hosts).contains(&fleet.admitted_requests()), "{mode:?}");
        }
    }
}

#[test]
fn failures_that_end_while_others_peek_are_counted_in_whatever_order_replies_come() {
    for seed in 0..200 {
        let (workers, network) =
            (1 + seed as usize % 8, Network { one_way_us: 100..20_000, ..CLEAN });
        let mut fleet = Fleet::spread(workers, 1, Refill::Continuous, network, seed);
        (fleet.final_cost, fleet.response_us) = (1..2, 100..5000);
        let traffic =
            Traffic { shape: Shape::Steady, per_second: 100, seconds: 1, workers, skewed: false };
        fleet.serve(
            traffic.arrivals(&mut StdRng::seed_from_u64(seed), |_| vec![logins(FINAL_COST)]),
        );
        assert_eq!(fleet.admitted_requests(), 5, "seed {seed}");
    }
}

#[test]
fn a_refusal_for_requests_in_progress_alone_tells_the_shortest_wait() {
    let mut fleet = fleet(1, 0);
    fleet.response_us = SECOND_US..SECOND_US + 1;
    fleet.burst(0, 6, &[Rule { retry_after: RetryAfter::Refill, ..logins(FINAL_COST) }]);
    fleet.pass_ms(11);
    assert_eq!(fleet.ended[5].0.items()[0].state(), State::Denied { by: By::Server, wait_s: 1 });
}

#[test]
fn any_number_of_successes_in_a_row_cost_nothing() {
    for mode in MODES {
        let mut fleet = fleet(1, 0);
        assert!((0..100).all(|_| fleet.spend(&logins(mode))));
        assert_eq!(fleet.granted(), 0);
    }
}

#[test]
fn a_scope_with_a_zone_that_costs_nothing_is_granted_or_refused_whole() {
    let (mut fleet, items) = (fleet(1, 0), [zone("plain", 100, ASK), logins(FINAL_COST)]);
    fleet.response_us = SECOND_US..SECOND_US + 1;
    let doomed = [costing(zone("tiny", 1, ASK), 2), logins(FINAL_COST)];
    fleet.burst(0, 5, &doomed);
    fleet.pass_ms(25);
    fleet.burst(0, 20, &items);
    fleet.pass_ms(25);
    assert_eq!((fleet.admitted_requests(), fleet.granted()), (5, 5));
}

#[test]
fn a_reservation_ends_by_itself_if_its_request_was_killed_while_it_waited() {
    let mut fleet = fleet(1, 0);
    let item = logins(Mode { has_final_cost: true, ..CREDIT });
    for _ in 0..5 {
        let now = fleet.now();
        fleet.worker(0).begin(vec![item.clone()], now);
    }
    assert!(!fleet.spend(&item));
    fleet.pass_ms(2000);
    assert!(fleet.spend(&item));
}
