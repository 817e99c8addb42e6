//! Quotas, refunds and bans from the engine to the real server: the usage there is what was really used.

mod world;

use ratelimitly_engine::{By, Fail, Mode};
use ratelimitly_proto::{Action, Rate, Resource, Terms};
use world::{WORKERS, World};

const ASK: Mode =
    Mode { cache_ms: 0, lease_ms: 0, credit: 0, has_final_cost: false, refunds: false };
const CACHE: Mode = Mode { cache_ms: 1000, ..ASK };
const LEASE: Mode = Mode { lease_ms: 1000, ..CACHE };
const REFUND: Mode = Mode { has_final_cost: true, refunds: true, ..ASK };

impl World {
    /// A request of cost 1 in each of so many milliseconds.
    fn load(&mut self, ms: u64, size: u32, mode: Mode) {
        for _ in 0..ms {
            let place = self.ms as usize % WORKERS;
            self.request(place, self.quota(place, size, 1), mode, 1, 1);
            self.pass(1);
        }
    }

    /// Once the hosts have had time to tell the server everything.
    fn used(&mut self) -> u32 {
        self.pass(4000);
        self.operate(Action::Read, self.quota(0, 0, 0)).used
    }

    fn pass_until_ms(&mut self, ms: u64) {
        self.pass(ms - self.ms);
    }
}

#[test]
fn each_period_admits_exactly_its_quota_through_loss_reloads_and_clocks_that_differ() {
    for (seed, mode) in (0..).zip([ASK, CACHE, LEASE, LEASE, LEASE]) {
        let mut world = World::new(seed);
        (world.loss, world.skew_ms, world.fail) = (0.05, [7000, -9000], Fail::Close);
        world.pass_until_ms(58_000);
        world.load(1900, 1500, mode);
        for minute in 1..=3 {
            world.pass_until_ms(60_000 * minute - 50);
            world.load(50, 0, mode);
            world.admitted.retain(|&(ms, ..)| ms >= 60_000 * minute);
            for place in 0..WORKERS {
                world.load(700, 2000, mode);
                world.reload(place);
            }
            world.load(2500, 2000, mode);
            assert_eq!((world.spent(), world.used()), (2000, 2000), "seed {seed}, minute {minute}");
            assert_eq!(
                world.admitted.iter().any(|&(_, by, _)| by == Some(By::Lease)),
                mode == LEASE
            );
        }
    }
}

#[test]
fn what_is_leased_and_not_spent_goes_back_and_none_of_it_crosses_into_the_next_period() {
    let mut world = World::new(1);
    world.skew_ms = [-20_000, 20_000];
    world.load(3000, 1_000_000, LEASE);
    let leased = world.admitted.iter().filter(|&&(_, by, _)| by == Some(By::Lease)).count();
    assert_eq!((leased > 2700, world.used()), (true, 3000));

    world.pass_until_ms(59_000);
    world.load(990, 1_000_000, LEASE);
    world.pass(10);
    world.admitted.clear();
    world.load(300, 1_000_000, LEASE);
    assert_eq!(world.used(), 300);
}

#[test]
fn parallel_calls_stay_within_the_budget_and_leave_what_they_used_however_much_is_lost() {
    for (seed, (loss, fail)) in (0..40).zip(
        [(0.05, Fail::Close), (0.3, Fail::Close), (0.3, Fail::Open), (0.3, Fail::Local)]
            .into_iter()
            .cycle(),
    ) {
        let mut world = World::new(seed);
        (world.loss, world.fail) = (loss, fail);
        for number in 0..300 {
            let place = number as usize % WORKERS;
            world.request(
                place,
                world.quota(place, 100_000, 4096),
                REFUND,
                number * 997 % 4096,
                u64::from(number % 7 * 40),
            );
            world.pass(if number % 100 == 99 { 1000 } else { 0 });
        }
        assert!(
            world.spent() > 50_000 && (fail != Fail::Close || world.spent() <= 100_000),
            "seed {seed}"
        );
        world.pass(20_000);
        assert_eq!(world.used(), world.spent(), "seed {seed}");
    }
}

#[test]
fn a_refund_that_a_killed_worker_had_on_the_wire_is_made_once() {
    for (seed, loss) in (0..10).zip([0.0, 1.0].into_iter().cycle()) {
        let mut world = World::new(seed);
        for final_cost in [3, 500] {
            world.request(0, world.quota(0, 1000, 100), REFUND, final_cost, 20);
        }
        world.pass(10);
        world.loss = loss;
        world.pass(16);
        world.kill(0);
        world.pass(10);
        world.loss = 0.0;
        assert_eq!(world.used(), 503, "seed {seed}");
    }
}

#[test]
fn what_an_outage_admitted_is_recorded_in_its_own_period_or_not_at_all() {
    let mut world = World::new(1);
    (world.loss, world.skew_ms) = (1.0, [3000, 0]);
    world.pass_until_ms(50_000);
    world.load(100, 10, ASK);
    world.pass_until_ms(58_000);
    world.load(40, 10, ASK);
    world.pass(500);
    world.loss = 0.0;
    world.pass(1000);
    assert_eq!(world.operate(Action::Read, world.quota(1, 0, 0)).used, 120);
    assert_eq!(world.used(), 20, "those of the host that took the next period to have begun");
}

#[test]
fn what_was_on_the_wire_when_a_long_partition_began_counts_once() {
    let (mut world, rate) = (World::new(1), Rate { limit: 100, window_ms: u32::MAX });
    let resource = Resource { terms: Some(Terms::default()), ..Resource::new(b"a", rate, 1) };
    for ms in 0..20 {
        world.request(ms % WORKERS, resource, ASK, 1, 1);
        world.pass(1);
    }
    world.loss = 1.0;
    world.pass(100_000);
    world.loss = 0.0;
    world.pass(4000);
    assert!(world.admitted.iter().any(|&(_, by, _)| by.is_none()), "some got no answer");
    assert_eq!(world.operate(Action::Read, resource).used, 20);
}

#[test]
fn a_flood_is_banned_on_every_host_though_they_cache() {
    let (mut world, rate) = (World::new(1), Rate { limit: 500, window_ms: 1000 });
    let resource = Resource {
        terms: Some(Terms { ban_ms: 5000, periods: None }),
        ..Resource::new(b"a", rate, 1)
    };
    for ms in 0..7000 {
        world.request(ms % WORKERS, resource, Mode { lease_ms: 0, ..LEASE }, 1, 1);
        world.pass(1);
    }
    let longest_gap_ms = world.admitted.windows(2).map(|pair| pair[1].0 - pair[0].0).max();
    assert!((4000..5050).contains(&longest_gap_ms.unwrap()), "{longest_gap_ms:?}");
}
