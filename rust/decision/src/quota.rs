//! The response headers that tell a client its quota.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::decision::Visit;
use crate::item::{Ask, Item, Name, RetryAfter, State, refill_s};
use crate::ledger::Ledger;
use crate::plan::Plan;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Headers {
    #[default]
    Off,
    Ietf,
    Legacy,
}

/// The latest figures of each zone whose scope sends headers or is a dry run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Quotas {
    list: Vec<Quota>,
    /// The request has met rules that are no dry run.
    enforced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Quota {
    zone: usize,
    limit: u32,
    window_s: u32,
    remaining: u32,
    /// The seconds until the bucket is full, under `retry_after refill`.
    full_s: Option<u32>,
    denied: bool,
    style: Headers,
    dry_run: bool,
}

type WriteParameters = fn(&Quota, &mut String);
type Figure = fn(&Quota) -> u32;

/// Each is a list with a member for every zone.
const IETF: [(&str, WriteParameters); 2] = [
    ("RateLimit-Policy", |quota, list| {
        add_parameter(";q=", quota.limit, list);
        add_parameter(";w=", quota.window_s, list);
    }),
    ("RateLimit", |quota, list| {
        add_parameter(";r=", quota.remaining, list);
        if let Some(seconds) = quota.full_s {
            add_parameter(";t=", seconds, list);
        }
    }),
];

/// Each is of the tightest zone.
const LEGACY: [(&str, Figure); 3] = [
    ("X-RateLimit-Limit", |quota| quota.limit),
    ("X-RateLimit-Remaining", |quota| quota.remaining),
    ("X-RateLimit-Reset", |quota| quota.full_s.unwrap_or(quota.window_s)),
];

impl Headers {
    pub const NAMES: [(&str, Self); 3] =
        [("off", Self::Off), ("ietf", Self::Ietf), ("legacy", Self::Legacy)];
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
        let uses = |style| self.quotas.list.iter().any(|quota| quota.style == style);
        for (name, member) in IETF.into_iter().filter(|_| uses(Headers::Ietf)) {
            scratch.clear();
            for quota in self.quotas.shown(Headers::Ietf) {
                start_member(&zone_names[quota.zone], scratch);
                member(quota, scratch);
            }
            set(name, Some(&scratch[..]).filter(|list| !list.is_empty()))?;
        }
        for (name, figure) in LEGACY.into_iter().filter(|_| uses(Headers::Legacy)) {
            let mut digits = itoa::Buffer::new();
            set(name, self.quotas.tightest().map(|quota| digits.format(figure(quota))))?;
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
            } else if let Some(quota) = Quota::of(item, plan, visit) {
                // A dry run's figures are kept even with no headers, for a later scope that has some.
                if visit.headers != Headers::Off || visit.dry_run {
                    self.put(quota);
                }
            }
        }
        plan.enforced().next().is_some()
            && self.list.iter().any(|quota| quota.style != Headers::Off)
    }

    fn put(&mut self, quota: Quota) {
        match self.list.iter_mut().find(|known| known.zone == quota.zone) {
            Some(known) => *known = quota,
            None => self.list.push(quota),
        }
    }

    /// An enforcing scope has recalled a zone that only a dry run had asked for.
    fn adopt(&mut self, name: Name, style: Headers) {
        let tried =
            self.list.iter_mut().find(|quota| quota.dry_run && Name::Zone(quota.zone) == name);
        if let Some(quota) = tried.filter(|_| style != Headers::Off) {
            quota.dry_run = false;
            quota.style = style;
        }
    }

    /// A zone that denied, then the one with least left, then the longest window.
    fn tightest(&self) -> Option<&Quota> {
        let quotas = self.shown(Headers::Legacy);
        quotas.min_by_key(|quota| (!quota.denied, quota.remaining, Reverse(quota.window_s)))
    }

    /// Beside rules in force, a dry run's figures would make a client hold back for nothing.
    fn shown(&self, style: Headers) -> impl Iterator<Item = &Quota> {
        self.list
            .iter()
            .filter(move |quota| quota.style == style && !(quota.dry_run && self.enforced))
    }
}

impl Quota {
    /// A zone that the plan names twice is shown once, at its lowest.
    fn of(item: &Item, plan: &Plan, visit: &Visit) -> Option<Self> {
        let (Name::Zone(zone), Ask::Tokens { resource, .. }) = (item.name, &item.ask) else {
            return None;
        };
        let occurrences = || plan.items.iter().filter(|other| other.name == item.name);
        let used = occurrences().filter_map(Item::usage).map(|usage| usage.used).max()?;
        let full_s = || refill_s(resource.rate, used.into()).ceil() as u32;
        Some(Self {
            zone,
            limit: resource.rate.limit,
            window_s: resource.rate.window_ms / 1000,
            remaining: resource.rate.limit.saturating_sub(used),
            full_s: (item.retry_after == RetryAfter::Refill).then(full_s),
            denied: occurrences().any(|item| matches!(item.state, State::Denied { .. })),
            style: visit.headers,
            dry_run: visit.dry_run,
        })
    }
}

/// Adds a zone's name to a list, as a string of a structured field.
fn start_member(name: &str, list: &mut String) {
    list.push_str(if list.is_empty() { "\"" } else { ", \"" });
    for character in name.chars() {
        if matches!(character, '"' | '\\') {
            list.push('\\');
        }
        list.push(character);
    }
    list.push('"');
}

fn add_parameter(key: &str, value: u32, list: &mut String) {
    list.push_str(key);
    list.push_str(itoa::Buffer::new().format(value));
}
