//! The lists of the busiest buckets, on a fake clock.

use std::collections::HashMap;
use std::time::Duration;

use rand::prelude::*;
use ratelimitly_host::{Memory, Moment, ZoneName};
use ratelimitly_proto::Id;

struct Lists {
    memory: Memory,
    now: Moment,
}

impl Lists {
    fn new(size: usize) -> Self {
        Self { memory: Memory::new(size, 7).unwrap(), now: Moment::BOOT }
    }

    fn request(&self, zone: &ZoneName, client: u32, is_refused: bool) {
        let (mut top, id) = (self.memory.top(self.now), Id(u128::from(client).to_le_bytes()));
        if top.count_request(zone, id) {
            top.name(zone, id, client.to_string().as_bytes());
        }
        if is_refused {
            top.count_refusal(zone, id);
        }
    }

    /// Each client with its requests and its refusals.
    fn of(&self, zone: &str) -> Vec<(u32, u64, u64)> {
        let list = self.memory.busiest(self.now).zones.remove(zone).unwrap_or_default();
        list.iter().map(|it| (it.bucket.parse().unwrap(), it.requests, it.refused)).collect()
    }

    /// Sends them over 50 s, and demands each client with over 1% of them, counted within 10%.
    fn finds_the_busy(&mut self, clients: &[u32], mut between: impl FnMut(&Self, usize)) -> usize {
        let (zone, mut counts) = (ZoneName::new(b"z"), HashMap::<u32, u64>::new());
        for (index, &client) in clients.iter().enumerate() {
            self.now = Moment::BOOT + Duration::from_secs(50) * index as u32 / clients.len() as u32;
            self.request(&zone, client, false);
            between(self, index);
            if client < 100 {
                *counts.entry(client).or_default() += 1;
            }
        }
        let listed = self.of("z");
        counts.retain(|_, count| *count * 100 > clients.len() as u64);
        for (client, &count) in &counts {
            let found = listed.iter().find(|it| it.0 == *client).map_or(0, |it| it.1);
            assert!(count * 9 <= found * 10 && found <= count, "{client}: {found} of {count}");
        }
        counts.len()
    }
}

fn shuffled(clients: impl Iterator<Item = u32>) -> Vec<u32> {
    let mut clients: Vec<_> = clients.collect();
    clients.shuffle(&mut StdRng::seed_from_u64(1));
    clients
}

/// So many clients, with so many requests each.
fn busy(clients: u32, requests: u32) -> impl Iterator<Item = u32> {
    (0..clients * requests).map(move |index| index % clients)
}

#[test]
fn among_a_million_buckets_each_with_over_one_percent_is_found_also_in_the_least_memory() {
    let clients = shuffled((100..1_000_100).chain(busy(30, 14_500)));
    for size in [Memory::DEFAULT_SIZE, Memory::MIN_SIZE] {
        assert_eq!(Lists::new(size).finds_the_busy(&clients, |_, _| {}), 30);
    }
}

#[test]
fn they_are_found_if_they_come_first_or_last_or_after_every_row_has_a_busier_one() {
    let flood = || 100..200_100;
    let steady = (0..200_000).map(|index| 100 + index % 7000);
    for clients in [
        busy(20, 2600).chain(flood()).collect::<Vec<_>>(),
        flood().chain(busy(20, 2600)).collect(),
        steady.chain(shuffled((10_000..60_000).chain(busy(20, 3200)))).collect(),
    ] {
        assert_eq!(Lists::new(Memory::DEFAULT_SIZE).finds_the_busy(&clients, |_, _| {}), 20);
    }
}

#[test]
fn floods_in_other_zones_do_not_hide_a_quiet_zones_busiest() {
    let others = [b"a", b"b", b"c", b"d"].map(|name| ZoneName::new(name));
    let flood = |lists: &Lists, index: usize| {
        let clients = index as u32 * 100..(index as u32 + 1) * 100;
        clients.for_each(|client| lists.request(&others[client as usize % 4], client, false));
    };
    let clients = shuffled((100..1600).chain(busy(20, 25)));
    assert_eq!(Lists::new(Memory::DEFAULT_SIZE).finds_the_busy(&clients, flood), 20);
}

#[test]
fn a_request_is_listed_for_a_minute_and_gone_after_75_seconds() {
    let (mut lists, zone) = (Lists::new(Memory::MIN_SIZE), ZoneName::new(b"z"));
    for start_s in [0, 107, 214] {
        let at = |seconds: u64| Moment::BOOT + Duration::from_secs(start_s + seconds);
        lists.now = at(0);
        for (client, is_refused) in [(1, false), (2, false), (2, true)] {
            lists.request(&zone, client, is_refused);
        }
        lists.now = at(30);
        lists.request(&zone, 2, true);
        lists.now = at(60);
        assert_eq!(lists.of("z"), [(2, 3, 2), (1, 1, 0)]);
        lists.now = at(75);
        assert_eq!(lists.of("z"), [(2, 1, 1)]);
        lists.now = at(105);
        assert!(lists.memory.busiest(lists.now).zones.is_empty());
    }
}

#[test]
fn the_rate_is_right_from_a_clients_first_seconds_and_falls_to_nothing_after_its_last() {
    let (mut lists, zone) = (Lists::new(Memory::MIN_SIZE), ZoneName::new(b"z"));
    let rate = |lists: &Lists| lists.memory.busiest(lists.now).zones["z"][0].per_second;
    for count in 1..=9000 {
        lists.request(&zone, 1, false);
        lists.now = lists.now + Duration::from_millis(10);
        assert!(count % 150 != 0 || rate(&lists) == 100.0, "{count}: {}", rate(&lists));
    }
    lists.now = lists.now + Duration::from_secs(30);
    assert_eq!(rate(&lists), 0.0);
}

#[test]
fn a_client_that_is_refused_is_listed_behind_hundreds_of_busier_ones() {
    let (lists, zone) = (Lists::new(Memory::DEFAULT_SIZE), ZoneName::new(b"z"));
    busy(500, 9).for_each(|client| lists.request(&zone, client, false));
    (0..3).for_each(|_| lists.request(&zone, 777, true));
    assert_eq!(lists.of("z")[100..], [(777, 3, 3)]);
}

#[test]
fn idle_zones_make_way_for_new_ones() {
    let mut lists = Lists::new(Memory::DEFAULT_SIZE);
    for round in 0..4 {
        lists.now = lists.now + Duration::from_secs(80);
        let names: Vec<_> = (0..300).map(|index| format!("{round}-{index:03}")).collect();
        names.iter().for_each(|name| lists.request(&ZoneName::new(name.as_bytes()), 1, false));
        assert!(lists.memory.busiest(lists.now).zones.into_keys().eq(names), "round {round}");
    }
}
