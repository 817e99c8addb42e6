//! The least limit at which a client would have met no refusal, in one pass over its requests.
//!
//! Draw the tokens that a client has taken against time. A bucket refuses none of them if, between
//! any two requests, that line rises by no more than the bucket's size and its refill. So the least rate is
//! the steepest slope from an earlier point to a later one, with the later moved to allow for the size.
//! Only the points on the lower convex hull can give that slope, and few of those are steep enough to matter.

use ratelimitly_config::{Limit, Unit, Zone};
use ratelimitly_engine::Item;
use ratelimitly_proto::{Rate, Resource};
use smallvec::SmallVec;

/// What stays as the zone has it, while its number changes.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Rate { window_ms: u32, burst: Option<u32> },
    Quota(Unit),
}

pub struct Demand {
    taken: i64,
    /// For a quota, the tokens of its dearest period, over 1.
    steepest: Slope,
    /// Times, each with what was taken before it. For a quota, only the start of its period.
    hull: SmallVec<[Point; 2]>,
}

type Point = (i64, i64);

/// Tokens over milliseconds. With no `run` it is endless.
#[derive(Clone, Copy)]
struct Slope {
    rise: i64,
    run: i64,
}

impl Shape {
    pub fn of(zone: &Zone, item: &Item) -> Self {
        let rate = item.written_rate.or(item.resource().map(|it| it.rate)).unwrap_or_default();
        match &zone.limit {
            Limit::Rate(_) => Self::Rate { window_ms: rate.window_ms, burst: zone.burst },
            Limit::Quota(quota) => Self::Quota(quota.unit),
        }
    }

    /// With this number, as a configuration has it.
    pub fn spell(self, limit: u32) -> String {
        match self {
            Self::Rate { window_ms, .. } => Rate { limit, window_ms }.to_string(),
            Self::Quota(unit) => format!("{limit}/{}", unit.name()),
        }
    }
}

impl Default for Demand {
    fn default() -> Self {
        Self { taken: 0, steepest: Slope { rise: 0, run: 1 }, hull: SmallVec::new() }
    }
}

impl Demand {
    /// Takes a request's cost. One that costs nothing holds a token meanwhile. Times must not step back.
    pub fn add(&mut self, shape: Shape, asked: &Resource, now_ms: u64) {
        let (now, needed) = (now_ms as i64, self.taken + i64::from(asked.tokens.max(1)));
        match shape {
            Shape::Rate { window_ms, burst: None } => {
                self.reach(now, (now + i64::from(window_ms), needed))
            }
            Shape::Rate { burst: Some(burst), .. } => {
                self.reach(now, (now, needed - i64::from(burst) - 1))
            }
            Shape::Quota(_) => {
                let start = asked.periods().map_or(0, |periods| periods.current().start_s.into());
                if self.hull.first().is_none_or(|first| first.0 != start) {
                    self.hull = SmallVec::from_slice(&[(start, self.taken)]);
                }
                self.steepest.rise = self.steepest.rise.max(needed - self.hull[0].1);
            }
        }
        self.taken = needed;
    }

    /// Takes more for a request that ends `now_ms`, or gives some back. A quota's period must still be its own.
    pub fn change(&mut self, shape: Shape, tokens: i64, began_ms: u64, now_ms: u64) {
        match shape {
            Shape::Quota(_) if self.hull[0].0 * 1000 > began_ms as i64 => {}
            Shape::Quota(_) => self.taken += tokens,
            Shape::Rate { .. } => {
                self.extend((now_ms as i64, self.taken + tokens.min(0)));
                self.taken += tokens;
            }
        }
    }

    /// `None` if no number will do, as when more requests came at one time than a burst allows.
    pub fn least(&self, shape: Shape) -> Option<u32> {
        let Shape::Rate { window_ms, burst } = shape else {
            return self.steepest.rise.try_into().ok();
        };
        let is_enough = |limit| {
            let rate = Rate { limit, window_ms };
            burst.map_or(Some(rate), |burst| rate.with_burst(burst)).is_some_and(|bucket| {
                !self
                    .steepest
                    .exceeds(Slope { rise: bucket.limit.into(), run: bucket.window_ms.into() })
            })
        };
        let too_little = (0..u32::BITS).rev().fold(0, |known, bit| {
            if is_enough(known | 1 << bit) { known } else { known | 1 << bit }
        });
        too_little.checked_add(1)
    }

    /// Adds the point of a request that comes `now`, and finds the steepest slope to `target`.
    fn reach(&mut self, now: i64, target: Point) {
        self.extend((now, self.taken));
        let hull = &mut self.hull;
        loop {
            let slope = Slope::between(hull[0], target);
            if slope.exceeds(self.steepest) {
                self.steepest = slope;
            }
            match hull[..] {
                [first, next, ..] if !Slope::between(first, next).exceeds(self.steepest) => {
                    hull.remove(0)
                }
                _ => return,
            };
        }
    }

    /// Keeps the hull convex.
    fn extend(&mut self, point: Point) {
        let hull = &mut self.hull;
        let same_time = hull.last().copied().filter(|last| last.0 == point.0);
        hull.truncate(hull.len() - usize::from(same_time.is_some()));
        let point = same_time.map_or(point, |other| point.min(other));
        while let [.., before, last] = hull[..]
            && !Slope::between(last, point).exceeds(Slope::between(before, last))
        {
            hull.pop();
        }
        hull.push(point);
    }
}

impl Slope {
    fn between(from: Point, to: Point) -> Self {
        Self { rise: to.1 - from.1, run: to.0 - from.0 }
    }

    fn exceeds(self, other: Self) -> bool {
        i128::from(self.rise) * i128::from(other.run)
            > i128::from(other.rise) * i128::from(self.run)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use ratelimitly_store::Bucket;

    use super::*;

    #[test]
    fn a_real_bucket_refuses_nothing_at_the_least_rate_and_something_below_it() {
        let rng = &mut StdRng::seed_from_u64(1);
        for _ in 0..3000 {
            let (window_ms, burst) = (
                *[1000, 60_000].choose(rng).unwrap(),
                *[None, Some(0), Some(9)].choose(rng).unwrap(),
            );
            let (shape, mut demand, mut now_ms) =
                (Shape::Rate { window_ms, burst }, Demand::default(), 1);
            // Each is a request's cost, or else what a final cost adds.
            let mut events = Vec::new();
            for index in 0..rng.random_range(1..40) {
                now_ms +=
                    [0, 1, 7, 90, 700, 5000, 70_000].choose(rng).unwrap() * rng.random_range(1..4);
                let (is_request, tokens) = match index == 0 || rng.random_bool(0.7) {
                    true => (true, *[1, 1, 3].choose(rng).unwrap()),
                    false => (false, *[-3, -1, 5].choose(rng).unwrap()),
                };
                match is_request {
                    true => demand.add(
                        shape,
                        &Resource::new(b"", Rate::default(), tokens as u32),
                        now_ms,
                    ),
                    false => demand.change(shape, tokens, 0, now_ms),
                }
                events.push((now_ms, is_request, tokens));
            }
            let admits_all = |limit| {
                let rate = Rate { limit, window_ms };
                let rate = burst.map_or(Some(rate), |burst| rate.with_burst(burst));
                let Some(mut bucket) = Bucket::new(rate.unwrap(), 0, 1) else { return false };
                events.iter().all(|&(now_ms, is_request, tokens)| {
                    let (found, size) = (bucket.refilled(now_ms), tokens.unsigned_abs() as u32);
                    bucket = if tokens < 0 { found.give_back(size) } else { found.spend(size) };
                    !is_request || found.deficit(size) == 0
                })
            };
            match demand.least(shape) {
                Some(least) => assert!(admits_all(least) && !admits_all(least - 1), "{events:?}"),
                None => assert!(!admits_all(u32::MAX), "{events:?}"),
            }
        }
    }
}
