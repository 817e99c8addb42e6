//! Which zones a request's quota headers show, over all the scopes that it meets.

use ratelimitly_proto::Status;
use serde::{Deserialize, Serialize};

use crate::headers::{Headers, Quota};
use crate::item::Item;
use crate::options::ScopeOptions;
use crate::plan::Plan;
use crate::rule::{Name, RetryAfter};

/// The latest quota of each zone whose scope sends headers or is a dry run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ShownQuotas {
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

impl ShownQuotas {
    pub fn clear(&mut self) {
        self.list.clear();
        self.enforced = false;
    }

    /// Returns whether the headers may have changed.
    pub fn record(&mut self, plan: &Plan, options: &ScopeOptions) -> bool {
        // A dry run's quota is kept even with no headers, for a later scope that has some.
        let is_wanted = options.headers != Headers::Off || options.dry_run;
        for item in plan.enforced() {
            self.enforced |= !options.dry_run;
            if !item.is_fresh() && !options.dry_run {
                self.adopt(item.name, options.headers);
            } else if is_wanted && let Some(quota) = quota_of(item.name, plan) {
                self.put(Entry { quota, style: options.headers, dry_run: options.dry_run });
            }
        }
        plan.enforced().next().is_some()
            && self.list.iter().any(|entry| entry.style != Headers::Off)
    }

    pub fn styles(&self) -> impl Iterator<Item = Headers> {
        let is_used = |&style: &Headers| self.list.iter().any(|entry| entry.style == style);
        [Headers::Ietf, Headers::Legacy].into_iter().filter(is_used)
    }

    fn put(&mut self, entry: Entry) {
        match self.list.iter_mut().find(|known| known.quota.zone == entry.quota.zone) {
            Some(known) => *known = entry,
            None => self.list.push(entry),
        }
    }

    /// An enforcing scope has recalled a zone that only a dry run had asked for.
    fn adopt(&mut self, name: Name, style: Headers) {
        let is_dry_run = |entry: &&mut Entry| entry.dry_run && Name::Zone(entry.quota.zone) == name;
        if let Some(entry) = self.list.iter_mut().find(is_dry_run).filter(|_| style != Headers::Off)
        {
            entry.dry_run = false;
            entry.style = style;
        }
    }

    /// Beside rules in force, a dry run's quota would make a client hold back for nothing.
    pub fn shown(&self, style: Headers) -> impl Iterator<Item = Quota> + Clone {
        let is_shown =
            move |entry: &&Entry| entry.style == style && !(entry.dry_run && self.enforced);
        self.list.iter().filter(is_shown).map(|entry| entry.quota)
    }
}

/// A zone that the plan names twice is shown once, at its lowest.
fn quota_of(name: Name, plan: &Plan) -> Option<Quota> {
    let Name::Zone(zone) = name else { return None };
    let occurrences = || plan.items.iter().filter(|item| item.name == name);
    let lowest: &Item = occurrences().max_by_key(|item| item.remaining().map(std::cmp::Reverse))?;
    let is_known = lowest.status().is_some_and(Status::overrules_the_rate);
    let (rate, tells_refill) =
        (lowest.shown_rate()?, is_known || lowest.retry_after == RetryAfter::Refill);
    Some(Quota {
        zone,
        limit: rate.limit,
        window_s: lowest.shown_window_s()?,
        remaining: lowest.remaining()?,
        full_s: lowest.full_in_s().filter(|_| tells_refill),
        more_s: lowest.more_in_s().filter(|_| tells_refill),
        denied: occurrences().any(|item| item.state().is_denied()),
    })
}
