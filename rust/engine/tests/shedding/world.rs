//! What is simulated. Times are in seconds, and arrivals are open-loop. `SEED` picks another seed.

use std::rc::Rc;

/// A value at a time.
pub type Curve = Rc<dyn Fn(f64) -> f64>;

#[derive(Clone)]
pub struct World {
    /// With none, there is one host on `embedded`.
    pub hosts: usize,
    pub pool: usize,
    /// The mean time that a request takes once the pool has it, and the sigma of its logarithm.
    pub service: Curve,
    pub spread: f64,
    pub clients: Vec<Clients>,
    pub is_gradual: bool,
    pub patience: f64,
    /// The requests that come between these times are counted.
    pub from: f64,
    pub until: f64,
    pub seed: u64,
}

#[derive(Clone)]
pub struct Clients {
    pub rate: Curve,
    pub threshold: f64,
    pub tenant: Option<u64>,
    pub kind: Kind,
    /// How often one that is not served tries again, a threshold later.
    pub retries: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// It is answered outside the pool, in any time between these two.
    Aside(f64, f64),
    /// It reads its reply for so long.
    SlowReader(f64),
    /// Its end is never told.
    Unlogged,
    /// It gives up this soon, and the backend works on.
    HangsUp(f64),
}

/// Of one kind of clients.
#[derive(Clone, Default)]
pub struct Tally {
    pub offered: usize,
    pub admitted: usize,
    /// Of those that were answered in time.
    pub latencies: Vec<f64>,
}

pub fn steady(value: f64) -> Curve {
    Rc::new(move |_| value)
}

/// It has `value` between the two times.
pub fn episode(usual: f64, value: f64, from: f64, until: f64) -> Curve {
    Rc::new(move |now| if (from..until).contains(&now) { value } else { usual })
}

impl Clients {
    pub fn new(rate: f64, threshold: f64) -> Self {
        Self { rate: steady(rate), threshold, tenant: None, kind: Kind::Plain, retries: 0 }
    }

    pub fn of(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }
}

impl Tally {
    pub fn served(&self) -> f64 {
        self.latencies.len() as f64 / self.offered as f64
    }

    pub fn p99(&self) -> f64 {
        let mut sorted = self.latencies.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() * 99 / 100).copied().unwrap_or(f64::INFINITY)
    }
}

impl World {
    /// A backend that serves 200 requests a second, in 40 ms each.
    pub fn new(hosts: usize, clients: Vec<Clients>) -> Self {
        Self {
            hosts,
            pool: 8,
            service: steady(0.04),
            spread: 0.3,
            clients,
            is_gradual: true,
            patience: 1.0,
            from: 5.0,
            until: 35.0,
            seed: std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()),
        }
    }

    /// What was served in time, as a share of what the pool can serve at the end.
    pub fn goodput(&self, tally: &Tally) -> f64 {
        let capacity = self.pool as f64 / (self.service)(self.until);
        tally.latencies.len() as f64 / (capacity * (self.until - self.from))
    }
}
