//! Deciding from the buckets in host memory: always for `embedded`, and in an outage for `fail local`.

use std::time::Duration;

use ratelimitly_common::Cause;
use ratelimitly_host::Locked;
use ratelimitly_proto::{Action, Guard, Id, Resource, Usage};
use ratelimitly_store::{Answer, Charged, Tables, apply, charge};

use crate::count::Count;
use crate::delay::delay_of;
use crate::item::{By, Item, Latency, State};
use crate::plan::{Part, Plan};
use crate::reservations::Reservations;
use crate::rule::Ask;

pub(crate) struct HostCounts {
    is_embedded: bool,
    /// Scratch space.
    asked: Vec<Resource>,
    answers: Vec<Answer>,
}

impl HostCounts {
    pub fn new(is_embedded: bool) -> Self {
        Self { is_embedded, asked: Vec::new(), answers: Vec::new() }
    }

    /// Decides all that is open, and returns the delay that the enforced zones ask for.
    pub fn decide(
        &mut self,
        memory: &mut Locked,
        reservations: &mut Reservations,
        plan: &mut Plan,
        by: By,
    ) -> Option<Duration> {
        for index in 0..plan.items.len() {
            if plan.items[index].dry_run {
                self.decide_part(memory, reservations, plan, Part::DryRun(index), by);
            }
        }
        self.decide_part(memory, reservations, plan, Part::Enforced, by)
    }

    /// Gives each zone its usage, and charges nothing.
    pub fn peek(&self, memory: &mut Locked, plan: &mut Plan) {
        for (_, item) in plan.open_mut(Part::Enforced) {
            if let Some(resource) = item.resource() {
                item.set_usage(apply(memory, &Action::Read, &resource).usage);
            }
            item.set_state(State::Skipped);
        }
    }

    /// Takes tokens whether or not they fit, or with a negative number gives them back.
    pub fn adjust(&self, memory: &mut Locked, count: Count, tokens: i64) {
        let action = if tokens > 0 {
            Action::Spend
        } else {
            Action::Refund { generation: count.generation }
        };
        apply(memory, &action, &self.stored(count.resource(tokens.unsigned_abs() as u32)));
    }

    pub fn reset(&self, memory: &mut Locked, resource: Resource) {
        apply(memory, &Action::Reset, &self.stored(resource));
    }

    /// Whether the bucket has lately been charged here.
    pub fn has(&self, memory: &Locked, resource: Resource) -> bool {
        memory.bucket(self.stored(resource).id).is_some_and(|bucket| bucket.used() > 0)
    }

    fn decide_part(
        &mut self,
        memory: &mut Locked,
        reservations: &mut Reservations,
        plan: &mut Plan,
        part: Part,
        by: By,
    ) -> Option<Duration> {
        let mut guards_pass = true;
        self.asked.clear();
        for (_, item) in plan.open_mut(part) {
            self.asked.extend(to_charge(item).map(|resource| self.stored(resource)));
            // In an outage no tracker is at hand, so guards pass.
            if let (Ask::Latency(guard), true) = (&item.ask, self.is_embedded) {
                let answer = Guard { latency_ms: memory.latency_ms(&guard.tracker), ..*guard };
                guards_pass &= answer.passes();
                item.set_latency(Latency::from(&answer), by);
            }
        }
        let has_room =
            memory.can_reserve(self.asked.iter().filter(|asked| asked.tokens == 0).count());
        let fits = charge(memory, &self.asked, guards_pass && has_room, &mut self.answers)
            == Charged::Fits;
        let state = match (fits && guards_pass, has_room) {
            (true, true) => State::Granted(by),
            (true, false) => State::Unanswered(Cause::Overload),
            (false, _) => State::Skipped,
        };

        let (mut answers, mut delay) = (self.answers.iter(), None);
        for (_, item) in plan.open_mut(part) {
            item.set_state(state);
            let Some(resource) = to_charge(item) else { continue };
            let Some(answer @ &Answer { usage, .. }) = answers.next() else { continue };
            let used = answer.bucket().map_or(0.0, |bucket| bucket.used_exactly());
            item.set_usage(Usage { id: resource.id, ..usage });
            if usage.deficit > 0 {
                // A bucket that is named twice must hold both costs. Reservations may yet take nothing.
                let same = self.asked.iter().filter(|other| other.id == usage.id);
                let wanted: f64 = same.map(|other| f64::from(other.tokens)).sum();
                item.deny(by, used + wanted.max(1.0) - f64::from(resource.rate.limit));
            } else if state == State::Granted(by) {
                delay = delay.max(delay_of(item, used));
                if item.is_free() {
                    reservations.reserve(memory, item, usage.id);
                }
            }
        }
        delay
    }

    /// The counts of `fail local` are apart from those of `embedded`, and each local rate has its own.
    fn stored(&self, resource: Resource) -> Resource {
        let rate = u128::from(resource.rate.limit) << 32 | u128::from(resource.rate.window_ms);
        let salt = if self.is_embedded { 0 } else { rate };
        Resource { id: Id((u128::from_le_bytes(resource.id.0) ^ salt).to_le_bytes()), ..resource }
    }
}

fn to_charge(item: &Item) -> Option<Resource> {
    item.resource().filter(|_| !item.was_charged_locally())
}
