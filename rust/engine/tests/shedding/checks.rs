//! What is demanded of a run. `--show-output` prints each figure.

use std::fmt::Display;

use crate::world::World;

#[track_caller]
pub fn at_least(what: impl Display, value: f64, least: f64) {
    println!("{what}: {value:.3}");
    assert!(value >= least, "{what}: {value} is below {least}");
}

#[track_caller]
pub fn at_most(what: impl Display, value: f64, most: f64) {
    println!("{what}: {value:.3}");
    assert!(value <= most, "{what}: {value} is above {most}");
}

/// The backend is kept busy, and those whom it serves do not wait long.
#[track_caller]
pub fn keeps_serving(what: impl Display, world: &World) {
    let (tally, hosts) = (&world.run()[0], world.hosts);
    at_least(format!("{what}, {hosts} hosts: goodput"), world.goodput(tally), 0.9);
    let p99 = tally.p99() / world.clients[0].threshold;
    at_most(format!("{what}, {hosts} hosts: p99 to the threshold"), p99, 2.5);
}

/// At least this share of the first clients is served.
#[track_caller]
pub fn serves(what: impl Display, world: &World, least: f64) {
    at_least(format!("{what}, {} hosts: served", world.hosts), world.run()[0].served(), least);
}
