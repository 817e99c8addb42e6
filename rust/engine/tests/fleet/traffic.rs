//! Requests, and when and where they arrive.

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_engine::{Ask, Mode, Name, Rule};
use ratelimitly_proto::{Guard, Rate, Resource, Tracker, TrackerSettings};

pub const SECOND_US: u64 = 1_000_000;

pub const ASK: Mode =
    Mode { cache_ms: 0, lease_ms: 0, credit: 0, has_final_cost: false, refunds: false };
pub const CACHE: Mode = Mode { cache_ms: 1000, ..ASK };
pub const LEASE: Mode = Mode { lease_ms: 1000, ..CACHE };
pub const CREDIT: Mode = Mode { credit: 5, ..CACHE };

#[derive(Clone)]
pub struct Arrival {
    pub at_us: u64,
    pub worker: usize,
    pub items: Vec<Rule>,
}

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Steady,
    /// All of each half second's requests come in its first tenth.
    Bursty,
    /// Ten times the rate, for the second tenth of the time.
    Flood,
}

#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub shape: Shape,
    pub per_second: u64,
    pub seconds: u64,
    pub workers: usize,
    /// Half of the requests go to the first worker, a quarter to the second, and so on.
    pub skewed: bool,
}

pub fn zone(bucket: &str, per_second: u32, mode: Mode) -> Rule {
    slow_zone(bucket, Rate { limit: per_second, window_ms: 1000 }, mode)
}

pub fn slow_zone(bucket: &str, rate: Rate, mode: Mode) -> Rule {
    let resource = Resource::new(bucket.as_bytes(), rate, 1);
    Rule { mode, ..Rule::zone(0, resource) }
}

pub fn costing(mut item: Rule, cost: u32) -> Rule {
    if let Ask::Tokens { resource, .. } = &mut item.ask {
        resource.tokens = cost;
    }
    item
}

/// It fails at a latency of 100 ms.
pub fn guard(cache_ms: u32) -> Rule {
    let settings = TrackerSettings { ttl_ms: 1, max_samples: 1, buffer_size: None, min_samples: 0 };
    let guard = Guard::new(Tracker::new(b"service", settings), 100);
    Rule { mode: Mode { cache_ms, ..ASK }, ..Rule::new(Name::Guard(0), Ask::Latency(guard)) }
}

impl Traffic {
    /// Random arrivals in the order of their times.
    pub fn arrivals(
        self,
        rng: &mut StdRng,
        mut items: impl FnMut(&mut StdRng) -> Vec<Rule>,
    ) -> Vec<Arrival> {
        let span_us = self.seconds * SECOND_US;
        let mut arrivals = Vec::new();
        for _ in 0..self.per_second * self.seconds {
            let even_us = rng.random_range(0..span_us);
            let at_us = match self.shape {
                Shape::Steady => even_us,
                Shape::Bursty => even_us - even_us % (SECOND_US / 2) * 9 / 10,
                Shape::Flood => (span_us + even_us) / 10,
            };
            let worker = match self.skewed {
                true => rng.random::<u64>().trailing_zeros() as usize % self.workers,
                false => rng.random_range(0..self.workers),
            };
            arrivals.push(Arrival { at_us, worker, items: items(rng) });
        }
        arrivals.sort_by_key(|arrival| arrival.at_us);
        arrivals
    }
}
