//! The response headers that tell a client its quota.

use std::cmp::Reverse;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::decision::Visit;
use crate::item::{Ask, Item, Name, State};
use crate::ledger::Ledger;
use crate::plan::Plan;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Headers {
    #[default]
    Off,
    Ietf,
    Legacy,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub name: &'static str,
    /// `None` takes back what an earlier scope set.
    pub value: Option<String>,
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
    denied: bool,
    style: Headers,
    dry_run: bool,
}

impl Headers {
    pub const NAMES: [(&str, Self); 3] =
        [("off", Self::Off), ("ietf", Self::Ietf), ("legacy", Self::Legacy)];
}

impl Ledger {
    /// The quota headers for all the scopes so far. `zone_name` gives a name in printable ASCII.
    pub fn headers<'a>(&self, zone_name: impl Fn(usize) -> &'a str) -> Vec<Header> {
        let mut headers = Vec::new();
        if self.quotas.list.iter().any(|quota| quota.style == Headers::Ietf) {
            headers.extend(ietf(self.quotas.shown(Headers::Ietf), zone_name));
        }
        if self.quotas.list.iter().any(|quota| quota.style == Headers::Legacy) {
            headers.extend(legacy(self.quotas.shown(Headers::Legacy)));
        }
        headers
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
        Some(Self {
            zone,
            limit: resource.rate.limit,
            window_s: resource.rate.window_ms / 1000,
            remaining: occurrences().filter_map(Item::remaining).min()?,
            denied: occurrences().any(|item| matches!(item.state, State::Denied { .. })),
            style: visit.headers,
            dry_run: visit.dry_run,
        })
    }
}

/// One member for each zone.
fn ietf<'q, 'n>(
    quotas: impl Iterator<Item = &'q Quota>,
    zone_name: impl Fn(usize) -> &'n str,
) -> [Header; 2] {
    let (mut policies, mut states) = (String::new(), String::new());
    for quota in quotas {
        let separator = if policies.is_empty() { "" } else { ", " };
        let name = zone_name(quota.zone).replace('\\', "\\\\").replace('"', "\\\"");
        // Writing to a String cannot fail.
        let _ = write!(policies, "{separator}\"{name}\";q={};w={}", quota.limit, quota.window_s);
        let _ = write!(states, "{separator}\"{name}\";r={}", quota.remaining);
    }
    [("RateLimit-Policy", policies), ("RateLimit", states)]
        .map(|(name, list)| Header { name, value: Some(list).filter(|list| !list.is_empty()) })
}

/// The tightest zone: one that denied, then the one with least left, then the longest window.
fn legacy<'q>(quotas: impl Iterator<Item = &'q Quota>) -> [Header; 3] {
    let tightest =
        quotas.min_by_key(|quota| (!quota.denied, quota.remaining, Reverse(quota.window_s)));
    let header = |name, figure: fn(&Quota) -> u32| Header {
        name,
        value: tightest.map(|quota| figure(quota).to_string()),
    };
    [
        header("X-RateLimit-Limit", |quota| quota.limit),
        header("X-RateLimit-Remaining", |quota| quota.remaining),
        header("X-RateLimit-Reset", |quota| quota.window_s),
    ]
}
