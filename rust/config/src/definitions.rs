//! Zones, trackers, guards and groups: named things that scopes refer to.

use bstr::BString;
use indexmap::{IndexMap, IndexSet};
use ratelimitly_proto::{ApiKey, Protocol, Resource, Tracker, TrackerSettings};

use crate::burst::{read_burst, read_delay};
use crate::grammar;
use crate::mode::{ModeDraft, read_guard_mode};
use crate::model::{GuardDef, Invalid, Limit, MAX_NAME, Source, TrackerDef, Zone};
use crate::problem::{Problem, quoted, suggestion};
use crate::shed::Shed;
use crate::template::{Dynamic, Template, Variable};
use crate::terms::{self, Quota, read_terms};
use crate::value::Field;

#[derive(Default)]
pub(crate) struct Definitions {
    pub zones: Registry<Zone>,
    /// For each zone. The top level's `cache` may come after it.
    pub zone_modes: Vec<ModeDraft>,
    pub trackers: Registry<TrackerDef>,
    pub guards: Registry<GuardDef>,
    pub groups: Registry<Vec<usize>>,
    pub variables: IndexSet<Variable>,
}

/// The definitions of one kind, in order, each with the place where it was made.
pub(crate) struct Registry<T>(pub IndexMap<BString, (T, String)>);

const ZONE_SETTINGS: [&str; 11] = [
    "bucket",
    "key",
    "rate",
    "burst",
    "delay",
    "cost",
    "final_cost",
    "local_rate",
    "invalid",
    "dry_run",
    "show",
];
pub(crate) const TRACKER_SETTINGS: [&str; 5] =
    ["service", "ttl", "max_samples", "buffer_size", "min_sample_threshold"];

impl Definitions {
    pub fn zone(&mut self, name: &[u8], field: &Field) -> Result<(), Problem> {
        field.only(&[&ZONE_SETTINGS[..], &ModeDraft::SETTINGS, &terms::SETTINGS].concat())?;
        let draft = ModeDraft::read(field)?;
        let mode = draft.finish(0);
        let known = &mut self.variables;
        let bucket = read_name(&field.require("bucket")?, known)?;
        let limit = match Quota::read(field, Some(known))? {
            Some(quota) => Limit::Quota(quota),
            None => Limit::Rate(Dynamic::read(&field.require("rate")?, grammar::rate, known)?),
        };
        let final_cost =
            field.optional("final_cost", |cost| Dynamic::read_number(cost, Some(known)))?;
        if let Some(refund) = field.get("refund").filter(|_| mode.refunds && final_cost.is_none()) {
            return Err(refund.problem("needs a final_cost, which says how much was really used"));
        }
        let cost =
            field.optional("cost", |cost| match Dynamic::read_number(cost, Some(known))? {
                Dynamic::Fixed(0) if matches!(limit, Limit::Quota(_)) => Err(cost.problem(
                    "must be at least 1 beside quota, or each host would admit all that is left; to \
                     count only some requests, use cost=1 with refund=on",
                )),
                Dynamic::Fixed(0) if final_cost.is_none() => {
                    Err(cost.problem("must be at least 1, unless the zone has a final_cost"))
                }
                read => Ok(read),
            })?;
        let cost = cost.unwrap_or(Dynamic::Fixed(1));
        let local_rate =
            field.optional("local_rate", |rate| Dynamic::read(rate, grammar::rate, known))?;
        let key = field.optional("key", |key| key.nonempty().and(Template::read(key, known)))?;
        let rates = [limit.fixed_rate(), local_rate.as_ref().and_then(Dynamic::fixed)];
        let burst = read_burst(field, rates.into_iter().flatten())?;
        let is_plain = key.is_none() && burst.is_none();
        let fixed = || Some(Resource::new(bucket.fixed()?, limit.fixed_rate()?, cost.fixed()?));
        let zone = Zone {
            name: name.into(),
            fixed: fixed().filter(|_| is_plain),
            delay: read_delay(field, burst, mode)?,
            invalid: field.optional("invalid", |invalid| invalid.choice(&Invalid::NAMES))?,
            dry_run: field.optional("dry_run", |dry_run| dry_run.flag())?.unwrap_or(false),
            show: field.optional("show", |show| show.flag())?.unwrap_or(false),
            mode,
            terms: read_terms(field, mode)?,
            bucket,
            key,
            limit,
            local_rate,
            burst,
            cost,
            final_cost,
        };
        self.zones.define(name, zone, field)?;
        self.zone_modes.push(draft);
        Ok(())
    }

    pub fn tracker(&mut self, name: &[u8], field: &Field) -> Result<(), Problem> {
        if name == b"off" {
            return Err(field.problem("the name \"off\" is reserved"));
        }
        field.only(&[&TRACKER_SETTINGS[..], &["source"]].concat())?;
        let tracker = TrackerDef {
            name: name.into(),
            service: read_name(&field.require("service")?, &mut self.variables)?,
            settings: read_tracker_settings(field)?,
            source: field
                .optional("source", |source| source.choice(&Source::NAMES))?
                .unwrap_or_default(),
            is_counted: false,
            fixed: None,
        };
        self.trackers.define(name, tracker, field).map(drop)
    }

    pub fn guard(&mut self, name: &[u8], field: &Field) -> Result<(), Problem> {
        field.only(&[&["tracker", "threshold", "cache"][..], &Shed::SETTINGS].concat())?;
        let known = &mut self.variables;
        let threshold = field.require("threshold")?;
        threshold.refuse_bare_number()?;
        let guard = GuardDef {
            name: name.into(),
            tracker: self.trackers.find("tracker", &field.require("tracker")?)?,
            threshold_ms: Dynamic::read(&threshold, grammar::duration, known)?,
            shed: Shed::read(field)?,
            fair: field
                .optional("fair", |fair| fair.nonempty().and(Template::read(fair, known)))?,
            mode: read_guard_mode(field)?,
        };
        self.guards.define(name, guard, field).map(drop)
    }

    pub fn group(&mut self, name: &[u8], field: &Field) -> Result<(), Problem> {
        let zones: Vec<_> =
            field.items()?.map(|zone| self.zones.find("zone", &zone)).collect::<Result<_, _>>()?;
        if zones.is_empty() {
            return Err(field.problem("needs at least one zone"));
        }
        self.groups.define(name, zones, field).map(drop)
    }
}

impl<T> Registry<T> {
    /// Returns the new definition's index.
    pub fn define(&mut self, name: &[u8], definition: T, field: &Field) -> Result<usize, Problem> {
        if name.is_empty() || name.contains(&b'=') {
            return Err(field.problem("needs a name first, not empty and without \"=\""));
        }
        match self.0.get(name) {
            Some((_, place)) => Err(field.problem(format!("is a duplicate of {place}"))),
            None => Ok(self.0.insert_full(name.into(), (definition, field.to_string())).0),
        }
    }

    /// The index of the definition that `reference` names.
    pub fn find(&self, kind: &str, reference: &Field) -> Result<usize, Problem> {
        let name = reference.nonempty()?;
        self.0.get_index_of(name).ok_or_else(|| {
            let hint = suggestion(name, self.0.keys());
            reference.problem(format!("no {kind} {} is defined before this{hint}", quoted(name)))
        })
    }

    pub fn into_vec(self) -> Vec<T> {
        self.0.into_values().map(|(definition, _)| definition).collect()
    }
}

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self(IndexMap::new())
    }
}

/// Reads the settings as they are written; [`settle_buffer`] completes them.
pub(crate) fn read_tracker_settings(field: &Field) -> Result<TrackerSettings, Problem> {
    let count = |key, least| field.optional(key, |count| count.number(least..=u32::MAX));
    Ok(TrackerSettings {
        ttl_ms: field.optional("ttl", |ttl| ttl.duration())?.unwrap_or(30_000),
        max_samples: count("max_samples", 1)?.unwrap_or(128),
        buffer_size: count("buffer_size", 1)?,
        min_samples: count("min_sample_threshold", 0)?.unwrap_or(8),
    })
}

/// Protocol 1 always has a `buffer_size`, by default the key's quota; protocol 2 never has one.
pub(crate) fn settle_buffer(
    settings: &mut TrackerSettings,
    protocol: Option<Protocol>,
    key: Option<&ApiKey>,
) -> Result<(), &'static str> {
    match (protocol.unwrap_or_default(), settings.buffer_size) {
        (Protocol::V1, None) => settings.buffer_size = key.map(|key| key.quotas.buffer_size),
        (Protocol::V2, Some(_)) => {
            return Err("buffer_size does not exist in protocol 2; remove it");
        }
        _ => {}
    }
    Ok(())
}

/// With no `protocol` set, the client may come to speak either.
pub(crate) fn new_tracker(
    service: &[u8],
    settings: TrackerSettings,
    protocol: Option<Protocol>,
) -> Tracker {
    match protocol {
        Some(_) => Tracker::new(service, settings),
        None => Tracker::in_both(service, settings),
    }
}

/// A bucket or a service.
fn read_name(field: &Field, known: &mut IndexSet<Variable>) -> Result<Template, Problem> {
    field.nonempty()?;
    Template::read_within(field, MAX_NAME, known)
}
