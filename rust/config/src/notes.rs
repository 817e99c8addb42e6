//! Notes: what works as it is written, but seldom as it was meant.

use std::collections::HashMap;

use ratelimitly_engine::Fail;
use ratelimitly_proto::ApiKey;
use ratelimitly_store::tracker;

use crate::assumptions::Assumptions;
use crate::connection::ConnectionDraft;
use crate::definitions::{Definitions, Registry};
use crate::model::{Invalid, Scope, TrackerDef, Zone};
use crate::problem::{Problem, quoted};
use crate::scopes::ScopeDraft;
use crate::template::{Template, Variable};

/// Why servers may be silent for a key of format 2.
pub const NEWER_KEY: &str = "the key is of format 2, whose servers may expect a newer protocol \
    than the 1 and 2 that this client speaks";

/// `scopes` are those of `written`, with what they inherit.
pub(crate) fn notes(
    connection: &ConnectionDraft,
    defined: &Definitions,
    written: &Registry<ScopeDraft>,
    scopes: &[Scope],
    fail: Fail,
    assumed: &Assumptions,
) -> Vec<Problem> {
    let key = connection.key_in_use();
    let mut notes = Vec::new();
    let mut note = |place: &str, message: Option<String>| {
        notes.extend(message.map(|message| Problem::new(place, message)));
    };

    if key.is_some_and(|key| key.format == 2) {
        let advice = format!("{NEWER_KEY}; try it with `ratelimitly doctor`");
        note(&connection.key_place, Some(advice));
    }
    let mut counts = HashMap::new();
    for (zone, place) in defined.zones.0.values() {
        // Zones that differ in cost or delay are the way to draw on one count in two ways.
        let count = (
            &zone.bucket,
            &zone.key,
            zone.limit.rate(),
            zone.burst,
            zone.limit.quota().map(|it| it.unit),
        );
        let first =
            *counts.entry((count, &zone.cost, &zone.final_cost, zone.delay)).or_insert(zone);
        note(place, (first.name != zone.name).then(|| shares_a_count(first)));
        note(place, never_passes(zone));
        note(place, is_rounded(zone));
    }
    for (tracker, place) in defined.trackers.0.values() {
        note(place, never_trips(tracker, key));
    }
    let escape = |index: usize| escape_variable(&scopes[index], defined, assumed);
    for (index, (written, place)) in written.0.values().enumerate() {
        let is_news = |variable: &&Variable| written.parent.and_then(escape) != Some(variable);
        let variable = escape(index).filter(|_| fail == Fail::Open).filter(is_news);
        note(place, variable.map(|variable| can_escape(&assumed.describe(variable))));
    }
    notes
}

fn shares_a_count(first: &Zone) -> String {
    format!(
        "has the bucket and the {} of zone {}, so they share one count; put a word of its own in \
         each bucket, or use one zone",
        if first.limit.quota().is_some() { "period" } else { "rate" },
        quoted(&first.name)
    )
}

fn never_passes(zone: &Zone) -> Option<String> {
    let size =
        zone.burst.map(|burst| burst + 1).or(zone.limit.fixed_rate().map(|rate| rate.limit))?;
    let cost = zone.cost.fixed().filter(|&cost| cost > size)?;
    Some(format!(
        "a request costs {cost} and the bucket holds {size}, so none can ever pass; use a longer \
         window or a larger burst"
    ))
}

fn is_rounded(zone: &Zone) -> Option<String> {
    let (written, wire) = (zone.limit.fixed_rate()?.per_second(), zone.wire_rate()?.per_second());
    ((wire / written - 1.0).abs() > 0.01).then(|| {
        format!(
            "the window is rounded to whole milliseconds, so the bucket refills at {wire:.1} a \
             second, not {written:.1}; a larger burst comes nearer"
        )
    })
}

fn never_trips(tracker: &TrackerDef, key: Option<&ApiKey>) -> Option<String> {
    let settings = tracker.settings;
    let quota = key.map_or(u32::MAX, |key| key.quotas.buffer_size);
    let (kept, needed) = (tracker::room(settings).min(quota), settings.min_samples);
    (kept < needed).then(|| {
        format!(
            "a guard needs {needed} samples and only {kept} are kept, so on the local server none \
             can ever trip; lower min_sample_threshold"
        )
    })
}

/// A variable with which a client can make one of the scope's zones or guards unusable, under `invalid fail`.
fn escape_variable<'a>(
    scope: &Scope,
    defined: &'a Definitions,
    assumed: &Assumptions,
) -> Option<&'a Variable> {
    if scope.dry_run || scope.items() == 0 {
        return None;
    }
    let mut templates: Vec<Option<&Template>> = Vec::new();
    for (zone, _) in scope.zones.iter().map(|&zone| &defined.zones.0[zone]) {
        if !zone.dry_run && zone.invalid.unwrap_or(scope.invalid) == Invalid::Fail {
            templates.push(Some(&zone.bucket));
            templates.extend(zone.limit.templates());
        }
    }
    if scope.invalid == Invalid::Fail {
        for (guard, _) in scope.guards.iter().map(|&guard| &defined.guards.0[guard]) {
            let (tracker, _) = &defined.trackers.0[guard.tracker];
            templates.extend([Some(&tracker.service), guard.threshold_ms.template()]);
        }
    }
    let slots = templates.into_iter().flatten().flat_map(Template::slots);
    slots
        .map(|slot| &defined.variables[slot])
        .find(|variable| assumed.client_source(variable).is_some())
}

fn can_escape(variable: &str) -> String {
    format!(
        "a client can escape the zone or guard that uses {variable} by making it too long or \
         malformed, under fail open and invalid fail; set invalid to deny"
    )
}
