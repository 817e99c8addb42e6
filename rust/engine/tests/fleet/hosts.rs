//! What the workers of one host know together, through reloads, kills and a full table.

use rand::SeedableRng;
use rand::rngs::StdRng;
use ratelimitly_engine::{By, Engine, Mode, Rule, State};
use ratelimitly_proto::{ApiKey, Auth, Id, Rate, Resource};

use crate::final_costs::{FINAL_COST, logins, tokens};
use crate::fleet::{CLEAN, Event, Fleet, Network};
use crate::server::Refill;
use crate::traffic::*;

const SLOW: Rate = Rate { limit: 1000, window_ms: 360_000_000 };
const RELOAD: Event = Event::Reload { host: 0 };

fn host(workers: usize, final_cost: u32) -> Fleet {
    let mut fleet = Fleet::spread(workers, 1, Refill::Continuous, CLEAN, 1);
    fleet.final_cost = final_cost..final_cost + 1;
    fleet
}

impl Fleet {
    /// The wait that a request is told at once.
    fn wait_s(&mut self, place: usize, item: &Rule) -> u32 {
        match self.burst(place, 1, std::slice::from_ref(item))[0].items()[0].state() {
            State::Denied { wait_s, .. } => wait_s,
            other => panic!("{other:?}"),
        }
    }

    /// One request for each of so many buckets, a thousand at a time.
    fn visit_buckets(&mut self, count: usize, item: impl Fn(&str) -> Rule) {
        for number in 0..count {
            self.burst(number % self.places.len(), 1, &[item(&number.to_string())]);
            self.pass_ms(if number % 1000 == 999 || number + 1 == count { 40 } else { 0 });
        }
    }
}

#[test]
fn one_workers_denial_spares_the_others_the_question() {
    let (mut fleet, items) = (host(8, 0), [slow_zone("z", Rate { limit: 1, ..SLOW }, CACHE)]);
    assert_eq!([fleet.ask(0, &items).0, fleet.ask(0, &items).0], [true, false]);
    assert!((1..8).all(|place| fleet.ask(place, &items) == (false, Some(By::Cache))));
}

#[test]
fn credit_is_for_the_host_and_neither_a_reload_nor_a_kill_gives_more() {
    let (mut fleet, items) = (host(8, 0), [slow_zone("z", SLOW, CREDIT)]);
    let mut admitted = 0;
    for event in [RELOAD, Event::Kill { place: 0 }, RELOAD] {
        admitted += (0..8).map(|place| fleet.burst(place, 5, &items).len()).sum::<usize>();
        fleet.handle(event);
    }
    assert_eq!(admitted, 5);
}

#[test]
fn reloads_neither_forgive_a_token_nor_charge_one_twice() {
    for mode in [CREDIT, FINAL_COST] {
        let (mut fleet, item) = (host(4, 3), zone("z", 100_000, mode));
        fleet.response_us = 1000..300_000;
        (0..20).for_each(|reload| fleet.schedule(reload * 101_000, RELOAD));
        let traffic = Traffic {
            shape: Shape::Steady,
            per_second: 500,
            seconds: 2,
            workers: 4,
            skewed: false,
        };
        fleet.serve(traffic.arrivals(&mut StdRng::seed_from_u64(1), |_| vec![item.clone()]));
        fleet.pass_ms(2000);
        assert_eq!(fleet.granted(), if mode.has_final_cost { 3000 } else { 1000 });
    }
}

#[test]
fn a_debt_tells_the_same_wait_in_every_worker_after_a_reload_and_a_kill() {
    let (mut fleet, item) =
        (host(2, 5000), slow_zone("z", Rate { limit: 1000, window_ms: 1_000_000 }, FINAL_COST));
    fleet.spend(&item);
    let mut waits = vec![fleet.wait_s(1, &item)];
    for event in [RELOAD, Event::Kill { place: 0 }] {
        fleet.handle(event);
        waits.push(fleet.wait_s(0, &item));
    }
    assert_eq!(waits, [4002; 3]);
}

#[test]
fn a_client_in_debt_to_two_workers_is_served_when_it_has_waited_as_told() {
    let (mut fleet, item) = (host(2, 20_000), tokens(1, FINAL_COST));
    fleet.response_us = 20_000..20_001;
    (0..2).for_each(|place| drop(fleet.burst(place, 1, std::slice::from_ref(&item))));
    fleet.pass_ms(100);
    let wait_s = fleet.wait_s(0, &item);
    fleet.pass_ms(1000 * u64::from(wait_s));
    assert_eq!((wait_s, fleet.ask(1, &[item]).0), (31, true));
}

#[test]
fn what_a_killed_worker_was_paying_or_had_in_progress_is_released() {
    let mut fleet = host(2, 0);
    fleet.response_us = 9000 * SECOND_US..9001 * SECOND_US;
    assert_eq!((0..6).filter(|_| fleet.spend(&logins(FINAL_COST))).count(), 5);
    fleet.network = Network { loss: 1.0, ..CLEAN };
    fleet.burst(0, 3, &[slow_zone("z", SLOW, CREDIT)]);
    fleet.network = CLEAN;
    fleet.handle(Event::Kill { place: 0 });
    fleet.pass_ms(300);
    assert_eq!((fleet.granted(), fleet.ask(1, &[logins(FINAL_COST)]).0), (3, true));
}

#[test]
fn many_debtors_pay_seldom_and_each_is_served_when_it_was_told() {
    let debtor = |name: &str| slow_zone(name, Rate { limit: 100, window_ms: 3000 }, FINAL_COST);
    let mut fleet = host(2, 1000);
    fleet.start_hosts(1, 4 << 20);
    fleet.visit_buckets(3000, debtor);
    fleet.final_cost = 350..351;
    fleet.spend(&debtor("client"));
    let (wait_s, before) = (fleet.wait_s(0, &debtor("client")), fleet.datagrams);
    fleet.pass_ms(1000 * u64::from(wait_s));
    let each_second = (fleet.datagrams - before) as f64 / f64::from(wait_s) / 3000.0;
    assert!(wait_s <= 9 && fleet.ask(0, &[debtor("client")]).0, "{wait_s}");
    assert!(each_second < 0.7, "{each_second}");
}

#[test]
fn a_table_that_is_full_of_debts_takes_a_new_one_and_leaves_other_zones_alone() {
    let mut fleet = host(2, 2000);
    fleet.visit_buckets(5000, |name| slow_zone(name, SLOW, FINAL_COST));
    assert!(fleet.worker(0).memory.evictions() > 0);
    fleet.final_cost = 1500..1501;
    assert_eq!((0..200).filter(|_| fleet.spend(&slow_zone("new", SLOW, FINAL_COST))).count(), 1);
    fleet.final_cost = 1..2;
    assert_eq!((0..10).filter(|_| fleet.spend(&logins(FINAL_COST))).count(), 5);
}

#[test]
fn no_flood_of_denials_or_of_credit_forgives_a_debt() {
    let (mut fleet, debtor) = (host(2, 2000), |name: &str| slow_zone(name, SLOW, FINAL_COST));
    fleet.visit_buckets(600, debtor);
    fleet.visit_buckets(10_000, |name| costing(zone(name, 1, Mode { cache_ms: 60_000, ..ASK }), 2));
    fleet.visit_buckets(10_000, |name| slow_zone(name, Rate { limit: 9, ..SLOW }, CREDIT));
    assert!((0..600).all(|number| fleet.wait_s(0, &debtor(&number.to_string())) > 360_000));
}

#[test]
fn failures_are_counted_in_whatever_order_replies_come_when_the_table_is_full() {
    for seed in 0..20 {
        let mut fleet = host(1, 1);
        fleet.visit_buckets(3000, |name| slow_zone(name, SLOW, CREDIT));
        (fleet.network.one_way_us, fleet.response_us) = (100..20_000, 100..5000);
        let traffic = Traffic {
            shape: Shape::Steady,
            per_second: 100,
            seconds: 1,
            workers: 1,
            skewed: false,
        };
        let mut arrivals =
            traffic.arrivals(&mut StdRng::seed_from_u64(seed), |_| vec![logins(FINAL_COST)]);
        arrivals.iter_mut().for_each(|arrival| arrival.at_us += fleet.now_us);
        fleet.ended.clear();
        fleet.serve(arrivals);
        assert_eq!(fleet.admitted_requests(), 5, "seed {seed}");
    }
}

#[test]
fn debts_to_servers_that_are_no_longer_configured_give_way() {
    let mut fleet = host(1, 0);
    let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
    let mut former = Engine::new(fleet.worker(0).memory.clone(), Id([2; 16]), &key);
    for number in 0..5000_u32 {
        former.charge(
            Resource::new(&number.to_le_bytes(), SLOW, 2000),
            FINAL_COST,
            None,
            fleet.now(),
        );
    }
    let items = [slow_zone("z", SLOW, CREDIT)];
    assert_eq!(fleet.ask(0, &items), (true, Some(By::Server)));
    fleet.pass_ms(10_000);
    assert_eq!(fleet.ask(0, &items), (true, Some(By::Credit)));
}
