//! A configuration that has passed every check. Definitions refer to each other by index.

use std::sync::Arc;

use bstr::{BStr, BString};
use indexmap::IndexSet;
use ratelimitly_common::{ConnectionConfig, Store};
use ratelimitly_engine::{Fail, Gradual, Headers, Mode, Name, Refusal, RetryAfter};
use ratelimitly_proto::{Rate, Resource, Terms, Tracker, TrackerSettings};

use crate::burst;
use crate::problem::Problem;
use crate::shed::Shed;
use crate::template::{Dynamic, Template, Variable};
use crate::terms::Quota;

/// The most bytes in a bucket or a service.
pub const MAX_NAME: usize = 1024;
pub(crate) const MAX_LABEL: usize = 256;

#[derive(Debug)]
pub struct Config {
    /// Absent only when there is neither a key nor `embedded`, and so no scope has a rule or a report.
    pub store: Option<Store>,
    /// The size of host memory, if it is set.
    pub memory: Option<usize>,
    pub fail: Fail,
    pub zones: Vec<Zone>,
    pub trackers: Vec<TrackerDef>,
    pub guards: Vec<GuardDef>,
    pub scopes: Vec<Scope>,
    /// Every variable that a template uses. Its index here is its slot.
    pub variables: IndexSet<Variable>,
    pub warnings: Vec<Problem>,
    /// What may be meant, but is more often a trap.
    pub notes: Vec<Problem>,
}

/// What to do when a value renders unusable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Invalid {
    #[default]
    Fail,
    Deny,
    Skip,
}

/// Whether a scope applies to the error page of someone else's 401, 403 or 429.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ErrorPages {
    #[default]
    Skip,
    Limit,
}

/// What a tracker's samples measure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    Request,
    Upstream,
}

/// The HTTP status of each kind of refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub limited: u16,
    pub shed: u16,
    pub unavailable: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Zone {
    pub name: BString,
    pub bucket: Template,
    /// Follows the bucket, at any length. If it renders empty, the zone does not apply.
    pub key: Option<Template>,
    pub limit: Limit,
    /// Present if only our own stores can decide it.
    pub terms: Option<Terms>,
    pub burst: Option<u32>,
    pub delay: Option<u32>,
    pub cost: Dynamic<u32>,
    pub final_cost: Option<Dynamic<u32>>,
    pub local_rate: Option<Dynamic<Rate>>,
    pub invalid: Option<Invalid>,
    pub dry_run: bool,
    /// Its buckets are listed in clear.
    pub show: bool,
    pub mode: Mode,
    /// The block, worked out once, if nothing in it varies and it has no key or burst.
    pub fixed: Option<Resource>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Limit {
    Rate(Dynamic<Rate>),
    Quota(Quota),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrackerDef {
    pub name: BString,
    pub service: Template,
    pub settings: TrackerSettings,
    pub source: Source,
    /// It has a gradual guard, so the host counts the requests that report to it.
    pub is_counted: bool,
    /// The tracker, worked out once, if its service does not vary.
    pub fixed: Option<Tracker>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuardDef {
    pub name: BString,
    pub tracker: usize,
    pub threshold_ms: Dynamic<u32>,
    /// Absent only while the configuration is being read.
    pub shed: Option<Shed>,
    pub fair: Option<Template>,
    pub mode: Mode,
}

/// A scope, with all that it inherits filled in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub name: BString,
    /// One entry for each occurrence, in rule and group order.
    pub zones: Arc<[usize]>,
    /// Distinct, in first-seen order.
    pub guards: Arc<[usize]>,
    pub label: Arc<Template>,
    pub report: Option<usize>,
    pub headers: Headers,
    pub retry_after: RetryAfter,
    pub status: Status,
    pub dry_run: bool,
    pub invalid: Invalid,
    pub error_pages: ErrorPages,
}

impl Config {
    pub fn connection(&self) -> Option<&Arc<ConnectionConfig>> {
        self.store.as_ref()?.connection()
    }

    /// Of a zone or a guard. A label has none.
    pub fn name_of(&self, name: Name) -> &BStr {
        match name {
            Name::Zone(zone) => self.zones[zone].name.as_ref(),
            Name::Guard(guard) => self.guards[guard].name.as_ref(),
            Name::Label => Default::default(),
        }
    }

    /// The tracker for which the scope's requests are counted as in progress.
    pub fn counted_tracker(&self, scope: &Scope) -> Option<&TrackerDef> {
        Some(&self.trackers[scope.report?]).filter(|tracker| tracker.is_counted)
    }

    /// The slots of the variables that deciding for `scope` reads.
    pub fn slots(&self, scope: &Scope) -> IndexSet<usize> {
        let zones = scope.zones.iter().map(|&zone| &self.zones[zone]).flat_map(|zone| {
            let local_rate = zone.local_rate.as_ref().and_then(Dynamic::template);
            zone.bucket_templates().into_iter().chain([zone.cost.template(), local_rate])
        });
        let guards = scope.guards.iter().map(|&guard| &self.guards[guard]).flat_map(|guard| {
            let service = &self.trackers[guard.tracker].service;
            [Some(service), guard.threshold_ms.template(), guard.fair.as_ref()]
        });
        let counted = self.counted_tracker(scope).map(|tracker| &tracker.service);
        zones
            .chain(guards)
            .chain([counted])
            .flatten()
            .chain([&*scope.label])
            .flat_map(Template::slots)
            .collect()
    }

    /// The slots of those that name the buckets of `scope`.
    pub fn bucket_slots(&self, scope: &Scope) -> IndexSet<usize> {
        let zones = scope.zones.iter().map(|&zone| &self.zones[zone]);
        let local_rates = zones.clone().map(|zone| zone.local_rate.as_ref()?.template());
        let templates = zones.flat_map(Zone::bucket_templates).chain(local_rates);
        templates.flatten().flat_map(Template::slots).collect()
    }
}

impl Zone {
    /// Those that name its bucket and give its size.
    pub fn bucket_templates(&self) -> [Option<&Template>; 4] {
        let [size, start] = self.limit.templates();
        [Some(&self.bucket), self.key.as_ref(), size, start]
    }

    /// The bucket on the wire, if it has a rate that is no template.
    pub fn wire_rate(&self) -> Option<Rate> {
        burst::scale(self.limit.fixed_rate()?, self.burst)
    }

    pub fn final_cost_slots(&self) -> impl Iterator<Item = usize> {
        self.final_cost.iter().filter_map(Dynamic::template).flat_map(Template::slots)
    }
}

impl Limit {
    pub fn rate(&self) -> Option<&Dynamic<Rate>> {
        if let Self::Rate(rate) = self { Some(rate) } else { None }
    }

    pub fn quota(&self) -> Option<&Quota> {
        if let Self::Quota(quota) = self { Some(quota) } else { None }
    }

    pub fn fixed_rate(&self) -> Option<Rate> {
        self.rate()?.fixed()
    }

    pub(crate) fn templates(&self) -> [Option<&Template>; 2] {
        match self {
            Self::Rate(rate) => [rate.template(), None],
            Self::Quota(quota) => quota.templates(),
        }
    }
}

impl GuardDef {
    /// What its rule has if it sheds gradually, but for the tenant.
    pub fn gradual(&self) -> Option<Gradual> {
        let gradual = || Gradual { name: Gradual::hash(&self.name), ..Gradual::default() };
        (self.shed == Some(Shed::Gradual)).then(gradual)
    }
}

impl Scope {
    pub fn items(&self) -> usize {
        self.zones.len() + self.guards.len()
    }

    pub fn names(&self) -> impl Iterator<Item = Name> {
        let zones = self.zones.iter().copied().map(Name::Zone);
        zones.chain(self.guards.iter().copied().map(Name::Guard))
    }
}

impl Status {
    pub fn of(self, refusal: Refusal) -> u16 {
        match refusal {
            Refusal::Limited => self.limited,
            Refusal::Shed => self.shed,
            Refusal::Unavailable => self.unavailable,
        }
    }
}

impl Default for Status {
    fn default() -> Self {
        Self { limited: 429, shed: 429, unavailable: 429 }
    }
}

impl Invalid {
    pub const NAMES: [(&str, Self); 3] =
        [("fail", Self::Fail), ("deny", Self::Deny), ("skip", Self::Skip)];
}

impl ErrorPages {
    pub const NAMES: [(&str, Self); 2] = [("skip", Self::Skip), ("limit", Self::Limit)];
}

impl Source {
    pub const NAMES: [(&str, Self); 2] = [("request", Self::Request), ("upstream", Self::Upstream)];
}
