//! A server whose rule of refill can be chosen, because the hosted one is not published.

use std::collections::{BTreeMap, VecDeque};

use ratelimitly_proto::{Guard, Id, Rate, Request, Response};

#[derive(Clone, Copy, Debug)]
pub enum Refill {
    Continuous,
    FixedWindow,
    SlidingWindow,
}

pub const REFILLS: [Refill; 3] = [Refill::Continuous, Refill::FixedWindow, Refill::SlidingWindow];

pub struct Server {
    refill: Refill,
    buckets: BTreeMap<Id, Bucket>,
    /// Every token that it has ever granted, restarts included.
    pub granted: BTreeMap<Id, u64>,
    pub latency_ms: u32,
}

#[derive(Default)]
struct Bucket {
    used: f64,
    updated_us: u64,
    charges: VecDeque<(u64, f64)>,
}

impl Server {
    pub fn new(refill: Refill) -> Self {
        Self { refill, buckets: BTreeMap::new(), granted: BTreeMap::new(), latency_ms: 1 }
    }

    pub fn restart(&mut self) {
        self.buckets.clear();
    }

    /// Charges every resource or none.
    pub fn decide(&mut self, request: &Request, now_us: u64) -> Response {
        let resources = &request.blocks.resources;
        let answer = |guard: &Guard| Guard { latency_ms: self.latency_ms, ..*guard };
        let guards: Vec<_> = request.blocks.guards.iter().map(answer).collect();

        let mut deficits = Vec::new();
        for (index, resource) in resources.iter().enumerate() {
            let bucket = self.buckets.entry(resource.id).or_default();
            bucket.advance(self.refill, resource.rate, now_us);
            let same = resources[..=index].iter().filter(|other| other.id == resource.id);
            let wanted: u32 = same.map(|other| other.tokens).sum();
            let missing = (bucket.used.ceil() as u32 + wanted).saturating_sub(resource.rate.limit);
            deficits.push(missing.min(resource.tokens));
        }
        if guards.iter().all(Guard::passes) && deficits.iter().all(|&deficit| deficit == 0) {
            for resource in resources {
                let bucket = self.buckets.entry(resource.id).or_default();
                bucket.used += f64::from(resource.tokens);
                bucket.charges.push_back((now_us, resource.tokens.into()));
                *self.granted.entry(resource.id).or_default() += u64::from(resource.tokens);
            }
        }
        let usages = resources.iter().zip(deficits).map(|(resource, deficit)| {
            resource.answer(self.buckets[&resource.id].used.ceil() as u32, deficit)
        });
        Response::new(guards, usages.collect())
    }
}

impl Bucket {
    fn advance(&mut self, refill: Refill, rate: Rate, now_us: u64) {
        let window_us = u64::from(rate.window_ms) * 1000;
        match refill {
            Refill::Continuous => {
                let windows = (now_us - self.updated_us) as f64 / window_us as f64;
                self.used = (self.used - windows * f64::from(rate.limit)).max(0.0);
            }
            Refill::FixedWindow if now_us / window_us > self.updated_us / window_us => {
                self.used = 0.0
            }
            Refill::FixedWindow => {}
            Refill::SlidingWindow => {
                while let Some(&(at_us, tokens)) = self.charges.front()
                    && at_us + window_us <= now_us
                {
                    self.used -= tokens;
                    self.charges.pop_front();
                }
            }
        }
        self.updated_us = now_us;
    }
}
