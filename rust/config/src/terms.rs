//! `quota`, `ban` and `refund`: the settings of a zone that only our own stores can honour.

use indexmap::IndexSet;
use jiff::Timestamp;
use ratelimitly_common::Store;
use ratelimitly_engine::Mode;
use ratelimitly_proto::{Resource, Terms};

use crate::calendar::{Start, Unit};
use crate::problem::Problem;
use crate::template::{Dynamic, Template, Variable};
use crate::value::Field;

pub(crate) const SETTINGS: [&str; 5] = ["quota", "period", "period_start", "ban", "refund"];

const OWN_SERVER: &str = "run `ratelimitly serve`, and set server to its address";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quota {
    pub size: Dynamic<u32>,
    pub unit: Unit,
    pub start: Dynamic<Start>,
}

/// Where the counts are, as far as it bears on what a zone may ask.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreKind {
    Embedded,
    OwnServer,
    Service,
}

impl Quota {
    /// `None` for a zone that has a rate. With no `known` variables, nothing is a template.
    pub(crate) fn read(
        zone: &Field,
        mut known: Option<&mut IndexSet<Variable>>,
    ) -> Result<Option<Self>, Problem> {
        let refuse = |names: &[&str], why: &str| match names.iter().find_map(|name| zone.get(name))
        {
            Some(field) => Err(field.problem(why)),
            None => Ok(()),
        };
        let Some(size) = zone.get("quota") else {
            return refuse(
                &["period", "period_start"],
                "belongs to a quota; a rate has its own window",
            )
            .map(|()| None);
        };
        refuse(&["rate", "burst", "delay"], "cannot stand beside quota; put it in a second zone")?;
        let Some(unit) = zone.get("period") else {
            return Err(size.problem("needs a period: minute, hour, day, week, month or year"));
        };
        Ok(Some(Self {
            size: Dynamic::read_number(&size, known.as_deref_mut())?,
            unit: unit.choice(&Unit::NAMES)?,
            start: match (zone.get("period_start"), known) {
                (Some(start), Some(known)) => Dynamic::read(&start, Start::parse, known)?,
                (Some(start), None) => Dynamic::Fixed(start.parse(Start::parse)?),
                (None, _) => Dynamic::Fixed(Start::DEFAULT),
            },
        }))
    }

    pub(crate) fn templates(&self) -> [Option<&Template>; 2] {
        [self.size.template(), self.start.template()]
    }

    pub(crate) fn resource(
        &self,
        bucket: &[u8],
        size: u32,
        start: &Start,
        now: Timestamp,
        tokens: u32,
    ) -> Resource {
        Resource::quota(bucket, self.unit as u32, size, start.periods(self.unit, now), tokens)
    }
}

/// Reads `ban`, and refuses what would make any of [`SETTINGS`] inexact. `None` for a zone that has none of
/// them. A quota's periods are added for each request.
pub(crate) fn read_terms(zone: &Field, mode: Mode) -> Result<Option<Terms>, Problem> {
    let ban_ms = zone.optional("ban", |ban| ban.duration())?.unwrap_or(0);
    let Some(name) = first_setting(zone.get("quota").is_some(), ban_ms, mode) else {
        return Ok(None);
    };
    if let Some(credit) = zone.get("credit") {
        return Err(credit.problem(format!(
            "cannot stand beside {name}, which it would make inexact: a host admits on credit without \
             asking; use cache"
        )));
    }
    if let Some(lease) = zone.get("lease").filter(|_| ban_ms > 0) {
        return Err(lease.problem(
            "cannot stand beside ban: what other workers hold unspent could have a client banned \
             within its limit; use cache",
        ));
    }
    Ok(Some(Terms { ban_ms, periods: None }))
}

/// The resource with a zone's terms added to any periods that it has.
pub(crate) fn with_terms(resource: Resource, terms: Option<Terms>) -> Resource {
    Resource {
        terms: terms.map(|terms| Terms { periods: resource.periods(), ..terms }),
        ..resource
    }
}

impl StoreKind {
    pub fn of(store: &Store) -> Self {
        match store {
            Store::Embedded => Self::Embedded,
            _ if store.is_our_own() => Self::OwnServer,
            _ => Self::Service,
        }
    }

    /// Says why it cannot honour a zone, with the way out.
    pub fn refusal(self, is_quota: bool, ban_ms: u32, mode: Mode) -> Option<String> {
        match (self, first_setting(is_quota, ban_ms, mode)?) {
            (Self::Embedded, "quota") => Some(format!(
                "quota needs a state file, and embedded counts end with nginx; {OWN_SERVER}"
            )),
            (Self::Service, name) => {
                let embedded = if is_quota { "" } else { ", or to embedded" };
                Some(format!(
                    "{name} is unknown to the RateLimitly service; {OWN_SERVER}{embedded}"
                ))
            }
            _ => None,
        }
    }
}

fn first_setting(is_quota: bool, ban_ms: u32, mode: Mode) -> Option<&'static str> {
    let settings = [("quota", is_quota), ("ban", ban_ms > 0), ("refund", mode.refunds)];
    settings.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
}
