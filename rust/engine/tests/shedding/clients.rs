//! A client can neither cause shedding nor stop it.

use std::rc::Rc;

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
    let slow_ones = [
        (3.0, 0.25, 2.0),
        (10.0, 0.25, 2.0),
        (3.0, 0.3, 8.0),
        (50.0, 0.8, 0.8),
        (200.0, 0.25, 2.0),
    ];
    for hosts in HOSTS {
        for (rate, least, most) in slow_ones {
            let comes_and_goes: Curve =
                Rc::new(move |now| if now % 20.0 < 15.0 { rate } else { 1.0 });
            let slow = Clients { rate: comes_and_goes, ..Clients::new(0.0, 0.2) };
            let clients =
                vec![Clients::new(30.0 + 6.0 * rate, 0.2), slow.of(Kind::Aside(least, most))];
            let until = 40.0 + 1000.0 / rate;
            let world = World {
                pool: 64,
                service: steady(0.005),
                patience: 60.0,
                from: 0.0,
                until,
                ..World::new(hosts, clients)
            };
            serves(format!("{rate} a second of {least} to {most} s"), &world, 0.999);
        }
    }
}

fn beside_quick_ones(hosts: usize, load: f64, rate: f64, time: f64) -> World {
    let quick = Clients::new(rate, 0.1).of(Kind::Aside(time, time));
    World { until: 20.0, ..World::new(hosts, vec![Clients::new(load, 0.1), quick]) }
}

#[test]
fn cheap_requests_do_not_stop_the_shedding() {
    for hosts in HOSTS {
        for (load, rate) in [(300.0, 300.0), (600.0, 3000.0)] {
            keeps_serving(format!("beside {rate}"), &beside_quick_ones(hosts, load, rate, 0.001));
        }
    }
}

/// They pass for the pool's own, so its queue grows again and again until it is found.
#[test]
fn nor_do_requests_that_are_only_quick() {
    for hosts in HOSTS {
        for (load, rate, time) in [(300.0, 150.0, 0.025), (600.0, 600.0, 0.06)] {
            let world = beside_quick_ones(hosts, load, rate, time);
            let what = format!("beside {rate} of {time} s, {hosts} hosts: goodput");
            at_least(what, world.goodput(&world.run()[0]), 0.7);
        }
    }
}

#[test]
fn quick_requests_do_not_hide_a_backend_that_outlasts_its_clients() {
    let quick = Clients::new(20.0, 0.2).of(Kind::Aside(0.001, 0.001));
    let world = World::new(1, vec![Clients::new(20.0, 0.2), quick]);
    let tally = &World { pool: 256, service: steady(1.5), ..world }.run()[0];
    at_most("admitted", tally.admitted as f64 / tally.offered as f64, 0.25);
}

#[test]
fn no_client_keeps_a_guard_shut_after_a_slowdown() {
    let others = [
        ("streams", Clients::new(20.0, 0.2).of(Kind::SlowReader(8.0))),
        ("hanging up", Clients::new(60.0, 0.2).of(Kind::HangsUp(0.003))),
        ("no log", Clients::new(60.0, 5.0).of(Kind::Unlogged)),
        ("slow by nature", Clients::new(3.0, 0.2).of(Kind::Aside(0.3, 0.9))),
    ];
    for (name, others) in others {
        for usual in [0.01, 0.06] {
            let world = World::new(0, vec![Clients::new(30.0, 0.2), others.clone()]);
            let world = World { pool: 256, service: episode(usual, 1.5, 2.0, 5.0), ..world };
            serves(
                format!("{name} at {usual} s"),
                &World { from: 12.0, until: 20.0, ..world },
                0.98,
            );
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
