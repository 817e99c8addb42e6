//! One worker, a step at a time.

use ratelimitly_engine::{By, Mode, Plan, Rule, State};
use ratelimitly_proto::Rate;

use crate::fleet::{CLEAN, Event, Fleet, goes_on};
use crate::server::{REFILLS, Refill};
use crate::traffic::*;

fn fleet(workers: usize) -> Fleet {
    Fleet::new(workers, Refill::Continuous, CLEAN, 1)
}

fn hourly(limit: u32, mode: Mode) -> Rule {
    slow_zone("slow", Rate { limit, window_ms: 3_600_000 }, mode)
}

impl Fleet {
    /// Sends requests at one instant. Returns those that the worker decided at once.
    pub fn burst(&mut self, worker: usize, count: usize, items: &[Rule]) -> Vec<Plan> {
        self.ended.clear();
        for _ in 0..count {
            self.handle(Event::Arrival(Arrival {
                at_us: self.now_us,
                worker,
                items: items.to_vec(),
            }));
        }
        self.ended.drain(..).map(|(plan, _)| plan).collect()
    }

    /// One request, to its end: whether it went on, and who decided.
    pub fn ask(&mut self, worker: usize, items: &[Rule]) -> (bool, Option<By>) {
        let at_once = self.burst(worker, 1, items).pop();
        self.pass_ms(if at_once.is_some() { 0 } else { 11 });
        let plan = at_once.or_else(|| self.ended.pop().map(|(plan, _)| plan));
        plan.map_or((false, None), |plan| (goes_on(&plan), plan.decided_by()))
    }

    pub fn pass_ms(&mut self, ms: u64) {
        self.run_until(self.now_us + ms * 1000);
    }

    /// Ten requests a millisecond, for half a second.
    pub fn warm_up(&mut self, item: &Rule) {
        for _ in 0..500 {
            self.burst(0, 10, std::slice::from_ref(item));
            self.pass_ms(1);
        }
        self.pass_ms(11);
    }

    pub fn granted(&self) -> u64 {
        self.server.granted.values().sum()
    }

    pub fn go_silent(&mut self) {
        self.network.outage_us = self.now_us..u64::MAX;
    }
}

#[test]
fn after_a_denial_only_the_refill_is_asked_for() {
    let (mut fleet, items) = (fleet(1), [zone("z", 100, CACHE)]);
    assert_eq!(fleet.burst(0, 101, &items), []);
    fleet.pass_ms(50);
    let refused = fleet.burst(0, 100, &items);
    assert_eq!((refused.len(), fleet.datagrams), (95, 106));
    assert_eq!(refused[0].items()[0].state(), State::Denied { by: By::Cache, wait_s: 1 });
    assert_eq!(refused[0].items()[0].remaining(), Some(0));
}

#[test]
fn a_client_is_served_again_at_most_cache_late_however_the_server_refills() {
    for refill in REFILLS {
        let mut fleet = Fleet::new(1, refill, CLEAN, 1);
        let items = [hourly(1, CACHE)];
        assert_eq!([fleet.ask(0, &items).0, fleet.ask(0, &items).0], [true, false]);
        fleet.server.restart();
        assert_eq!(fleet.ask(0, &items), (false, Some(By::Cache)));
        fleet.pass_ms(989);
        assert_eq!(fleet.ask(0, &items), (true, Some(By::Server)));
    }
}

#[test]
fn a_refusal_by_one_item_asks_for_no_other() {
    let mut fleet = fleet(1);
    let items = [zone("plain", 100, ASK), hourly(1, CACHE), guard(0)];
    fleet.burst(0, 2, &items);
    fleet.pass_ms(11);
    let states =
        fleet.burst(0, 1, &items)[0].items().iter().map(|item| item.state()).collect::<Vec<_>>();
    assert_eq!((states[0], states[2], fleet.datagrams), (State::Skipped, State::Skipped, 2));
}

#[test]
fn a_lease_holds_no_more_than_refills_in_its_term() {
    // 200 tokens refill in the term, and a tenth of a second of demand would be 1,000.
    let item = slow_zone("z", Rate { limit: 720_000, window_ms: 3_600_000 }, LEASE);
    let mut fleet = fleet(1);
    fleet.warm_up(&item);
    fleet.ask(0, std::slice::from_ref(&item));
    fleet.pass_ms(11);
    assert!((100..=200).contains(&fleet.burst(0, 1000, &[item]).len()));
}

#[test]
fn a_slow_bucket_and_a_single_burst_buy_nothing() {
    let mut slow = fleet(1);
    slow.warm_up(&slow_zone("z", Rate { limit: 6000, window_ms: 3_600_000 }, LEASE));
    assert_eq!((slow.granted(), slow.datagrams), (5000, 5000));

    let mut once = fleet(1);
    once.burst(0, 500, &[zone("z", 100_000, LEASE)]);
    once.pass_ms(2000);
    assert_eq!(once.granted(), 500);
}

#[test]
fn leased_tokens_are_spent_in_an_outage_until_they_lapse() {
    let (mut fleet, items) = (fleet(1), [zone("z", 100_000, LEASE)]);
    fleet.warm_up(&items[0]);
    fleet.go_silent();
    fleet.pass_ms(500);
    assert_eq!(fleet.ask(0, &items), (true, Some(By::Lease)));
    fleet.pass_ms(500);
    assert_eq!(fleet.burst(0, 1, &items), []);
}

#[test]
fn a_purchase_whose_reply_came_too_late_is_not_spent() {
    let (mut fleet, items) = (fleet(1), [zone("z", 100_000, LEASE)]);
    fleet.burst(0, 100, &items);
    fleet.pass_ms(11);
    fleet.network.one_way_us = 40_000..40_001;
    fleet.burst(0, 1, &items);
    fleet.pass_ms(100);
    assert!(fleet.granted() > 150);
    assert_eq!(fleet.burst(0, 10, &items), []);
}

#[test]
fn tokens_set_aside_for_a_refused_request_go_back_and_are_no_demand() {
    let (mut fleet, leased) = (fleet(1), zone("z", 100_000, LEASE));
    let doomed = [leased.clone(), costing(zone("tiny", 1, ASK), 2)];
    fleet.warm_up(&leased);
    let before = fleet.granted();
    for _ in 0..40 {
        fleet.burst(0, 300, &doomed);
        fleet.pass_ms(11);
    }
    assert!(fleet.granted() < before + 1000);
    assert!(fleet.burst(0, 1000, &[leased]).len() > 400);
}

#[test]
fn credit_admits_at_once_up_to_its_size_and_pays_in_the_background() {
    let (mut fleet, items) = (fleet(1), [hourly(100, CREDIT)]);
    let admitted = fleet.burst(0, 7, &items);
    let remaining: Vec<_> =
        admitted.iter().map(|plan| plan.items()[0].remaining().unwrap()).collect();
    assert_eq!(remaining, [99, 98, 97, 96, 95]);
    fleet.pass_ms(30);
    assert_eq!((fleet.granted(), fleet.datagrams), (7, 4));
    assert_eq!(fleet.burst(0, 1, &items)[0].items()[0].remaining(), Some(92));
}

#[test]
fn credit_is_not_given_for_more_than_the_bucket_is_known_to_hold() {
    let (mut fleet, items) = (fleet(1), [hourly(3, CREDIT)]);
    for _ in 0..10 {
        fleet.ask(0, &items);
        fleet.pass_ms(300);
    }
    assert_eq!(fleet.admitted.values().sum::<u64>(), 3);
    assert_eq!(fleet.burst(0, 1, &[costing(zone("small", 2, CREDIT), 3)]), []);
}

#[test]
fn a_denied_payment_ends_credit_until_the_refill_has_repaid_it() {
    let items = [slow_zone("z", Rate { limit: 5, window_ms: 5000 }, CREDIT)];
    let mut fleet = fleet(2);
    assert_eq!(fleet.burst(0, 5, &items).len(), 5);
    fleet.pass_ms(30);
    assert_eq!(fleet.burst(1, 3, &items).len(), 3);
    for (ms, granted) in [(30, 5), (1500, 5), (1300, 6)] {
        fleet.pass_ms(ms);
        assert_eq!(fleet.granted(), granted);
        assert_eq!(fleet.ask(1, &items), (false, Some(By::Cache)));
    }
    fleet.pass_ms(3000);
    assert_eq!(fleet.granted(), 8);
    assert_eq!(fleet.ask(1, &items), (true, Some(By::Credit)));
}

#[test]
fn there_is_no_credit_while_the_servers_are_silent_and_debts_outlast_that() {
    let mut fleet = fleet(1);
    fleet.go_silent();
    assert_eq!(fleet.burst(0, 2, &[hourly(100, CREDIT)]).len(), 2);
    fleet.pass_ms(61);
    assert_eq!(fleet.burst(0, 1, &[zone("other", 100, CREDIT)]), []);
    fleet.pass_ms(10_000);
    fleet.network = CLEAN;
    fleet.pass_ms(1500);
    assert_eq!(fleet.granted(), 2);
    assert_eq!(fleet.ask(0, &[zone("other", 100, CREDIT)]), (true, Some(By::Credit)));
}

#[test]
fn a_request_that_waits_anyway_takes_no_credit() {
    let mut fleet = fleet(1);
    assert_eq!(
        fleet.ask(0, &[hourly(100, CREDIT), zone("plain", 100, ASK)]),
        (true, Some(By::Server))
    );
    assert_eq!((fleet.granted(), fleet.datagrams), (2, 1));
}

#[test]
fn a_guard_in_use_never_waits_and_follows_its_tracker_at_most_cache_late() {
    let (mut fleet, items) = (fleet(1), [guard(100)]);
    fleet.ask(0, &items);
    for (latency_ms, passes) in [(500, false), (1, true), (500, false)] {
        fleet.server.latency_ms = latency_ms;
        for ms in 0..330 {
            let (went_on, by) = fleet.ask(0, &items);
            assert!(by == Some(By::Cache) && (went_on == passes || ms < 100));
            fleet.pass_ms(1);
        }
    }
    assert!(fleet.datagrams < 20);
    fleet.go_silent();
    fleet.pass_ms(111);
    assert_eq!(fleet.burst(0, 1, &items), []);
}
