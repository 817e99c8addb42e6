//! Warnings: what is accepted at load but can be seen there to fail later.

use ratelimitly_proto::{Action, ApiKey, Guard, Id, Operation, Rate, Request, Resource, Tracker};

use crate::connection::ConnectionDraft;
use crate::definitions::{Definitions, Registry};
use crate::model::{MAX_LABEL, MAX_NAME, Scope};
use crate::problem::Problem;
use crate::scopes::ScopeDraft;
use crate::template::Template;

/// The newest official clients refuse more resources or guards than this.
const ADVISED_BLOCKS: usize = 16;

/// `scopes` are those of `written`, with what they inherit.
pub(crate) fn warnings(
    connection: &ConnectionDraft,
    defined: &Definitions,
    written: &Registry<ScopeDraft>,
    scopes: &[Scope],
) -> Vec<Problem> {
    let key = connection.key_in_use();
    let mut warnings = Vec::new();
    let mut warn = |place: &str, messages: &[Option<String>]| {
        warnings.extend(messages.iter().flatten().map(|message| Problem::new(place, message)));
    };

    for (zone, place) in defined.zones.0.values() {
        let over_quota = key.zip(zone.wire_rate()).and_then(|(key, Rate { window_ms: window, .. })| {
            let quota = key.quotas.window_ms.filter(|_| !key.quotas.allows_window(window))?;
            Some(format!("the window of {window}ms exceeds the key's quota of {quota}ms; its requests will fail"))
        });
        let credit = key.map_or(0, |_| u32::from(zone.mode.credit));
        let unused_credit = zone.cost.fixed().filter(|&cost| credit > 0 && credit < cost).map(|cost| {
            format!("credit counts tokens, and {credit} is less than the cost of {cost}; every request will wait")
        });
        warn(place, &[over_quota, unused_credit, never_fits("bucket", &zone.bucket, MAX_NAME)]);
    }

    for (tracker, place) in defined.trackers.0.values() {
        let over_quota = key.filter(|key| !key.quotas.allows_buffer(tracker.settings.buffer_size)).map(|key| {
            let quota = key.quotas.buffer_size;
            format!("buffer_size exceeds the key's quota of {quota}; its guards will fail and its reports be dropped")
        });
        warn(place, &[over_quota, never_fits("service", &tracker.service, MAX_NAME)]);
    }

    for (scope, (written, place)) in scopes.iter().zip(written.0.values()) {
        if written.rules.is_some() || written.label.is_some() {
            warn(
                place,
                &[
                    key.and_then(|key| too_large(defined, scope, key)),
                    never_fits("label", &scope.label, MAX_LABEL),
                ],
            );
        }
    }
    warnings
}

fn never_fits(what: &str, template: &Template, limit: usize) -> Option<String> {
    (template.least_size() > limit).then(|| {
        format!("the {what} will always render to more than {limit} bytes, and be invalid")
    })
}

fn too_large(defined: &Definitions, scope: &Scope, key: &ApiKey) -> Option<String> {
    let guard = scope.guards.first().map(|&guard| {
        let tracker = &defined.trackers.0[defined.guards.0[guard].0.tracker].0;
        Guard::new(Tracker::new(b"", tracker.settings), 1)
    });
    // A zone in a dry run has a datagram of its own.
    let mut zones =
        scope.zones.iter().map(|&zone| &defined.zones.0[zone].0).filter(|zone| !zone.dry_run);
    let (resources, guards) = (zones.clone().count(), scope.guards.len());
    let mut smallest = Request::new(
        guard.map_or_else(Vec::new, |guard| vec![guard; guards]),
        vec![Resource::never_granted(); resources],
    );
    let operation = Operation { id: Id([0; 16]), action: Action::Charge };
    smallest.operation = zones.any(|zone| zone.terms.is_some()).then_some(operation);
    let counts = format!("a request with {resources} resources and {guards} guards");
    if smallest.size() > key.auth.max_pdu() {
        return Some(format!("{counts} is too large for a datagram; what does not fit will fail"));
    }
    smallest.label = vec![0; scope.label.least_size()];
    if smallest.size() > key.auth.max_pdu() {
        Some(format!("{counts} is too large for a datagram with its label, which will be left out"))
    } else {
        (resources.max(guards) > ADVISED_BLOCKS).then(|| {
            format!("{counts} is sent, but the official clients refuse more than {ADVISED_BLOCKS} of either")
        })
    }
}
