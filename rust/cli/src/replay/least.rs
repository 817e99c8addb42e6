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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Rate { window_ms: u32, burst: Option<u32> },
    Quota(Unit),
}

/// The earliest sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Ending {
    pub end_ms: u64,
    pub began_ms: u64,
    pub cost: u32,
    /// In the end.
    pub charged: u32,
}

pub struct Demand {
    pub shape: Shape,
    taken: i64,
    /// The requests in progress that cost nothing. Each holds a token, which does not refill.
    held: i64,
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

impl Demand {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            taken: 0,
            held: 0,
            steepest: Slope { rise: 0, run: 1 },
            hull: SmallVec::new(),
        }
    }

    /// Takes a request's cost. Times must not step back.
    pub fn begin(&mut self, asked: &Resource, now_ms: u64) {
        self.held += i64::from(asked.tokens == 0);
        let (now, cost) = (now_ms as i64, i64::from(asked.tokens));
        let needed = self.taken + if cost == 0 { self.held } else { cost };
        match self.shape {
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
        self.taken += cost;
    }

    /// Takes the end of a request that cost nothing, or whose `cost` has changed.
    pub fn end(&mut self, Ending { end_ms, began_ms, cost, charged }: Ending) {
        self.held -= i64::from(cost == 0);
        let more = i64::from(charged) - i64::from(cost);
        match self.shape {
            // Its period is over.
            Shape::Quota(_) if self.hull[0].0 * 1000 > began_ms as i64 => return,
            Shape::Quota(_) => {}
            Shape::Rate { .. } => self.extend((end_ms as i64, self.taken + more.min(0))),
        }
        self.taken += more;
    }

    /// `None` if no number will do, as when more requests came at one time than a burst allows.
    pub fn least(&self) -> Option<u32> {
        let Shape::Rate { window_ms, burst } = self.shape else {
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
    use std::time::Duration;

    use rand::prelude::*;
    use ratelimitly_engine::{Engine, Mode, Plan, RequestState, Rule, ScopeOptions};
    use ratelimitly_host::{Host, Memory, Moment};

    use super::*;

    /// A time, whether a request begins or else ends then, and which one.
    type Event = (u64, bool, usize);

    /// `costs` has each request's cost and final cost.
    fn admits_all(
        engine: &mut Engine,
        asked: Resource,
        events: &[Event],
        costs: &[(u32, u32)],
    ) -> bool {
        let (mut states, mut admits) = (vec![RequestState::default(); costs.len()], true);
        for &(ms, begins, index) in events {
            let (now, state, plan) = (
                Moment::BOOT + Duration::from_millis(ms),
                &mut states[index],
                &mut Plan::default(),
            );
            if begins {
                let mode = Mode { has_final_cost: true, refunds: true, ..Mode::default() };
                plan.push(Rule {
                    mode,
                    ..Rule::zone(0, Resource { tokens: costs[index].0, ..asked })
                });
                let check = engine.begin(plan, ScopeOptions::default(), state, now);
                admits &= engine.finish(check, state, now).unwrap().decision.refusal.is_none();
            } else {
                engine.complete(state, 0, |_| Some(costs[index].1), now);
            }
        }
        admits
    }

    #[test]
    fn the_engine_refuses_nothing_at_the_least_rate_and_something_below_it() {
        let rng = &mut StdRng::seed_from_u64(1);
        for _ in 0..1000 {
            let window_ms = *[1000, 60_000].choose(rng).unwrap();
            let burst = *[None, None, Some(0), Some(9)].choose(rng).unwrap();
            let cost = *[0, 1, 3].choose(rng).unwrap();
            let (mut events, mut costs, mut now_ms) = (Vec::new(), Vec::new(), 1);
            for index in 0..rng.random_range(1..30) {
                let mut pause = || {
                    [0, 1, 7, 90, 700, 5000, 70_000].choose(rng).unwrap() * rng.random_range(1..4)
                };
                now_ms += pause();
                events.extend([(now_ms, true, index), (now_ms + 1 + pause(), false, index)]);
                costs.push((cost, *[0, 1, 5].choose(rng).unwrap()));
            }
            events.sort_unstable();

            let mut demand = Demand::new(Shape::Rate { window_ms, burst });
            for &(ms, begins, index) in &events {
                match begins {
                    true => demand.begin(&Resource::new(b"", Rate::default(), cost), ms),
                    false => demand.end(Ending {
                        end_ms: ms,
                        began_ms: 0,
                        cost,
                        charged: costs[index].1,
                    }),
                }
            }
            let is_enough = |limit| {
                let rate = Rate { limit, window_ms };
                let rate = burst.map_or(Some(rate), |burst| rate.with_burst(burst)).unwrap();
                let host = Host::join(&Memory::new(Memory::MIN_SIZE, 1).unwrap());
                admits_all(
                    &mut Engine::embedded(host.into()),
                    Resource::new(b"", rate, 0),
                    &events,
                    &costs,
                )
            };
            match demand.least() {
                Some(least) => {
                    assert!(is_enough(least) && !is_enough(least - 1), "{events:?} {costs:?}")
                }
                None => assert!(!is_enough(u32::MAX), "{events:?} {costs:?}"),
            }
        }
    }
}
