//! Which zones' figures a request's quota headers show, over all the scopes that it meets.

use serde::{Deserialize, Serialize};

use crate::decision::Visit;
use crate::headers::{Headers, Quota};
use crate::item::{Item, Name, RetryAfter};
use crate::ledger::Ledger;
use crate::plan::Plan;

/// The latest figures of each zone whose scope sends headers or is a dry run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Quotas {
    list: Vec<Entry>,
    /// The request has met rules that are no dry run.
    enforced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    quota: Quota,
    style: Headers,
    dry_run: bool,
}

impl Ledger {
    /// Gives `set` each quota header for all the scopes so far. One with no value takes back what
    /// an earlier scope set. `zone_names` are in printable ASCII.
    pub fn headers<E>(
        &self,
        zone_names: &[String],
        scratch: &mut String,
        mut set: impl FnMut(&'static str, Option<&str>) -> Result<(), E>,
    ) -> Result<(), E> {
        for style in [Headers::Ietf, Headers::Legacy] {
            if self.quotas.list.iter().any(|entry| entry.style == style) {
                style.write(self.quotas.shown(style), zone_names, scratch, &mut set)?;
            }
        }
        Ok(())
    }

    /// Whether it holds a bucket's figures, which differ from request to request.
    pub fn has_figures(&self) -> bool {
        !self.quotas.list.is_empty()
    }
}

impl Quotas {
    pub fn clear(&mut self) {
        self.list.clear();
        self.enforced = false;
    }

    /// Returns whether the headers may have changed.
    pub fn record(&mut self, plan: &Plan, visit: &Visit) -> bool {
        for item in plan.enforced() {
            self.enforced |= !visit.dry_run;
            if item.recalled && !visit.dry_run {
                self.adopt(item.name, visit.headers);
            } else if let Some(quota) = quota_of(item.name, plan) {
                // A dry run's figures are kept even with no headers, for a later scope that has some.
                if visit.headers != Headers::Off || visit.dry_run {
                    self.put(Entry { quota, style: visit.headers, dry_run: visit.dry_run });
                }
            }
        }
        plan.enforced().next().is_some()
            && self.list.iter().any(|entry| entry.style != Headers::Off)
    }

    fn put(&mut self, entry: Entry) {
        match self.list.iter_mut().find(|known| known.quota.zone == entry.quota.zone) {
            Some(known) => *known = entry,
            None => self.list.push(entry),
        }
    }

    /// An enforcing scope has recalled a zone that only a dry run had asked for.
    fn adopt(&mut self, name: Name, style: Headers) {
        let is_tried = |entry: &&mut Entry| entry.dry_run && Name::Zone(entry.quota.zone) == name;
        if let Some(entry) = self.list.iter_mut().find(is_tried).filter(|_| style != Headers::Off) {
            entry.dry_run = false;
            entry.style = style;
        }
    }

    /// Beside rules in force, a dry run's figures would make a client hold back for nothing.
    fn shown(&self, style: Headers) -> impl Iterator<Item = Quota> + Clone {
        let is_shown =
            move |entry: &&Entry| entry.style == style && !(entry.dry_run && self.enforced);
        self.list.iter().filter(is_shown).map(|entry| entry.quota)
    }
}

/// A zone that the plan names twice is shown once, at its lowest.
fn quota_of(name: Name, plan: &Plan) -> Option<Quota> {
    let Name::Zone(zone) = name else { return None };
    let occurrences = || plan.items.iter().filter(|item| item.name == name);
    let lowest: &Item = occurrences().max_by_key(|item| item.usage().map(|usage| usage.used))?;
    let (rate, tells_refill) = (lowest.shown_rate()?, lowest.retry_after == RetryAfter::Refill);
    Some(Quota {
        zone,
        limit: rate.limit,
        window_s: rate.window_ms / 1000,
        remaining: lowest.remaining()?,
        full_s: lowest.full_in_s().filter(|_| tells_refill),
        more_s: lowest.more_in_s().filter(|_| tells_refill),
        denied: occurrences().any(|item| item.state.is_denied()),
    })
}
