//! A client can neither cause shedding nor stop it.

use crate::checks::*;
use crate::world::*;

const HOSTS: [usize; 3] = [0, 1, 3];

#[test]
fn no_client_makes_a_healthy_backend_shed() {
    let others = [
        ("slow readers", Clients::new(40.0, 0.1).of(Kind::SlowReader(5.0))),
        ("idle streams", Clients::new(40.0, 0.1).of(Kind::SlowReader(600.0))),
        ("no log", Clients::new(40.0, 0.1).of(Kind::Unlogged)),
        ("hanging up", Clients::new(40.0, 0.1).of(Kind::HangsUp(0.005))),
    ];
    for hosts in HOSTS {
        for (name, others) in others.clone() {
            serves(name, &World::new(hosts, vec![Clients::new(100.0, 0.1), others]), 0.999);
        }
    }
}

#[test]
fn slow_readers_that_fill_the_servers_tracker_do_not_close_its_guard() {
    let readers = Clients::new(150.0, 0.1).of(Kind::SlowReader(2.0));
    serves("only slow readers", &World::new(1, vec![readers]), 0.999);
}

#[test]
fn requests_that_are_slow_by_nature_shed_none_of_many_quick_ones() {
    for hosts in HOSTS {
        let slow = Clients { rate: episode(1.0, 50.0, 10.0, 20.0), ..Clients::new(0.0, 0.1) };
        let middling = Clients::new(3.0, 0.1).of(Kind::Aside(0.03));
        let clients = vec![Clients::new(600.0, 0.1), slow.of(Kind::Aside(0.4)), middling];
        serves("two kinds", &World { service: steady(0.002), ..World::new(hosts, clients) }, 0.999);
    }
}

#[test]
fn cheap_requests_do_not_stop_the_shedding() {
    for hosts in HOSTS {
        for (load, cheap) in [(300.0, 300.0), (600.0, 3000.0)] {
            let cheap = Clients::new(cheap, 0.1).of(Kind::Aside(0.001));
            let world = World::new(hosts, vec![Clients::new(load, 0.1), cheap]);
            keeps_serving(format!("{load} beside cheap ones"), &World { until: 15.0, ..world });
        }
    }
}

#[test]
fn hanging_up_early_does_not_stop_the_shedding() {
    for hosts in HOSTS {
        let rude = Clients::new(400.0, 0.1).of(Kind::HangsUp(0.005));
        let world = World::new(hosts, vec![Clients::new(400.0, 0.1), rude]);
        let tally = &world.run()[0];
        at_least("the patient half: goodput", world.goodput(tally), 0.45);
        at_most("the patient half: p99 to the threshold", tally.p99() / 0.1, 2.5);
    }
}

#[test]
fn streams_do_not_starve_an_overloaded_backend() {
    for hosts in HOSTS {
        let streams = Clients::new(30.0, 0.1).of(Kind::Unlogged);
        keeps_serving(
            "a twentieth never end",
            &World::new(hosts, vec![Clients::new(570.0, 0.1), streams]),
        );
    }
}

/// A latency is learnt only when its stream ends, so the limit swings more.
#[test]
fn a_backend_whose_every_reply_is_a_stream_keeps_serving() {
    for (stream, goodput) in [(0.3, 0.9), (1.0, 0.8)] {
        let world = World::new(1, vec![Clients::new(400.0, 0.1).of(Kind::SlowReader(stream))]);
        let world = World { from: 15.0, ..world };
        at_least(
            format!("streams of {stream} s: goodput"),
            world.goodput(&world.run()[0]),
            goodput,
        );
    }
}

#[test]
fn requests_that_miss_log_do_not_keep_a_guard_shut_after_a_slowdown() {
    let unlogged = Clients::new(60.0, 5.0).of(Kind::Unlogged);
    let world = World::new(0, vec![Clients::new(60.0, 0.1), unlogged]);
    let world = World { pool: 64, service: episode(0.04, 0.3, 2.0, 5.0), ..world };
    serves("beside requests with no end", &World { from: 10.0, until: 14.0, ..world }, 0.98);
}
