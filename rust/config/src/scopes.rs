//! Scopes as they are written, and what they inherit.

use std::sync::Arc;

use indexmap::IndexSet;
use ratelimitly_engine::{Headers, RetryAfter};

use crate::definitions::{Definitions, Registry};
use crate::model::{ErrorPages, Invalid, MAX_LABEL, Scope, Status};
use crate::problem::Problem;
use crate::syntax::MAX_DEPTH;
use crate::template::Template;
use crate::value::{Field, Value};

pub(crate) const MAX_SCOPES: usize = 16_384;
/// Zones and guards in one scope. A datagram holds 39 at best.
const MAX_ITEMS: usize = 256;

/// What one scope names itself. The top level is a draft too, with options only.
#[derive(Default)]
pub(crate) struct ScopeDraft {
    pub parent: Option<usize>,
    pub rules: Option<Rules>,
    pub label: Option<Arc<Template>>,
    report: Option<Option<usize>>,
    headers: Option<Headers>,
    retry_after: Option<RetryAfter>,
    status: [Option<u16>; 3],
    dry_run: Option<bool>,
    invalid: Option<Invalid>,
    error_pages: Option<ErrorPages>,
}

#[derive(Default)]
pub(crate) struct Rules {
    zones: Vec<usize>,
    guards: IndexSet<usize>,
}

impl ScopeDraft {
    /// The settings that stand at the top as well as in a scope.
    pub const OPTIONS: [&str; 6] =
        ["headers", "retry_after", "status", "dry_run", "invalid", "error_pages"];

    /// Takes one of [`Self::OPTIONS`], `label` or `report`.
    pub fn set(
        &mut self,
        name: &str,
        field: &Field,
        defined: &mut Definitions,
    ) -> Result<(), Problem> {
        match name {
            "label" => {
                self.label =
                    Some(Template::read_within(field, MAX_LABEL, &mut defined.variables)?.into());
            }
            "report" => {
                self.report = Some(match field.value {
                    Value::Bool(false) => None,
                    _ if field.text()? == b"off" => None,
                    _ => Some(defined.trackers.find("tracker", field)?),
                });
            }
            "headers" => self.headers = Some(field.choice(&Headers::NAMES)?),
            "retry_after" => self.retry_after = Some(field.choice(&RetryAfter::NAMES)?),
            "dry_run" => self.dry_run = Some(field.flag()?),
            "invalid" => self.invalid = Some(field.choice(&Invalid::NAMES)?),
            "error_pages" => self.error_pages = Some(field.choice(&ErrorPages::NAMES)?),
            "status" => {
                const KINDS: [&str; 3] = ["limited", "shed", "unavailable"];
                if let Value::Number(code) = field.value {
                    return Err(field.misuse(format!("write {{ limited = {code} }} instead")));
                }
                field.only(&KINDS)?;
                for (status, kind) in self.status.iter_mut().zip(KINDS) {
                    // Anything lower would let the request through, or redirect it to nowhere.
                    *status = field.optional(kind, |status| status.number(400..=599))?;
                }
            }
            _ => return Err(field.misuse("is not a setting of a scope")),
        }
        Ok(())
    }

    pub fn add_rule(&mut self, rule: &Field, defined: &Definitions) -> Result<(), Problem> {
        let guards = if rule.in_file { "guard" } else { "guards" };
        rule.only(&["zone", "group", guards])?;
        let rules = self.rules.get_or_insert_default();
        let mut guarded = false;
        if let Some(guards) = rule.get(guards) {
            for guard in guards.items()? {
                rules.guards.insert(defined.guards.find("guard", &guard)?);
                guarded = true;
            }
        }
        match (rule.get("zone"), rule.get("group")) {
            (Some(_), Some(_)) => return Err(rule.problem("takes a zone or a group, not both")),
            (Some(zone), None) => rules.zones.push(defined.zones.find("zone", &zone)?),
            (None, Some(group)) => {
                rules.zones.extend(&defined.groups.0[defined.groups.find("group", &group)?].0)
            }
            (None, None) if guarded => {}
            (None, None) => return Err(rule.problem("needs a zone, a group or a guard")),
        }
        if rules.zones.len() + rules.guards.len() > MAX_ITEMS {
            return Err(
                rule.problem(format!("a scope may have at most {MAX_ITEMS} zones and guards"))
            );
        }
        Ok(())
    }

    /// Lays what this draft names over what it inherits.
    fn over(&self, parent: &Scope) -> Scope {
        let [limited, shed, unavailable] = self.status;
        let (zones, guards) = match &self.rules {
            Some(rules) => (rules.zones[..].into(), rules.guards.iter().copied().collect()),
            None => (parent.zones.clone(), parent.guards.clone()),
        };
        Scope {
            name: Default::default(),
            zones,
            guards,
            label: self.label.as_ref().unwrap_or(&parent.label).clone(),
            report: self.report.unwrap_or(parent.report),
            headers: self.headers.unwrap_or(parent.headers),
            retry_after: self.retry_after.unwrap_or(parent.retry_after),
            status: Status {
                limited: limited.unwrap_or(parent.status.limited),
                shed: shed.unwrap_or(parent.status.shed),
                unavailable: unavailable.unwrap_or(parent.status.unavailable),
            },
            dry_run: self.dry_run.unwrap_or(parent.dry_run),
            invalid: self.invalid.unwrap_or(parent.invalid),
            error_pages: self.error_pages.unwrap_or(parent.error_pages),
        }
    }
}

/// Fills in what every scope inherits. A parent may come after its child.
pub(crate) fn resolve(
    top: &ScopeDraft,
    drafts: &Registry<ScopeDraft>,
) -> Result<Vec<Scope>, Problem> {
    let draft = |index: usize| &drafts.0[index].0;
    let depth = |index| {
        std::iter::successors(Some(index), |&i| draft(i).parent).take(MAX_DEPTH + 1).count()
    };
    let mut order: Vec<_> = (0..drafts.0.len()).map(|index| (depth(index), index)).collect();
    order.sort_unstable();

    let top = top.over(&Scope::default());
    let mut scopes = vec![Scope::default(); order.len()];
    for (depth, index) in order {
        if depth > MAX_DEPTH {
            let message = format!("inherits from itself, or through more than {MAX_DEPTH} scopes");
            return Err(Problem::new(&drafts.0[index].1, message));
        }
        scopes[index] =
            draft(index).over(draft(index).parent.map_or(&top, |parent| &scopes[parent]));
    }
    for (scope, name) in scopes.iter_mut().zip(drafts.0.keys()) {
        scope.name = name.clone();
    }
    Ok(scopes)
}
