//! Accounts must not lose a bucket's tokens, or refuse what it has, whatever else is asked of it.

use ratelimitly_engine::{Mode, Rule};
use ratelimitly_proto::Rate;

use crate::fleet::{CLEAN, Event, Fleet, goes_on};
use crate::server::Refill;
use crate::traffic::*;

fn fleet(workers: usize) -> Fleet {
    Fleet::new(workers, Refill::Continuous, CLEAN, 1)
}

/// A zone with no cache, which refuses every request.
fn spent_zone() -> Rule {
    costing(zone("spent", 1, ASK), 2)
}

impl Fleet {
    /// Sends each kind of request every so many milliseconds, to each worker in turn. Returns how
    /// many of the first kind were refused.
    fn mix(&mut self, seconds: u64, kinds: &[(u64, Vec<Rule>)]) -> usize {
        for ms in 0..seconds * 1000 {
            for (every, items) in kinds.iter().filter(|(every, _)| ms % every == 0) {
                let worker = (ms / every) as usize % self.places.len();
                self.handle(Event::Arrival(Arrival {
                    at_us: self.now_us,
                    worker,
                    items: items.clone(),
                }));
            }
            self.pass_ms(1);
        }
        let refused = self.ended.iter().filter(|(plan, _)| !goes_on(plan));
        refused
            .filter(|(plan, _)| {
                plan.items()
                    .iter()
                    .map(|item| &item.ask)
                    .eq(kinds[0].1.iter().map(|rule| &rule.ask))
            })
            .count()
    }

    /// Whether the item's bucket holds this many tokens.
    fn holds(&mut self, item: &Rule, tokens: u32) -> bool {
        self.ask(0, &[Rule { mode: ASK, ..costing(item.clone(), tokens) }]).0
    }
}

#[test]
fn requests_that_another_zone_refuses_do_not_drain_a_leased_bucket() {
    let site = slow_zone("site", Rate { limit: 1000, window_ms: 10_000 }, LEASE);
    let mut kinds = vec![(12, vec![site.clone()])];
    kinds.extend(vec![(1, vec![site.clone(), spent_zone()]); 20]);
    let mut fleet = fleet(2);
    assert_eq!(fleet.mix(5, &kinds), 0);
    assert!(fleet.holds(&site, 800));
}

#[test]
fn requests_that_another_zone_refuses_do_not_get_others_refused_from_the_cache() {
    let site = zone("site", 50, CACHE);
    for dear in [50, 51] {
        let mut kinds =
            vec![(50, vec![site.clone()]), (250, vec![costing(site.clone(), dear), spent_zone()])];
        kinds.extend(vec![(1, vec![site.clone(), spent_zone()]); 10]);
        assert_eq!(fleet(1).mix(5, &kinds), 0);
    }

    // One real denial is soon forgotten too.
    let mut fleet = fleet(1);
    fleet.burst(0, 51, std::slice::from_ref(&site));
    fleet.pass_ms(100);
    fleet.ended.clear();
    let mut kinds = vec![(50, vec![site.clone()])];
    kinds.extend(vec![(1, vec![site, spent_zone()]); 10]);
    assert_eq!(fleet.mix(2, &kinds), 0);
}

#[test]
fn costs_that_are_always_refused_do_not_drain_a_leased_bucket() {
    let site = zone("site", 1000, LEASE);
    let mut fleet = fleet(8);
    assert_eq!(fleet.mix(5, &[(5, vec![site.clone()]), (6, vec![costing(site.clone(), 5000)])]), 0);
    assert!(fleet.holds(&site, 750));
}

#[test]
fn bursts_within_the_rate_do_not_drain_a_leased_bucket() {
    let item = slow_zone("site", Rate { limit: 200, window_ms: 20_000 }, LEASE);
    let mut fleet = fleet(1);
    for _ in 0..60 {
        assert!((0..8).all(|_| fleet.ask(0, std::slice::from_ref(&item)).0));
        fleet.pass_ms(1050);
    }
    assert!(fleet.holds(&item, 170));
}

#[test]
fn a_zone_without_a_lease_does_not_drop_the_purchases_of_one_that_shares_its_bucket() {
    let (leased, trusted) = (zone("site", 1000, LEASE), zone("site", 1000, CREDIT));
    let mut fleet = fleet(1);
    fleet.mix(10, &[(2, vec![leased]), (22, vec![trusted])]);
    assert!(fleet.granted() < fleet.admitted.values().sum::<u64>() + 200);
}

#[test]
fn a_debt_is_not_offered_again_to_servers_whose_replies_all_come_too_late() {
    let item =
        slow_zone("z", Rate { limit: 60, window_ms: 3_600_000 }, Mode { credit: 5, ..CACHE });
    let mut fleet = fleet(1);
    fleet.network.one_way_us = 50_000..50_001;
    fleet.burst(0, 5, &[item]);
    fleet.pass_ms(60_000);
    assert_eq!(fleet.granted(), 1);
    fleet.network = CLEAN;
    fleet.pass_ms(1000);
    assert_eq!(fleet.granted(), 6);
}
