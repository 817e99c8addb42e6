//! Random fleets in random trouble. [`Fleet`] checks each admission against the promises.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_engine::{By, Mode, Rule};

use crate::fleet::{Event, Fleet, Network};
use crate::server::{REFILLS, Refill};
use crate::traffic::*;

const SECONDS: u64 = 4;

#[derive(Clone, Debug)]
struct Scenario {
    seed: u64,
    traffic: Traffic,
    hosts: usize,
    refill: Refill,
    network: Network,
    /// Of the bucket that all requests share. Each user's is a tenth of it.
    limit: u32,
    greatest_cost: u32,
    term_ms: u32,
    restarts: usize,
}

fn scenarios() -> impl Strategy<Value = Scenario> {
    let shapes = select(vec![Shape::Steady, Shape::Bursty, Shape::Flood]);
    let workers = prop_oneof![1..=4usize, 1..=64usize];
    let traffic = (shapes, 100..1000u64, workers, any::<bool>()).prop_map(
        |(shape, per_second, workers, skewed)| Traffic {
            shape,
            per_second,
            seconds: SECONDS,
            workers,
            skewed,
        },
    );
    let network = (
        50..40_000u64,
        select(vec![0.0, 0.0, 0.02, 0.3]),
        0..SECONDS * SECOND_US,
        select(vec![0, SECOND_US]),
    )
        .prop_map(|(slowest_us, loss, from_us, length_us)| Network {
            one_way_us: slowest_us / 4..slowest_us,
            loss,
            outage_us: from_us..from_us + length_us,
            horizon_us: 60_000,
        });
    let settings = (10..3000u32, select(vec![1, 1, 7]), select(vec![100, 1000, 5000]), 0..12usize);
    (any::<u64>(), traffic, 1..=8usize, select(&REFILLS[..]), network, settings).prop_map(
        |(seed, traffic, hosts, refill, network, (limit, greatest_cost, term_ms, restarts))| {
            Scenario {
                seed,
                traffic,
                hosts: hosts.min(traffic.workers),
                refill,
                network,
                limit,
                greatest_cost,
                term_ms,
                restarts,
            }
        },
    )
}

impl Scenario {
    /// One of several scopes, which share their zones.
    fn request(&self, mode: Mode, rng: &mut StdRng) -> Vec<Rule> {
        let cost = rng.random_range(1..=self.greatest_cost);
        let site = costing(zone("site", self.limit, mode), cost);
        let user = zone(&format!("user {}", rng.random_range(0..5)), self.limit / 10, mode);
        match rng.random_range(0..8) {
            0 => vec![site, zone("plain", self.limit / 10, ASK)],
            1 => vec![site.clone(), site],
            2 => vec![user],
            3 | 4 => vec![site, user, guard(self.term_ms)],
            _ => vec![site],
        }
    }

    fn run(&self, mode: Mode) -> Fleet {
        let mut rng = StdRng::seed_from_u64(self.seed);
        let mut fleet = Fleet::spread(
            self.traffic.workers,
            self.hosts,
            self.refill,
            self.network.clone(),
            self.seed,
        );
        for _ in 0..self.restarts {
            let place = rng.random_range(0..self.traffic.workers);
            let event = match rng.random_range(0..3) {
                0 => Event::RestartServer,
                1 => Event::Reload { host: place % self.hosts },
                _ => Event::Kill { place },
            };
            fleet.schedule(rng.random_range(0..SECONDS * SECOND_US), event);
        }
        fleet.serve(self.traffic.arrivals(&mut rng, |rng| self.request(mode, rng)));
        fleet
    }
}

/// Runs the scenarios, in which `by` must have made a good part of the decisions.
fn holds(by: By, mode: impl Fn(&Scenario) -> Mode) {
    let config = Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let (decided, all) = (Cell::new(0), Cell::new(0));
    let result = TestRunner::new(config).run(&scenarios(), |scenario| {
        let mut fleet = scenario.run(mode(&scenario));
        let its_own = fleet.ended.iter().filter(|(plan, _)| plan.decided_by() == Some(by));
        decided.set(decided.get() + its_own.count());
        all.set(all.get() + fleet.ended.len());

        // Given time, every debt is repaid, whoever ran it up.
        fleet.network = crate::fleet::CLEAN;
        fleet.run_until(fleet.now_us + 900 * SECOND_US);
        prop_assert!(!fleet.has_debts());
        prop_assert!(fleet.admitted.iter().all(|(id, tokens)| *tokens <= fleet.server.granted[id]));
        Ok(())
    });
    result.unwrap();
    assert!(decided.get() > all.get() / 20, "{decided:?} of {all:?}");
}

#[test]
fn under_cache_the_fleet_admits_only_what_was_granted() {
    holds(By::Cache, |scenario| Mode { cache_ms: scenario.term_ms, ..ASK });
}

#[test]
fn under_lease_the_fleet_admits_only_what_was_granted() {
    holds(By::Lease, |scenario| Mode { lease_ms: scenario.term_ms, ..CACHE });
}

#[test]
fn under_credit_each_host_is_ahead_by_at_most_its_credit() {
    holds(By::Credit, |scenario| Mode { credit: 1 + (scenario.seed % 10) as u16, ..CACHE });
}

#[test]
fn under_lease_and_credit_together_each_host_is_ahead_by_at_most_its_credit() {
    holds(By::Lease, |scenario| Mode { lease_ms: scenario.term_ms, ..CREDIT });
}
