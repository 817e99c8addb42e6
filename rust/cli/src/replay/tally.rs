//! What has become of the requests so far, for each zone and each of its clients.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};

use foldhash::HashMap;
use indexmap::IndexMap;
use ratelimitly_config::{Config, Scope, Unusable, Variables};
use ratelimitly_engine::{Ask, Item};
use ratelimitly_proto::Id;

use super::least::{Demand, Ending, Shape};
use super::log::Request;

const MOST_STEPS: u64 = 200;
/// Each is a multiple of the one before, and later ones double.
const STEPS_S: [u64; 10] = [1, 5, 10, 30, 60, 300, 600, 3600, 21_600, 86_400];

pub struct Tally<'a> {
    config: &'a Config,
    pub requests: u64,
    pub refused: u64,
    /// Those that came too long after their start, and were decided at a later time.
    pub late: u64,
    /// Of those, the ones whose lines are out of order.
    pub misplaced: u64,
    /// The final costs that the log lacks, because it has their requests as refused.
    pub estimated: u64,
    pub has_whole_seconds: bool,
    pub first_ms: u64,
    pub now_ms: u64,
    /// The seconds that each entry of a zone's `refusals` covers.
    pub step_s: u64,
    /// By their index in the configuration.
    pub zones: IndexMap<usize, ZoneTally, foldhash::fast::RandomState>,
    /// The status of a request that was over its limit when the log was written.
    limited: u16,
    /// Each with its zone and its client.
    endings: BinaryHeap<Reverse<(Ending, usize, [u8; 16])>>,
}

#[derive(Default)]
pub struct ZoneTally {
    pub clients: HashMap<Id, Client>,
    /// By the second at which each step starts.
    pub refusals: BTreeMap<u64, u64>,
    pub unusable: u64,
    pub first_unusable: Option<String>,
    /// How many final costs the log has given, and their sum.
    known_costs: (f64, f64),
    /// The part of a token that the estimates so far have rounded away.
    rounded_away: f64,
    /// The numbers of the latest request that it has counted, and refused. A scope may name it twice.
    counted: [u64; 2],
}

pub struct Client {
    pub bucket: Box<[u8]>,
    pub requests: u64,
    pub refused: u64,
    pub demand: Demand,
}

impl<'a> Tally<'a> {
    pub fn new(config: &'a Config, scope: &Scope) -> Self {
        Self {
            config,
            requests: 0,
            refused: 0,
            late: 0,
            misplaced: 0,
            estimated: 0,
            has_whole_seconds: false,
            first_ms: 0,
            now_ms: 0,
            step_s: 1,
            zones: scope.zones.iter().map(|&zone| (zone, ZoneTally::default())).collect(),
            limited: scope.status.limited,
            endings: BinaryHeap::new(),
        }
    }

    /// Returns the time at which the request is decided, which never steps back.
    pub fn begin(&mut self, request: &Request) -> u64 {
        self.late += u64::from(request.time.unix_ms + 1000 < self.now_ms);
        self.misplaced += u64::from(request.end_ms() + 1000 < self.now_ms);
        self.has_whole_seconds |= request.time.is_whole;
        self.now_ms = self.now_ms.max(request.time.unix_ms);
        if self.requests == 0 {
            self.first_ms = self.now_ms;
        }
        self.requests += 1;
        while self.now_ms - self.first_ms > MOST_STEPS * self.step_s * 1000 {
            self.widen_steps();
        }
        while let Some(next) = self.endings.peek_mut().filter(|it| it.0.0.end_ms <= self.now_ms) {
            let (ending, zone, client) = PeekMut::pop(next).0;
            self.zones[&zone].clients.entry(Id(client)).and_modify(|it| it.demand.end(ending));
        }
        self.now_ms
    }

    /// A request that was refused then has none of its own, and gets the mean of those so far.
    pub fn final_cost(
        &mut self,
        zone: usize,
        request: &Request,
        logged: Result<Option<u32>, Unusable>,
    ) -> Option<u32> {
        self.config.zones[zone].final_cost.as_ref()?;
        let tally = &mut self.zones[&zone];
        let (count, sum) = &mut tally.known_costs;
        if request.status == self.limited && *count > 0.0 && matches!(logged, Ok(None | Some(0))) {
            let estimate = *sum / *count + tally.rounded_away;
            (tally.rounded_away, self.estimated) = (estimate.fract(), self.estimated + 1);
            return Some(estimate as u32);
        }
        let cost = logged.map_err(|why| tally.note_unusable(|| why.to_string())).ok()??;
        tally.known_costs = (tally.known_costs.0 + 1.0, tally.known_costs.1 + f64::from(cost));
        Some(cost)
    }

    /// Takes what the current request has asked of a zone, and its end with any final cost.
    pub fn count(
        &mut self,
        index: usize,
        item: &Item,
        (end_ms, final_cost): (u64, Option<u32>),
        values: impl Variables,
    ) {
        if let Ask::Unusable { why, .. } = &item.ask {
            return self.zones[&index].note_unusable(|| why.clone());
        }
        let Some(resource) = item.resource() else { return };
        let (zone, tally) = (&self.config.zones[index], &mut self.zones[&index]);
        let client = tally.clients.entry(resource.id).or_insert_with(|| {
            let mut bucket = Vec::new();
            zone.spell(self.config, values, &mut bucket);
            Client {
                bucket: bucket.into(),
                requests: 0,
                refused: 0,
                demand: Demand::new(Shape::of(zone, item)),
            }
        });
        client.demand.begin(&resource, self.now_ms);
        let (cost, final_cost) = (resource.tokens, final_cost.unwrap_or(resource.tokens));
        let charged = if zone.mode.refunds { final_cost } else { final_cost.max(cost) };
        if cost == 0 || charged != cost {
            let ending = Ending { end_ms, began_ms: self.now_ms, cost, charged };
            self.endings.push(Reverse((ending, index, resource.id.0)));
        }

        let mut is_first = |kind: usize| {
            std::mem::replace(&mut tally.counted[kind], self.requests) != self.requests
        };
        client.requests += u64::from(is_first(0));
        if item.state().is_denied() && is_first(1) {
            client.refused += 1;
            *tally.refusals.entry(self.now_ms / 1000 / self.step_s * self.step_s).or_default() += 1;
        }
    }

    pub fn end(&mut self, is_refused: bool) {
        self.refused += u64::from(is_refused);
    }

    fn widen_steps(&mut self) {
        self.step_s =
            STEPS_S.into_iter().find(|&step| step > self.step_s).unwrap_or(2 * self.step_s);
        for zone in self.zones.values_mut() {
            for (second, count) in std::mem::take(&mut zone.refusals) {
                *zone.refusals.entry(second / self.step_s * self.step_s).or_default() += count;
            }
        }
    }
}

impl ZoneTally {
    fn note_unusable(&mut self, why: impl FnOnce() -> String) {
        self.unusable += 1;
        self.first_unusable.get_or_insert_with(why);
    }
}
