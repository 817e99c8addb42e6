//! Backends and fleets of other shapes.

use crate::checks::*;
use crate::world::*;

/// Hosts, and the load as a multiple of the capacity.
const FLEETS: [(usize, f64); 3] = [(1, 5.0), (4, 1.5), (16, 3.0)];

/// The threshold is `room` times the service time.
fn world(service: f64, pool: usize, room: f64, (hosts, load): (usize, f64)) -> World {
    let (threshold, capacity) = (room * service, pool as f64 / service);
    // Each host needs some samples to go by, and the servers' guard may rest the backend for a second.
    let from = (30.0 * threshold).max(30.0 * hosts as f64 / capacity) + 2.5;
    World {
        pool,
        service: steady(service),
        patience: (10.0 * threshold).max(1.0),
        from,
        until: from + (20.0 * threshold).max(3000.0 / capacity),
        ..World::new(hosts, vec![Clients::new(load * capacity, threshold)])
    }
}

#[test]
fn any_backend_keeps_serving() {
    for (service, pool) in [(0.001, 8), (0.02, 32), (0.2, 500), (2.0, 16), (2.0, 500)] {
        for fleet in FLEETS {
            keeps_serving(format!("{pool} of {service} s"), &world(service, pool, 4.0, fleet));
        }
    }
}

#[test]
fn a_pool_of_one_keeps_serving() {
    for service in [0.001, 0.02, 2.0] {
        for fleet in FLEETS {
            keeps_serving(format!("1 of {service} s"), &world(service, 1, 12.0, fleet));
        }
    }
}

/// Three requests take the threshold, and no host knows when the others send theirs.
#[test]
fn far_more_hosts_than_places_keep_it_serving_with_a_longer_tail() {
    for service in [0.001, 0.02, 2.0] {
        let world = world(service, 1, 4.0, (16, 3.0));
        let (tally, what) = (&world.run()[0], format!("3 places of {service} s, 16 hosts"));
        at_least(format!("{what}: goodput"), world.goodput(tally), 0.9);
        at_most(format!("{what}: p99 to the threshold"), tally.p99() / (4.0 * service), 4.5);
    }
}

#[test]
fn clients_that_retry_do_not_bring_it_down() {
    for hosts in [1, 3, 16] {
        let mut world = world(0.04, 16, 4.0, (hosts, 2.0));
        world.clients[0].retries = 3;
        keeps_serving("retries", &world);
    }
}

#[test]
fn a_backend_whose_own_time_is_just_under_the_threshold_recovers() {
    for hosts in [0, 3] {
        let world = World::new(hosts, vec![Clients::new(400.0, 0.1)]);
        let service = episode(0.09, 0.3, 2.0, 5.0);
        let world = World { pool: 256, service, spread: 0.02, from: 10.0, until: 14.0, ..world };
        serves("just under", &world, 0.98);
    }
}

#[test]
fn a_backend_that_is_slower_than_its_clients_patience_is_spared_the_lesser_class() {
    let world = World::new(1, vec![Clients::new(20.0, 0.2), Clients::new(5.0, 2.0)]);
    let world = World { pool: 256, service: steady(1.5), spread: 0.0, ..world };
    let tallies = world.run();
    at_most("searches admitted", tallies[0].admitted as f64 / tallies[0].offered as f64, 0.05);
    assert_eq!(tallies[1].admitted, tallies[1].offered);
}
