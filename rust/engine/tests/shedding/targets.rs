//! The promises of the manual, on `embedded`, and on one host and three with a server.

use crate::checks::*;
use crate::world::*;

const HOSTS: [usize; 3] = [0, 1, 3];

#[test]
fn an_overloaded_backend_keeps_serving() {
    for hosts in HOSTS {
        for load in [1.5, 3.0, 5.0] {
            let world = World::new(hosts, vec![Clients::new(200.0 * load, 0.1)]);
            keeps_serving(format!("{load} times capacity"), &world);
        }
        let world = World::new(hosts, vec![Clients::new(60.0, 0.2)]);
        keeps_serving("slow", &World { pool: 4, service: steady(0.1), spread: 0.0, ..world });
    }
}

#[test]
fn it_serves_again_within_seconds_of_a_sudden_flood() {
    for hosts in HOSTS {
        for rate in [200.0, 400.0] {
            let world = World::new(hosts, vec![Clients::new(rate, 0.2)]);
            keeps_serving(
                format!("sudden {rate}"),
                &World { pool: 4, from: 4.0, until: 8.0, ..world },
            );
        }
    }
}

#[test]
fn shed_all_lets_the_same_backend_collapse() {
    let world = World { is_gradual: false, ..World::new(1, vec![Clients::new(300.0, 0.1)]) };
    at_most("shed=all: goodput", world.goodput(&world.run()[0]), 0.3);
}

#[test]
fn it_follows_a_capacity_that_halves() {
    for hosts in HOSTS {
        for rate in [160.0, 600.0] {
            let world = World::new(hosts, vec![Clients::new(rate, 0.2)]);
            let service = episode(0.08, 0.04, 0.0, 5.0);
            keeps_serving(
                format!("halved at {rate}"),
                &World { service, spread: 0.0, until: 60.0, ..world },
            );
        }
    }
}

#[test]
fn instant_replies_do_not_hide_an_overload() {
    for hosts in HOSTS {
        let instant = Clients::new(30.0, 0.1).of(Kind::Aside(0.001, 0.001));
        keeps_serving(
            "a twentieth instant",
            &World::new(hosts, vec![Clients::new(570.0, 0.1), instant]),
        );
    }
}

#[test]
fn the_guard_with_the_greater_threshold_is_shed_last() {
    for hosts in HOSTS {
        let world = World::new(hosts, vec![Clients::new(20.0, 2.0), Clients::new(100.0, 0.2)]);
        serves("important", &World { pool: 4, service: steady(0.1), spread: 0.0, ..world }, 0.97);
    }
}

#[test]
fn all_are_served_three_seconds_after_a_spike_or_a_slowdown() {
    for hosts in HOSTS {
        let calm = Clients::new(100.0, 0.1);
        let spike = Clients { rate: episode(100.0, 1000.0, 2.0, 5.0), ..calm.clone() };
        let world = World { from: 8.0, until: 12.0, ..World::new(hosts, vec![calm]) };
        serves("after a spike", &World { clients: vec![spike], ..world.clone() }, 0.98);
        for (usual, slow) in [(0.04, 0.5), (0.04, 0.15), (0.04, 1.0), (0.002, 0.5)] {
            let service = episode(usual, slow, 2.0, 5.0);
            serves(format!("after {slow} for {usual}"), &World { service, ..world.clone() }, 0.98);
        }
    }
}

#[test]
fn a_healthy_backend_loses_nothing() {
    for hosts in HOSTS {
        serves("80% busy", &World::new(hosts, vec![Clients::new(160.0, 0.1)]), 0.999);
        let world = World::new(hosts, vec![Clients::new(400.0, 0.1)]);
        serves("long tail", &World { pool: 64, spread: 1.2, patience: 60.0, ..world }, 0.999);
    }
}

#[test]
fn a_backend_with_room_whose_median_is_at_the_threshold_loses_little() {
    for hosts in HOSTS {
        for spread in [1.0, 0.3, 0.1_f64] {
            let service = steady(0.1 * (spread * spread / 2.0).exp());
            let world = World::new(hosts, vec![Clients::new(200.0, 0.1)]);
            serves(format!("sigma {spread}"), &World { pool: 256, service, spread, ..world }, 0.93);
        }
    }
}

#[test]
fn a_quiet_tenant_is_served_beside_one_that_floods() {
    for hosts in HOSTS {
        let tenant = |rate, tenant| Clients { tenant: Some(tenant), ..Clients::new(rate, 0.1) };
        serves("quiet", &World::new(hosts, vec![tenant(20.0, 1), tenant(1000.0, 2)]), 0.95);
        keeps_serving("flooding", &World::new(hosts, vec![tenant(1000.0, 2), tenant(2.0, 1)]));

        let crowd = World::new(hosts, (0..100).map(|number| tenant(6.0, number)).collect());
        let latencies = crowd.run().into_iter().flat_map(|tally| tally.latencies).collect();
        let all = Tally { latencies, ..Tally::default() };
        at_least("a crowd of tenants: goodput", crowd.goodput(&all), 0.9);
        at_most("a crowd of tenants: p99 to the threshold", all.p99() / 0.1, 2.5);
    }
}
