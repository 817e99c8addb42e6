//! Buckets, bans and overrides in words.

use jiff::{SignedDuration, Timestamp};
use ratelimitly_common::redact;
use ratelimitly_proto::{Action, Effect, InForce, Resource, Response};
use ratelimitly_server::Control;

/// The lines that describe one bucket.
pub fn bucket(asked: Resource, response: &Response) -> Vec<String> {
    let usage = response.usages[0];
    let (rate, used) = usage.status.map_or((asked.rate, usage.used), |it| (it.rate, it.used));
    let effects = || response.in_force.iter().map(|it| it.effect);
    let is_blocked = effects().any(|it| it.is_none_or(|it| it == Effect::Block))
        && effects().all(|it| it != Some(Effect::Allow));
    let remaining = if is_blocked { 0 } else { rate.limit.saturating_sub(used) };
    let mut lines = match rate.window_ms {
        0 => vec!["nothing is counted in this bucket now".into()],
        _ => {
            vec![format!("used      {used}"), format!("remaining {remaining}")]
        }
    };
    if let Some(quota) = usage.status.filter(|status| status.is_quota()) {
        let end = Timestamp::from_second(quota.end_s.into()).unwrap_or_default();
        lines.push(format!("quota     {} until {end}", rate.limit));
    }
    lines.extend(response.in_force.iter().map(
        |InForce { effect, left_ms, note, .. }| match effect {
            Some(effect) => format!(
                "override  {} for {}{}",
                of_effect(*effect),
                duration(*left_ms),
                of_note(note)
            ),
            None => format!("ban       for {}", duration(*left_ms)),
        },
    ));
    lines
}

/// A line of `overrides`.
pub fn listed(InForce { bucket, effect, left_ms, note }: &InForce) -> String {
    format!(
        "{bucket}  {} for {}{}",
        effect.map_or("ban".into(), of_effect),
        duration(*left_ms),
        of_note(note)
    )
}

/// A line of the server's log. The note comes last, so that it can pass for nothing else.
pub fn logged(Control { action, resource, key_id, from }: &Control) -> String {
    let (what, note) = match action {
        Action::Grant => (format!("grant of {} tokens to", resource.tokens), ""),
        Action::Override { effect, for_ms, note } => {
            (format!("override {} for {} of", of_effect(*effect), duration(*for_ms)), &note[..])
        }
        Action::ClearOverride => ("end of the override of".into(), ""),
        _ => ("reset of".into(), ""),
    };
    format!(
        "control: {what} bucket {}, from {from} with key {key_id}{}",
        resource.id,
        of_note(note)
    )
}

fn of_effect(effect: Effect) -> String {
    match effect {
        Effect::Block => "block".into(),
        Effect::Allow => "allow".into(),
        Effect::Rate(rate) => format!("rate {rate}"),
    }
}

fn of_note(note: &str) -> String {
    if note.is_empty() { String::new() } else { format!(": {}", redact(note)) }
}

fn duration(ms: u64) -> String {
    format!("{:#}", SignedDuration::from_secs(ms.div_ceil(1000) as i64))
}
