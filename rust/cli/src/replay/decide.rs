//! The front end that gives a log's requests to the engine, as `embedded` would have met them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use indexmap::IndexSet;
use jiff::Timestamp;
use ratelimitly_config::{Config, Renderer, Scope, Scratch, Variables};
use ratelimitly_engine::{Engine, Name, Plan, RequestState, ScopeOptions};
use ratelimitly_host::{Host, Memory, Moment};

use super::log::Request;
use super::tally::Tally;
use super::values::zones_of;

/// For four million buckets that are in use at once. Only the pages in use are resident.
const MEMORY: usize = 256 << 20;

pub struct Decider<'a> {
    config: &'a Config,
    scope: Scope,
    /// For each of the configuration's variables, which of a request's values it is.
    places: Vec<usize>,
    engine: Engine,
    /// By their end and their number: the requests that have yet to pay their zones' final costs.
    running: BTreeMap<(u64, u64), (RequestState, FinalCosts)>,
    tally: Tally<'a>,
    plan: Plan,
    state: RequestState,
    scratch: Scratch,
}

type FinalCosts = Vec<(usize, u32)>;

#[derive(Clone, Copy)]
struct Values<'a> {
    request: &'a Request,
    places: &'a [usize],
    now_ms: u64,
}

impl<'a> Decider<'a> {
    /// A request has a value for each of `slots`.
    pub fn new(config: &'a Config, scope: &Scope, slots: &IndexSet<usize>) -> Result<Self> {
        let place = |slot| slots.get_index_of(&slot).unwrap_or(usize::MAX);
        let host = Host::for_replay(&Memory::new(MEMORY, rand::random())?);
        Ok(Self {
            config,
            scope: zones_of(scope),
            places: (0..config.variables.len()).map(place).collect(),
            engine: Engine::embedded(host.into()),
            running: BTreeMap::new(),
            tally: Tally::new(config, scope),
            plan: Plan::default(),
            state: RequestState::default(),
            scratch: Scratch::default(),
        })
    }

    pub fn decide(&mut self, request: &Request) {
        let now_ms = self.tally.begin(request);
        let end_ms = now_ms + u64::from(request.lasts_ms);
        self.complete_until(now_ms);
        let Self { config, scope, places, engine, plan, state, scratch, tally, .. } = self;
        let values = Values { request, places, now_ms };
        let mut renderer = Renderer { config, variables: values, scratch };
        renderer.plan(scope, plan);
        let options = ScopeOptions { enforce: true, fail: config.fail, ..ScopeOptions::default() };
        state.clear();
        let check = engine.begin(plan, options, state, moment(now_ms));
        let finished = engine.finish(check, state, moment(now_ms)).expect("it has just begun");

        let mut final_costs = FinalCosts::new();
        for item in finished.plan.items() {
            let Name::Zone(zone) = item.name else { continue };
            let final_cost =
                tally.final_cost(zone, request, renderer.final_cost(&config.zones[zone]));
            final_costs.extend(final_cost.map(|cost| (zone, cost)));
            tally.count(zone, item, (end_ms, final_cost), values);
        }
        tally.end(finished.decision.refusal.is_some());
        if state.zones_to_charge().is_some() {
            self.running.insert((end_ms, tally.requests), (state.clone(), final_costs));
        }
    }

    pub fn into_tally(self) -> Tally<'a> {
        self.tally
    }

    fn complete_until(&mut self, now_ms: u64) {
        while let Some(first) = self.running.first_entry().filter(|it| it.key().0 <= now_ms) {
            let ((end_ms, _), (mut state, costs)) = first.remove_entry();
            let cost = |zone| costs.iter().find(|it| it.0 == zone).map(|it| it.1);
            self.engine.complete(&mut state, 0, cost, moment(end_ms));
        }
    }
}

impl Variables for Values<'_> {
    fn append(&mut self, slot: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.request.value(self.places[slot]));
    }

    fn now(&self) -> Timestamp {
        Timestamp::from_millisecond(self.now_ms as i64).unwrap_or_default()
    }
}

fn moment(unix_ms: u64) -> Moment {
    Moment::BOOT + Duration::from_millis(unix_ms)
}
