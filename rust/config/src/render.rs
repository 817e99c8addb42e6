//! Turns a scope and one request's variables into a plan.

use std::fmt;

use ratelimitly_engine::{Ask, Fail, Gradual, LocalRate, Name, Plan, Rule};
use ratelimitly_proto::{Guard, Rate, Resource, Tracker};

use crate::burst::{self, TOO_SLOW};
use crate::calendar::Start;
use crate::definitions::new_tracker;
use crate::grammar::{self, Grammar};
use crate::model::{
    Config, GuardDef, Invalid, Limit, MAX_LABEL, MAX_NAME, Scope, TrackerDef, Zone,
};
use crate::problem::quoted;
use crate::recent::RecentBuckets;
use crate::template::{Dynamic, Template, Variables};
use crate::terms::{Quota, with_terms};

/// Renders for one request.
pub struct Renderer<'a, V> {
    pub config: &'a Config,
    pub variables: V,
    pub scratch: &'a mut Scratch,
}

/// Kept from request to request, so that rendering allocates nothing.
#[derive(Default)]
pub struct Scratch {
    text: Vec<u8>,
    key: Vec<u8>,
    recent: RecentBuckets,
}

/// A value that rendered to something which must not reach the wire.
#[derive(Debug)]
pub struct Unusable<'a> {
    /// What rendered wrongly, up to the owner's name: "the rate of zone".
    part: &'static str,
    owner: &'a [u8],
    fault: Fault,
}

#[derive(Debug)]
enum Fault {
    /// The bytes themselves are left out: a bucket may well hold a credential.
    Size {
        size: usize,
        limit: usize,
    },
    EmptyVariable,
    OverQuota {
        window_ms: u32,
    },
    Grammar {
        text: Vec<u8>,
        expected: &'static str,
    },
}

impl<'a, V: Variables> Renderer<'a, V> {
    /// Replaces the contents of `plan` with a rule for each of the scope's zones, then its guards.
    pub fn plan(&mut self, scope: &'a Scope, plan: &mut Plan) {
        plan.clear();
        for &index in scope.zones.iter() {
            let zone = &self.config.zones[index];
            let invalid = zone.invalid.unwrap_or(scope.invalid);
            let (dry_run, mode, retry_after) = (zone.dry_run, zone.mode, scope.retry_after);
            self.zone(index, invalid, !(dry_run || scope.dry_run), |rule| {
                plan.push(Rule { dry_run, mode, retry_after, ..rule })
            });
        }
        for &index in scope.guards.iter() {
            let guard = &self.config.guards[index];
            let name = Name::Guard(index);
            let rule = match self.guard(guard) {
                Ok(guard) => Rule::new(name, Ask::Latency(guard)),
                Err(unusable) => unusable.rule(name, scope.invalid),
            };
            let gradual = guard.gradual().map(|it| Gradual { tenant: self.tenant(guard), ..it });
            plan.push(Rule { mode: guard.mode, gradual, ..rule });
        }
        // A service that is unusable is logged with the report.
        let counted = self.config.counted_tracker(scope).and_then(|it| self.tracker(it).ok());
        plan.reports_to.extend(counted.map(|tracker| tracker.id));
        scope.label.render(&mut self.variables, &mut plan.label);
        if plan.label.len() > MAX_LABEL {
            let fault = Fault::Size { size: plan.label.len(), limit: MAX_LABEL };
            let unusable = fault.of("the label of scope", &scope.name);
            plan.push(unusable.rule(Name::Label, scope.invalid));
            plan.label.clear();
        }
    }

    /// Replaces the contents of `plan` with a peek at each of the scope's zones that is in force.
    pub fn peeks(&mut self, scope: &'a Scope, plan: &mut Plan) -> Result<(), Unusable<'a>> {
        plan.clear();
        for &index in scope.zones.iter() {
            let (name, zone) = (Name::Zone(index), &self.config.zones[index]);
            if zone.dry_run || plan.items().iter().any(|item| item.name == name) {
                continue;
            }
            let invalid = zone.invalid.unwrap_or(scope.invalid);
            match self.bucket(zone, invalid, 0) {
                Ok(Some((resource, written_rate))) => {
                    let ask = Ask::Tokens {
                        resource: resource.without_ban(),
                        local_rate: self.local_rate(zone),
                    };
                    plan.push(Rule { written_rate, ..Rule::new(name, ask) })
                }
                Ok(None) => {}
                Err(_) if invalid == Invalid::Skip => {}
                Err(unusable) => return Err(unusable),
            }
        }
        Ok(())
    }

    /// The bucket of one zone, for a control. `None` if its key is empty.
    pub fn resource(&mut self, zone: &'a Zone) -> Result<Option<Resource>, Unusable<'a>> {
        Ok(self.bucket(zone, Invalid::Fail, 0)?.map(|(resource, _)| resource.without_ban()))
    }

    /// `None` if it is empty, or the zone has none.
    pub fn final_cost(&mut self, zone: &'a Zone) -> Result<Option<u32>, Unusable<'a>> {
        match &zone.final_cost {
            Some(Dynamic::Rendered(cost)) => self
                .rendered(cost, grammar::final_cost)
                .map_err(|fault| fault.of("the final cost of zone", &zone.name)),
            fixed => Ok(fixed.as_ref().and_then(Dynamic::fixed)),
        }
    }

    pub fn tracker(&mut self, tracker: &'a TrackerDef) -> Result<Tracker, Unusable<'a>> {
        if let Some(fixed) = tracker.fixed {
            return Ok(fixed);
        }
        self.name(&tracker.service, false)
            .map_err(|fault| fault.of("the service of tracker", &tracker.name))?;
        let protocol = self.config.connection().and_then(|connection| connection.protocol);
        Ok(new_tracker(&self.scratch.text, tracker.settings, protocol))
    }

    /// Gives `add` the zone's rule, and a second one if its cost is unusable and was taken to be 1.
    fn zone(&mut self, index: usize, invalid: Invalid, may_ban: bool, mut add: impl FnMut(Rule)) {
        let (name, zone) = (Name::Zone(index), &self.config.zones[index]);
        let grammar = if zone.final_cost.is_some() { grammar::tokens } else { grammar::cost };
        let cost = self.value(&zone.cost, grammar);
        let rendered = match zone.fixed {
            Some(fixed) => Ok(Some((with_terms(fixed, zone.terms), None))),
            None => self.bucket(zone, invalid, *cost.as_ref().unwrap_or(&1)),
        };
        let (resource, written_rate) = match rendered {
            Ok(Some(rendered)) => rendered,
            Ok(None) => return add(Rule::new(name, Ask::Nothing)),
            Err(unusable) => return add(unusable.rule(name, invalid)),
        };
        if let Err(fault) = cost {
            add(fault.of("the cost of zone", &zone.name).rule(name, invalid));
            // Where the request goes on, a client must not make it free by spoiling its cost.
            if (invalid, self.config.fail) != (Invalid::Fail, Fail::Open) {
                return;
            }
        }
        let resource = if may_ban { resource } else { resource.without_ban() };
        let rule = Rule::new(name, Ask::Tokens { resource, local_rate: self.local_rate(zone) });
        add(Rule { written_rate, delay: zone.delay, ..rule })
    }

    /// One that does not render is as if there were none.
    fn local_rate(&mut self, zone: &Zone) -> Option<LocalRate> {
        let (written, bucket) = self.rate(zone.local_rate.as_ref()?, zone).ok()?;
        Some(LocalRate { written, bucket })
    }

    /// The zone's block, and its written rate if the block has another. `None` if its key is empty.
    fn bucket(
        &mut self,
        zone: &'a Zone,
        invalid: Invalid,
        tokens: u32,
    ) -> Result<Option<(Resource, Option<Rate>)>, Unusable<'a>> {
        if let Some(key) = &zone.key {
            key.render(&mut self.variables, &mut self.scratch.key);
            if self.scratch.key.is_empty() {
                return Ok(None);
            }
        }
        let rate = match &zone.limit {
            Limit::Rate(rate) => self.wire_rate(rate, zone),
            Limit::Quota(quota) => {
                return self.quota(zone, quota, invalid, tokens).map(|it| Some((it, None)));
            }
        };
        let (written, rate) = rate.map_err(|fault| fault.of("the rate of zone", &zone.name))?;
        self.bucket_text(zone, invalid, rate.limit)?;
        let resource = self.scratch.recent.resource(&self.scratch.text, rate, tokens);
        Ok(Some((with_terms(resource, zone.terms), zone.burst.and(Some(written)))))
    }

    fn quota(
        &mut self,
        zone: &'a Zone,
        quota: &Quota,
        invalid: Invalid,
        tokens: u32,
    ) -> Result<Resource, Unusable<'a>> {
        let of = |part| move |fault: Fault| fault.of(part, &zone.name);
        let size = self.value(&quota.size, grammar::quota).map_err(of("the quota of zone"))?;
        let start =
            self.value(&quota.start, Start::parse).map_err(of("the period_start of zone"))?;
        self.bucket_text(zone, invalid, size)?;
        let resource =
            quota.resource(&self.scratch.text, size, &start, self.variables.now(), tokens);
        Ok(with_terms(resource, zone.terms))
    }

    /// Renders the bucket into `scratch`, followed by the key that is there.
    fn bucket_text(
        &mut self,
        zone: &'a Zone,
        invalid: Invalid,
        limit: u32,
    ) -> Result<(), Unusable<'a>> {
        let named = self.name(&zone.bucket, invalid != Invalid::Fail);
        // A limit of zero refuses whatever the bucket, so spoiling that is no way past it.
        if limit > 0 || invalid != Invalid::Fail {
            named.map_err(|fault| fault.of("the bucket of zone", &zone.name))?;
        }
        if zone.key.is_some() {
            self.scratch.text.extend_from_slice(&self.scratch.key);
        }
        Ok(())
    }

    /// Like [`Self::rate`], for the servers. A fixed rate over the key's quota has had a warning at load.
    fn wire_rate(&mut self, rate: &Dynamic<Rate>, zone: &Zone) -> Result<(Rate, Rate), Fault> {
        let (written, Rate { limit, window_ms }) = self.rate(rate, zone)?;
        let quotas = self.config.connection().map(|connection| &connection.key.quotas);
        let is_allowed = quotas.is_none_or(|quotas| quotas.allows_window(window_ms));
        if is_allowed || limit == 0 || rate.fixed().is_some() {
            Ok((written, Rate { limit, window_ms }))
        } else {
            Err(Fault::OverQuota { window_ms })
        }
    }

    /// One of the zone's rates, as it is written and as its burst scales it.
    fn rate(&mut self, rate: &Dynamic<Rate>, zone: &Zone) -> Result<(Rate, Rate), Fault> {
        let written = self.value(rate, grammar::rate_or_zero)?;
        match burst::scale(written, zone.burst) {
            Some(scaled) => Ok((written, scaled)),
            None => Err(Fault::Grammar { text: self.scratch.text.clone(), expected: TOO_SLOW }),
        }
    }

    fn guard(&mut self, guard: &'a GuardDef) -> Result<Guard, Unusable<'a>> {
        let threshold = self.value(&guard.threshold_ms, grammar::duration);
        let threshold_ms =
            threshold.map_err(|fault| fault.of("the threshold of guard", &guard.name))?;
        Ok(Guard::new(self.tracker(&self.config.trackers[guard.tracker])?, threshold_ms))
    }

    /// Any text will do, so that no request can escape `fair` by spoiling its tenant.
    fn tenant(&mut self, guard: &GuardDef) -> Option<u64> {
        guard.fair.as_ref()?.render(&mut self.variables, &mut self.scratch.text);
        Some(Gradual::hash(&self.scratch.text))
    }

    /// Renders a bucket or a service into `scratch`.
    fn name(&mut self, template: &Template, need_every_variable: bool) -> Result<(), Fault> {
        let whole = template.render(&mut self.variables, &mut self.scratch.text);
        match self.scratch.text.len() {
            _ if need_every_variable && !whole => Err(Fault::EmptyVariable),
            1..=MAX_NAME => Ok(()),
            size => Err(Fault::Size { size, limit: MAX_NAME }),
        }
    }

    fn value<T: Clone>(&mut self, value: &Dynamic<T>, grammar: Grammar<T>) -> Result<T, Fault> {
        match value {
            Dynamic::Fixed(value) => Ok(value.clone()),
            Dynamic::Rendered(template) => self.rendered(template, grammar),
        }
    }

    fn rendered<T>(&mut self, template: &Template, grammar: Grammar<T>) -> Result<T, Fault> {
        template.render(&mut self.variables, &mut self.scratch.text);
        grammar(&self.scratch.text)
            .map_err(|expected| Fault::Grammar { text: self.scratch.text.clone(), expected })
    }
}

impl Unusable<'_> {
    fn rule(self, name: Name, invalid: Invalid) -> Rule {
        let ask = match invalid {
            Invalid::Skip => Ask::Nothing,
            _ => Ask::Unusable { deny: invalid == Invalid::Deny, why: self.to_string() },
        };
        Rule::new(name, ask)
    }
}

impl Fault {
    fn of<'a>(self, part: &'static str, owner: &'a [u8]) -> Unusable<'a> {
        Unusable { part, owner, fault: self }
    }
}

impl fmt::Display for Unusable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ", self.part, quoted(self.owner))?;
        match &self.fault {
            Fault::Size { size: 0, .. } => f.write_str("is empty"),
            Fault::Size { size, limit } => write!(f, "is {size} bytes; the limit is {limit}"),
            Fault::EmptyVariable => f.write_str("holds an empty variable"),
            Fault::OverQuota { window_ms } => {
                write!(f, "has a window of {window_ms}ms, which is over the key's quota")
            }
            Fault::Grammar { text, expected } => write!(f, "is {}, not {expected}", quoted(text)),
        }
    }
}
