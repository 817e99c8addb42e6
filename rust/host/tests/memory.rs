//! Host memory through several workers of one process, on a fake clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_host::*;
use ratelimitly_proto::{Id, Rate, Resource, Sample, Tracker, TrackerSettings};
use ratelimitly_store::tracker::{self, Observation};
use ratelimitly_store::{Bucket, Charged, Marks, Override, Tables, charge};

const HOURLY: Rate = Rate { limit: 10, window_ms: 3_600_000 };

fn memory() -> Memory {
    Memory::new(Memory::MIN_SIZE, 1).unwrap()
}

fn at(ms: u64) -> Moment {
    Moment::BOOT + Duration::from_millis(ms)
}

fn bucket(number: u64, tokens: u32) -> Resource {
    Resource::of(Id(u128::from(number).to_le_bytes()), HOURLY, tokens)
}

fn take(host: &Host, resource: Resource, ms: u64) -> bool {
    charge(&mut host.lock(at(ms)), &[resource], true, &mut Vec::new()) == Charged::Fits
}

/// Keeps each bucket as the rules give it.
struct Plain(BTreeMap<Id, Bucket>, u64);

impl Tables for Plain {
    fn now_ms(&self) -> u64 {
        self.1
    }

    fn bucket(&self, id: Id) -> Option<Bucket> {
        self.0.get(&id).copied()
    }

    fn put_bucket(&mut self, id: Id, bucket: Bucket) {
        self.0.insert(id, bucket);
    }

    fn marks(&self, _: Id) -> Option<Marks> {
        None
    }

    fn put_marks(&mut self, _: Id, _: Marks) {}

    fn override_of(&self, _: Id) -> Option<Override> {
        None
    }

    fn note_of(&self, _: Id) -> &str {
        ""
    }

    fn put_override(&mut self, _: Id, _: Override, _: Option<&str>) -> bool {
        false
    }
}

#[test]
fn buckets_lose_nothing_by_the_way_that_they_are_stored() {
    let (host, mut rng) = (Host::join(&memory()), StdRng::seed_from_u64(1));
    let rates =
        [(1, 1), (3, 1000), (7, 13), (1000, 999), (100_000_000, 1000), (u32::MAX, u32::MAX)];
    let (mut plain, mut ms, mut granted) = (Plain(BTreeMap::new(), 0), 0, 0);
    for _ in 0..20_000 {
        ms += rng.random_range(0..40);
        plain.1 = at(ms).as_ms();
        let asked = [(); 2].map(|()| {
            let (limit, window_ms) = rates[rng.random_range(0..rates.len())];
            Resource::new(b"a", Rate { limit, window_ms }, rng.random_range(1..=limit / 300 + 1))
        });
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        granted +=
            u32::from(charge(&mut host.lock(at(ms)), &asked, true, &mut ours) == Charged::Fits);
        charge(&mut plain, &asked, true, &mut theirs);
        assert!(
            ours.iter().zip(&theirs).all(|(a, b)| (a.usage, a.bucket()) == (b.usage, b.bucket()))
        );
    }
    assert!((2000..18_000).contains(&granted), "{granted}");
}

#[test]
fn a_worker_that_read_the_clock_before_another_neither_gains_nor_loses() {
    let memory = memory();
    let (early, late) = (Host::join(&memory), Host::join(&memory));
    let quick = Resource::new(b"a", Rate { limit: 2, window_ms: 2 }, 1);
    let granted = [(&late, 100), (&early, 90), (&early, 90), (&late, 100)];
    assert_eq!(granted.map(|(host, ms)| take(host, quick, ms)), [true, true, false, false]);
}

#[test]
fn it_holds_a_bucket_for_each_64_bytes_and_then_keeps_the_spent_through_a_flood() {
    let (host, room) = (Host::join(&memory()), (Memory::MIN_SIZE / 64) as u64);
    assert!((0..room).all(|number| take(
        &host,
        bucket(number, if number < 1000 { 10 } else { 2 }),
        0
    )));
    assert_eq!(host.evictions(), 0);
    assert!((room..5 * room).all(|number| take(&host, bucket(number, 1), 0)));
    assert!((0..1000).all(|number| !take(&host, bucket(number, 1), 0)));
    assert!(host.evictions() > 3 * room);
}

#[test]
fn buckets_that_have_refilled_make_way_without_a_loss() {
    let host = Host::join(&memory());
    assert!((0..100_000).all(|number| take(&host, bucket(number, 1), 100 * number)));
    assert_eq!(host.evictions(), 0);
}

#[test]
fn a_dead_workers_reservations_are_released_and_no_others() {
    let (memory, id) = (memory(), bucket(1, 0).id);
    let (survivor, victim) = (Host::join(&memory), Host::join(&memory));
    for host in [&survivor, &victim, &victim, &victim] {
        assert!(host.lock(at(0)).reserve(id));
    }
    victim.lock(at(0)).release(id);
    survivor.maintain();
    assert_eq!(survivor.lock(at(0)).reserved(id), 3);
    let seat = victim.seat();
    drop(victim);
    survivor.maintain();
    assert_eq!((survivor.lock(at(0)).reserved(id), survivor.is_alive(seat)), (1, false));
}

#[test]
fn a_tracker_in_chunks_reads_as_a_plain_list_does() {
    let (host, mut rng) = (Host::join(&memory()), StdRng::seed_from_u64(1));
    let mut ms = 0;
    for (max_samples, min_samples, buffer_size) in
        [(1, 0, None), (128, 8, None), (5, 40, None), (99, 3, Some(17))]
    {
        let settings = TrackerSettings { ttl_ms: 1000, max_samples, min_samples, buffer_size };
        let (tracker, mut list, mut read) = (Tracker::new(b"a", settings), VecDeque::new(), 0);
        for _ in 0..2000 {
            ms += if rng.random_bool(0.01) { 900 } else { 2 };
            let sample = Sample { tracker, observed_ms: rng.random_range(1..10_000) };
            host.lock(at(ms)).record(&sample);
            list.push_front(Observation::new(&sample, at(ms).as_ms()));
            list.truncate(buffer_size.unwrap_or(1024) as usize);
            let expected = tracker::latency_ms(settings, list.iter().copied(), at(ms).as_ms());
            assert_eq!(host.lock(at(ms)).latency_ms(&tracker), expected);
            read += u32::from(expected > 0);
        }
        assert!(read > 1000);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Pair(Key, u64);

impl Record for Pair {
    fn key(&self) -> Key {
        self.0
    }
}

#[test]
fn a_table_does_what_a_map_does() {
    let (host, mut rng) = (Host::join(&memory()), StdRng::seed_from_u64(1));
    let ((_, table), mut map) = (host.memory().account_tables::<Pair, Pair>(), BTreeMap::new());
    let memory = &mut host.lock(at(0));
    for value in 0..50_000 {
        let key = rng.random_range(0..3 * table.capacity() as u128).to_le_bytes();
        let index = table.find(memory, key);
        assert_eq!(index.map(|index| table.get(memory, index).1), map.get(&key).copied());
        if let Some(index) = index {
            table.remove(memory, index);
            map.remove(&key);
        } else if table.push(memory, Pair(key, value)) {
            map.insert(key, value);
        } else {
            assert_eq!(map.len(), table.capacity());
        }
    }
}

#[test]
fn counters_are_shared_by_name_and_a_full_list_loses_none() {
    let memory = memory();
    let hosts = [Host::join(&memory), Host::join(&memory)];
    let name = |number: usize| format!("{}{number}", "n".repeat(number % 20)).into_bytes();
    let made = (0..).map_while(|number| {
        hosts
            .iter()
            .try_for_each(|host| host.counter(&name(number)).map(|counter| host.add(counter, 1)))
    });
    let mut expected: Vec<_> = (0..made.count()).map(|number| (name(number).into(), 2)).collect();
    expected.sort();
    assert!(expected.len() > 1000 && Host::join(&memory).counts() == expected);
}

#[test]
fn a_long_list_of_servers_keeps_whole_addresses() {
    let (host, name) = (Host::join(&memory()), Id([1; 16]));
    host.publish_servers(name, &["1=192.0.2.1:7080"; 200].join(" "), at(0));
    assert_eq!(host.servers(name, at(0)), ["1=192.0.2.1:7080"; 120].join(" "));
}
