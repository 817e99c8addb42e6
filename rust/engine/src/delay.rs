//! How long to delay a granted request, so that a zone's requests leave at its rate.

use std::time::Duration;

use ratelimitly_host::Moment;

use ratelimitly_proto::{Id, Resource};

use crate::item::{By, Item, State};
use crate::plan::Plan;

const SLOTS: usize = 4096;

/// What a granted zone asks for, if its bucket has now `used` so many tokens.
pub(crate) fn delay_of(item: &Item, used: f64) -> Option<Duration> {
    let (allowed, resource) = (item.delay?, item.resource()?);
    let ahead = used - f64::from(resource.tokens.max(1)) - f64::from(allowed);
    let delay = Duration::try_from_secs_f64(ahead / resource.rate.per_second()).ok();
    delay.filter(|delay| delay.as_millis() > 0)
}

/// A reply rounds a bucket's used tokens up, which alone would delay a request up to a token's time
/// too long. So this follows the fraction from the moment when a bucket was full. Other workers
/// take whole tokens, and leave it as it is.
#[derive(Default)]
pub(crate) struct Delays {
    /// A bucket has one slot, and takes it from whichever had it before.
    slots: Vec<Option<Level>>,
}

#[derive(Clone, Copy)]
struct Level {
    bucket: Id,
    used: f64,
    at: Moment,
}

impl Delays {
    /// The longest delay that any of the plan's zones asks for, if one does.
    pub fn of(&mut self, plan: &Plan, now: Moment) -> Option<Duration> {
        let granted = plan.enforced().filter(|item| item.state() == State::Granted(By::Server));
        let delays = granted.filter(|item| item.is_fresh()).filter_map(|item| {
            // A zone with a burst and no delay may share its bucket with one that has.
            let has_burst = item.delay.is_some() || item.written_rate.is_some();
            let resource = item.resource().filter(|_| has_burst)?;
            let used = self.refine(resource, item.usage()?.used.into(), now);
            delay_of(item, used)
        });
        delays.max()
    }

    /// The used tokens of which `rounded` is the next whole number, erring upwards.
    fn refine(&mut self, resource: Resource, rounded: f64, now: Moment) -> f64 {
        self.slots.resize(SLOTS, None);
        let slot = &mut self.slots[(u128::from_le_bytes(resource.id.0) % SLOTS as u128) as usize];
        let left = slot.filter(|level| level.bucket == resource.id).map_or(0.0, |level| {
            level.used - (now - level.at).as_secs_f64() * resource.rate.per_second()
        });
        let expected = left.max(0.0) + f64::from(resource.tokens);
        if left <= 0.0 && rounded > expected {
            // Other workers have drawn on it since it was full, and nothing tells when.
            return rounded;
        }
        let used = expected + (rounded - expected).floor();
        *slot = Some(Level { bucket: resource.id, used, at: now });
        // Less than expected means that the two clocks fell on either side of a whole number.
        if rounded < expected { rounded } else { used }
    }
}
