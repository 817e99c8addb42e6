//! Turns a scope and one request's variables into the request that goes on the wire.

use std::fmt;

use ratelimitly_proto::{Guard, Rate, Request, Resource, Tracker};

use crate::grammar::{self, Grammar};
use crate::model::{Config, GuardDef, Invalid, MAX_LABEL, MAX_NAME, Scope, TrackerDef, Zone};
use crate::problem::quoted;
use crate::template::{Dynamic, Template, Variables};

/// Renders for one request. `scratch` outlives it, so that rendering allocates nothing.
pub struct Renderer<'a, V> {
    pub config: &'a Config,
    pub variables: V,
    pub scratch: &'a mut Vec<u8>,
}

/// A value that rendered to something which must not reach the wire.
#[derive(Debug)]
pub struct Unusable<'a> {
    /// The request must be refused, whatever the fail policy says.
    pub deny: bool,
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
    Grammar {
        text: Vec<u8>,
        expected: &'static str,
    },
}

impl<'a, V: Variables> Renderer<'a, V> {
    /// Fills `request` with the scope's `wanted` items, and `items` with the number of each item
    /// that went in, resources first. An item that is skipped is in neither.
    pub fn request(
        &mut self,
        scope: &'a Scope,
        wanted: impl Fn(usize) -> bool,
        request: &mut Request,
        items: &mut Vec<usize>,
    ) -> Result<(), Unusable<'a>> {
        request.clear();
        items.clear();
        let mut worst: Option<Unusable> = None;
        // Rendering goes on after a failure, because a later one may be a `deny`.
        let mut note = |unusable: Unusable<'a>, invalid| {
            if invalid != Invalid::Skip && worst.as_ref().is_none_or(|worst| !worst.deny) {
                worst = Some(Unusable { deny: invalid == Invalid::Deny, ..unusable });
            }
        };

        for item in (0..scope.items()).filter(|&item| wanted(item)) {
            let blocks = &mut request.blocks;
            let zone = scope.zones.get(item).map(|&zone| &self.config.zones[zone]);
            let invalid = zone.and_then(|zone| zone.invalid).unwrap_or(scope.invalid);
            let rendered = match zone {
                Some(zone) => {
                    self.resource(zone, invalid).map(|block| blocks.resources.push(block))
                }
                None => {
                    let guard = &self.config.guards[scope.guards[item - scope.zones.len()]];
                    self.guard(guard).map(|block| blocks.guards.push(block))
                }
            };
            match rendered {
                Ok(()) => items.push(item),
                Err(unusable) => note(unusable, invalid),
            }
        }
        if !items.is_empty() {
            scope.label.render(&mut self.variables, &mut request.label);
            if request.label.len() > MAX_LABEL {
                let fault = Fault::Size { size: request.label.len(), limit: MAX_LABEL };
                note(fault.of("the label of scope", &scope.name), scope.invalid);
                request.label.clear();
            }
        }
        worst.map_or(Ok(()), Err)
    }

    pub fn tracker(&mut self, tracker: &'a TrackerDef) -> Result<Tracker, Unusable<'a>> {
        if let Some(fixed) = tracker.fixed {
            return Ok(fixed);
        }
        self.name(&tracker.service, false)
            .map_err(|fault| fault.of("the service of tracker", &tracker.name))?;
        Ok(Tracker::new(self.scratch, tracker.settings))
    }

    /// The zone's `local_rate`, if it has one and that renders to a rate.
    pub fn local_rate(&mut self, zone: &Zone) -> Option<Rate> {
        self.value(zone.local_rate.as_ref()?, grammar::rate).ok()
    }

    fn resource(&mut self, zone: &'a Zone, invalid: Invalid) -> Result<Resource, Unusable<'a>> {
        if let Some(fixed) = zone.fixed {
            return Ok(fixed);
        }
        let of = |part| move |fault: Fault| fault.of(part, &zone.name);
        let rate = self.value(&zone.rate, grammar::rate).map_err(of("the rate of zone"))?;
        let cost = self.value(&zone.cost, grammar::cost).map_err(of("the cost of zone"))?;
        self.name(&zone.bucket, invalid != Invalid::Fail).map_err(of("the bucket of zone"))?;
        Ok(Resource::new(self.scratch, rate, cost))
    }

    fn guard(&mut self, guard: &'a GuardDef) -> Result<Guard, Unusable<'a>> {
        let threshold = self.value(&guard.threshold_ms, grammar::duration);
        let threshold_ms =
            threshold.map_err(|fault| fault.of("the threshold of guard", &guard.name))?;
        Ok(Guard::new(self.tracker(&self.config.trackers[guard.tracker])?, threshold_ms))
    }

    /// Renders a bucket or a service into `scratch`.
    fn name(&mut self, template: &Template, need_every_variable: bool) -> Result<(), Fault> {
        let whole = template.render(&mut self.variables, self.scratch);
        match self.scratch.len() {
            _ if need_every_variable && !whole => Err(Fault::EmptyVariable),
            1..=MAX_NAME => Ok(()),
            size => Err(Fault::Size { size, limit: MAX_NAME }),
        }
    }

    fn value<T: Copy>(&mut self, value: &Dynamic<T>, grammar: Grammar<T>) -> Result<T, Fault> {
        match value {
            Dynamic::Fixed(value) => Ok(*value),
            Dynamic::Rendered(template) => {
                template.render(&mut self.variables, self.scratch);
                grammar(self.scratch)
                    .map_err(|expected| Fault::Grammar { text: self.scratch.clone(), expected })
            }
        }
    }
}

impl Fault {
    fn of<'a>(self, part: &'static str, owner: &'a [u8]) -> Unusable<'a> {
        Unusable { deny: false, part, owner, fault: self }
    }
}

impl fmt::Display for Unusable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ", self.part, quoted(self.owner))?;
        match &self.fault {
            Fault::Size { size: 0, .. } => f.write_str("is empty"),
            Fault::Size { size, limit } => write!(f, "is {size} bytes; the limit is {limit}"),
            Fault::EmptyVariable => f.write_str("holds an empty variable"),
            Fault::Grammar { text, expected } => write!(f, "is {}, not {expected}", quoted(text)),
        }
    }
}
