//! Gradual shedding: the host admits as much as a backend can serve within a guard's threshold.
//!
//! A plan goes through [`Shedder::admit`] before anything else is asked, and through
//! [`Shedder::probe`] once the servers have answered. [`Shedder::leave`] takes a request's latency.

mod ceiling;
mod gate;
mod latencies;
mod limit;
mod probes;
mod running;
mod tenants;
mod visit;

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::quality::FixedState;
use ratelimitly_host::{Host, Key, Locked, Moment, Table};
use ratelimitly_proto::{Guard, TrackerSettings};
use smallvec::SmallVec;

use self::gate::Gate;
use self::running::Time;
use self::tenants::Tenants;
use self::visit::tenant_key;
pub use self::visit::{Timing, Visit};
use crate::item::{By, Item, State};
use crate::plan::Plan;
use crate::rule::{Ask, Gradual};

/// A threshold can be a template, and each of a tracker's gates is a step for all of its requests.
const MOST_GATES_OF_A_TRACKER: usize = 16;
/// A shed request is told to wait from one second up to so many.
const LONGEST_WAIT_S: f32 = 3.0;

pub(crate) struct Shedder {
    gates: Table<Gate>,
    tenants: Tenants,
}

/// What [`Shedder::admit`] has done for one check.
#[derive(Default)]
pub(crate) struct Admission {
    pub visit: Visit,
    /// The servers' previous answer to one of its guards was that it fails.
    was_failing: bool,
    is_probe: bool,
}

/// Of one guard, over all of its trackers and thresholds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub in_progress: u32,
    /// The lowest, if any is in force.
    pub limit: Option<u32>,
}

impl Shedder {
    pub fn new(host: &Host) -> Self {
        let (gates, tenants) = host.memory().shedding_tables();
        Self { gates, tenants: Tenants(tenants) }
    }

    /// Whether it has a say in the plan.
    pub fn concerns(plan: &Plan) -> bool {
        !plan.reports_to.is_empty() || plan.items.iter().any(|item| item.gradual.is_some())
    }

    /// Denies each guard that is at its limit. Unless that `stops` the request, it is counted from now,
    /// or a crowd would pass while the servers were asked. `earlier` is what its other scopes have counted.
    pub fn admit(
        &self,
        host: &Host,
        plan: &mut Plan,
        earlier: &Visit,
        stops: bool,
        now: Moment,
    ) -> Admission {
        let (memory, time) = (&mut host.lock(now), time(host, now));
        let mut admission = Admission::default();
        for item in plan.items.iter_mut().filter(|item| item.state() == State::Open) {
            let Some((guard, gradual)) = gradual_guard(item) else { continue };
            let index = self.gate(memory, &guard, gradual.name, now);
            admission.was_failing |= self.gates.get(memory, index).probes.is_failing();
            let is_counted = earlier.trackers.contains(&guard.tracker.id.0);
            if !self.has_room(memory, index, tenant_of(&guard, gradual), is_counted, time) {
                self.refuse(memory, index, item, By::Host, now);
            }
        }
        if plan.enforced().any(|item| item.state().is_denied()) {
            plan.close(State::Skipped);
            if stops {
                return admission;
            }
        }
        let Visit { trackers, tenants, .. } = &mut admission.visit;
        for tracker in &plan.reports_to {
            self.each_gate(memory, tracker.0, |gate| gate.running.enter(time));
            trackers.push(tracker.0);
        }
        for (guard, gradual) in plan.items.iter().filter_map(gradual_guard) {
            let is_new = |key: &Key| !tenants.contains(key) && !earlier.tenants.contains(key);
            if let Some(key) = tenant_of(&guard, gradual).filter(is_new) {
                let threshold = Duration::from_millis(guard.threshold_ms.into());
                self.tenants.enter(memory, key, threshold, time);
                tenants.push(key);
            }
        }
        admission
    }

    /// Learns what the servers have said of the guards. Returns whether the request is to pass those
    /// that failed, as a probe. Its other items are then open again, since nothing was charged.
    pub fn probe(
        &self,
        host: &Host,
        plan: &mut Plan,
        admission: &mut Admission,
        now: Moment,
    ) -> bool {
        let has_failed = |item: &Item| item.gradual.is_some() && item.fails_at_the_servers();
        if !(admission.was_failing || plan.items.iter().any(has_failed)) || admission.is_probe {
            return false;
        }
        let memory = &mut host.lock(now);
        let mut is_probe = plan.items.iter().any(has_failed)
            && plan.enforced().all(|item| !item.state().is_denied() || has_failed(item));
        for item in plan.items.iter_mut().filter(|item| item.latency().is_some()) {
            let Some((guard, gradual)) = gradual_guard(item) else { continue };
            let index = self.gate(memory, &guard, gradual.name, now);
            let gate = self.gates.get_mut(memory, index);
            if !has_failed(item) {
                gate.probes.note_pass();
                continue;
            }
            gate.probes.note_failure(now);
            let is_gradual = gate.has_reports() || !gradual.needs_reports;
            is_probe &= is_gradual;
            is_probe &= gate.probes.is_due(plan.reports_to.contains(&guard.tracker.id), now);
            if is_gradual {
                self.refuse(memory, index, item, By::Server, now);
            }
        }
        if is_probe {
            self.each_failed_gate(memory, plan, |gate| {
                gate.probes.note_sent(gate.threshold(), now)
            });
            plan.items.iter_mut().for_each(Item::reopen_for_a_probe);
        }
        admission.is_probe = is_probe;
        is_probe
    }

    /// For a request that is refused after all. If it was to be a probe, another may be.
    pub fn withdraw(&self, host: &Host, plan: &Plan, admission: &Admission, now: Moment) {
        let Admission { visit, is_probe, .. } = admission;
        if visit.is_empty() && !is_probe {
            return;
        }
        let (memory, time) = (&mut host.lock(now), time(host, now));
        visit
            .trackers
            .iter()
            .for_each(|&key| self.each_gate(memory, key, |gate| gate.withdraw(time)));
        visit.tenants.iter().for_each(|&key| self.tenants.leave(memory, key, now, false, time));
        if *is_probe {
            self.each_failed_gate(memory, plan, |gate| {
                gate.probes.note_end(now, gate.threshold(), now)
            });
        }
    }

    pub fn leave(
        &self,
        host: &Host,
        visit: &Visit,
        settings: TrackerSettings,
        timing: &Timing,
        now: Moment,
    ) {
        if visit.is_empty() {
            return;
        }
        let (memory, time) = (&mut host.lock(now), time(host, now));
        for &key in &visit.trackers {
            self.each_gate(memory, key, |gate| gate.leave(timing, settings, time));
        }
        for &key in &visit.tenants {
            self.tenants.leave(memory, key, now - timing.age, timing.is_cut_short, time);
        }
    }

    pub fn load(&self, host: &Host, name: u64, now: Moment) -> Load {
        let (memory, time) = (&host.lock(now), time(host, now));
        let gates = (0..self.gates.len(memory)).map(|index| self.gates.get(memory, index));
        gates.filter(|gate| gate.name == name).fold(Load::default(), |load, gate| Load {
            in_progress: load.in_progress + gate.running.count(time),
            limit: load.limit.into_iter().chain(gate.limit.get(now)).min(),
        })
    }

    /// A tenant may go past the limit by as many as the busiest one has more in progress than it has.
    /// The busiest then gets no place until the count is below the limit again.
    fn has_room(
        &self,
        memory: &mut Locked,
        index: usize,
        tenant: Option<Key>,
        is_counted: bool,
        time: Time,
    ) -> bool {
        let gate = self.gates.get(memory, index);
        let Some(limit) = gate.limit.get(time.now) else { return true };
        let (count, busiest) =
            (gate.running.count(time).saturating_sub(is_counted.into()), gate.busiest);
        let lead = tenant.map_or(0, |key| {
            let [own, most] = [key, busiest].map(|key| self.tenants.count(memory, key, time));
            if own > most {
                self.gates.get_mut(memory, index).busiest = key;
            }
            // One more, for the request that the busiest is being refused.
            if own > most || key == busiest { 0 } else { most + 1 - own }
        });
        count < limit.saturating_add(lead.min(limit.max(2))) || {
            let gate = self.gates.get_mut(memory, index);
            gate.limit.take_trial(gate.threshold(), time.now)
        }
    }

    fn refuse(&self, memory: &mut Locked, index: usize, item: &mut Item, by: By, now: Moment) {
        let gate = self.gates.get_mut(memory, index);
        gate.limit.note_refusal(gate.threshold(), now);
        let wait_s = 1 + (chance(now) * LONGEST_WAIT_S) as u32;
        item.set_state(State::Denied { by: item.state().decided_by().unwrap_or(by), wait_s });
    }

    /// Finds a guard's gate, or makes it in place of one that has long been unused.
    fn gate(&self, memory: &mut Locked, guard: &Guard, name: u64, now: Moment) -> usize {
        let (gates, tracker) = (&self.gates, guard.tracker.id.0);
        let siblings = |memory| gates.find_all(memory, tracker);
        let found = siblings(memory).find(|&index| gates.get(memory, index).is_for(guard, name));
        if let Some(index) = found {
            if now - gates.get(memory, index).used_at > Duration::from_secs(1) {
                gates.get_mut(memory, index).used_at = now;
            }
            return index;
        }
        let unused = match siblings(memory).count() < MOST_GATES_OF_A_TRACKER {
            true => {
                gates.least_used(memory, tracker, |gate| gate.used_at.as_ms() as f64).map(|it| it.0)
            }
            false => siblings(memory).min_by_key(|&index| gates.get(memory, index).used_at),
        };
        unused.inspect(|&index| gates.remove(memory, index));
        gates.push(memory, Gate::new(guard, name, now));
        gates.len(memory) - 1
    }

    fn each_gate(&self, memory: &mut Locked, tracker: Key, change: impl Fn(&mut Gate)) {
        let indexes: SmallVec<[usize; 4]> = self.gates.find_all(memory, tracker).collect();
        indexes.into_iter().for_each(|index| change(self.gates.get_mut(memory, index)));
    }

    fn each_failed_gate(&self, memory: &mut Locked, plan: &Plan, change: impl Fn(&mut Gate)) {
        let failed = plan.items.iter().filter(|item| item.fails_at_the_servers());
        for (guard, gradual) in failed.filter_map(gradual_guard) {
            self.each_gate(memory, guard.tracker.id.0, |gate| {
                if gate.is_for(&guard, gradual.name) {
                    change(gate)
                }
            });
        }
    }
}

fn gradual_guard(item: &Item) -> Option<(Guard, Gradual)> {
    match item.ask {
        Ask::Latency(guard) => Some((guard, item.gradual?)),
        _ => None,
    }
}

fn tenant_of(guard: &Guard, gradual: Gradual) -> Option<Key> {
    Some(tenant_key(guard.tracker.id.0, gradual.tenant?))
}

fn time(host: &Host, now: Moment) -> Time {
    Time { now, kills: host.kills() }
}

/// How long a guard waits for news of its backend: a second, unless a request may well take longer.
fn patience(threshold: Duration) -> Duration {
    (running::OLD * threshold).max(Duration::from_secs(1))
}

/// From 0 up to 1. The engine's only source of chance is its clock.
fn chance(now: Moment) -> f32 {
    (FixedState::default().hash_one(now - Moment::LONG_AGO) >> 40) as f32 / (1 << 24) as f32
}
