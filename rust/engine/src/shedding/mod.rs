//! Gradual shedding: the host admits as much as a backend can serve within a guard's threshold.
//!
//! A plan goes through [`Shedder::admit`] before anything else is asked, and through
//! [`Shedder::probe`] once the servers have answered. [`Shedder::leave`] takes a request's latency.

mod ceiling;
mod gate;
mod gates;
mod latencies;
mod limit;
mod probes;
mod running;
mod tenants;
mod visit;

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::quality::FixedState;
use ratelimitly_host::{Host, Key, Locked, Moment};
use ratelimitly_proto::{Guard, TrackerSettings};

use self::gate::Gate;
use self::gates::Gates;
pub use self::gates::Load;
use self::running::Time;
use self::tenants::Tenants;
use self::visit::tenant_key;
pub use self::visit::{Timing, Visit};
use crate::item::{By, Item, State};
use crate::plan::Plan;
use crate::rule::{Ask, Gradual};

/// A shed request is told to wait from one second up to so many.
const LONGEST_WAIT_S: f32 = 3.0;

pub(crate) struct Shedder {
    gates: Gates,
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

impl Shedder {
    pub fn new(host: &Host) -> Self {
        let (gates, tenants) = host.memory().shedding_tables();
        Self { gates: Gates(gates), tenants: Tenants(tenants) }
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
            let index = self.gates.find(memory, &guard, gradual.name, now);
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
            self.gates.change_all(memory, tracker.0, |gate| gate.running.enter(time));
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
            let index = self.gates.find(memory, &guard, gradual.name, now);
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
        for &key in &visit.trackers {
            self.gates.change_all(memory, key, |gate| gate.withdraw(time));
        }
        for &key in &visit.tenants {
            self.tenants.leave(memory, key, now, false, time);
        }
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
            self.gates.change_all(memory, key, |gate| gate.leave(timing, settings, time));
        }
        for &key in &visit.tenants {
            self.tenants.leave(memory, key, now - timing.age, timing.is_cut_short, time);
        }
    }

    pub fn load(&self, host: &Host, name: u64, now: Moment) -> Load {
        self.gates.load(&host.lock(now), name, time(host, now))
    }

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
        let count = gate.running.count(time).saturating_sub(is_counted.into());
        let counts = |key| [key, gate.busiest.key].map(|key| self.tenants.count(memory, key, time));
        let tenant = tenant.map(|key| (key, counts(key)));

        let gate = self.gates.get_mut(memory, index);
        let lead = tenant.map_or(0, |(key, counts)| gate.busiest.lead(key, counts, limit));
        let has_room = count < limit + lead || gate.limit.take_trial(gate.threshold(), time.now);
        if let Some((key, _)) = tenant.filter(|_| !has_room) {
            gate.busiest.note_refusal(key);
        }
        has_room
    }

    fn refuse(&self, memory: &mut Locked, index: usize, item: &mut Item, by: By, now: Moment) {
        let gate = self.gates.get_mut(memory, index);
        gate.limit.note_refusal(gate.threshold(), now);
        let wait_s = 1 + (chance(now) * LONGEST_WAIT_S) as u32;
        item.set_state(State::Denied { by: item.state().decided_by().unwrap_or(by), wait_s });
    }

    fn each_failed_gate(&self, memory: &mut Locked, plan: &Plan, change: impl Fn(&mut Gate)) {
        let failed = plan.items.iter().filter(|item| item.fails_at_the_servers());
        for (guard, gradual) in failed.filter_map(gradual_guard) {
            self.gates.change_all(memory, guard.tracker.id.0, |gate| {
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
