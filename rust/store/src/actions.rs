//! All that an operation can do to one bucket, other than charge it.

use ratelimitly_proto::{Action, Effect, Periods, Progress, Rate, Resource, Terms, Usage};

use crate::bucket::Bucket;
use crate::entry::{Count, Entry};
use crate::records::Override;
use crate::tables::{Tables, in_force};

/// What came of an action.
#[derive(Clone, Copy, Debug)]
pub struct Applied {
    pub progress: Progress,
    /// As it leaves the bucket.
    pub usage: Usage,
    pub has_changed: bool,
}

/// A store sees to it that this runs once for each operation. [`Action::Cancel`] is a refund here.
pub fn apply(tables: &mut impl Tables, action: &Action, asked: &Resource) -> Applied {
    let resource = complete(tables, asked);
    let mut entry = Entry::load(tables, &resource);
    let outcome = change(tables, action, &resource, &mut entry);
    if outcome == Ok(true) {
        entry.save(tables, resource.id);
    }
    // With terms, it is sure to be told its status.
    let resource = Resource { terms: resource.terms.or(Some(Terms::default())), ..resource };
    Applied {
        progress: outcome.err().unwrap_or_default(),
        usage: entry.usage(&resource, 0, 0, tables.unix_ms()),
        has_changed: outcome == Ok(true),
    }
}

/// Returns whether the entry has changed.
fn change(
    tables: &mut impl Tables,
    action: &Action,
    resource: &Resource,
    entry: &mut Entry,
) -> Result<bool, Progress> {
    let lacks_room = entry.is_new_quota() && tables.room_for_quotas() == 0;
    let is_counted = !matches!(entry.count, Count::None);
    let period = resource.periods().map(Periods::current);
    match action {
        // A host whose clock is ahead has admitted it to a period that is yet to come here.
        Action::Spend if period.is_some_and(|it| !it.has_begun(tables.unix_ms())) => {
            return Err(Progress::Later);
        }
        Action::Spend | Action::Grant if lacks_room => return Err(Progress::Full),
        Action::Read if in_force(tables, resource.id).next().is_some() => return Ok(false),
        Action::Read | Action::Grant if !is_counted => return Err(Progress::Unknown),
        Action::Spend if is_counted => entry.spend(resource.tokens),
        Action::Override { effect: Effect::Rate(rate), .. }
            if Bucket::new(*rate, 0, 0).is_none() =>
        {
            return Ok(false);
        }
        &Action::Refund { generation } if is_counted => {
            if generation.zip(entry.generation()).is_some_and(|(then, now)| then != now) {
                return Ok(false);
            }
            entry.refund(resource.tokens);
        }
        Action::Cancel if is_counted => entry.refund(resource.tokens),
        Action::Reset => return Ok(entry.reset()),
        Action::Grant => entry.grant(resource.tokens),
        Action::Override { effect, for_ms, note } => {
            let until_ms = tables.now_ms().saturating_add((*for_ms).max(1));
            let mut changed = *entry;
            changed.set_override(Some(Override { until_ms, effect: *effect, bucket: None }));
            if !changed
                .overridden
                .is_some_and(|it| tables.put_override(resource.id, it, Some(note)))
            {
                return Err(Progress::Full);
            }
            *entry = changed;
        }
        Action::ClearOverride => {
            let Some(ended) = entry.overridden.take() else { return Ok(false) };
            tables.put_override(resource.id, Override { until_ms: 0, ..ended }, Some(""));
            entry.keep_marks();
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Fills in a resource that was named [by its ID](Resource::by_id), from what is stored.
fn complete(tables: &impl Tables, asked: &Resource) -> Resource {
    if *asked != Resource::by_id(asked.id, asked.tokens) {
        return *asked;
    }
    let Some(quota) = tables.quota(asked.id) else {
        return Resource {
            rate: tables.bucket(asked.id).map(Bucket::rate).unwrap_or_default(),
            ..*asked
        };
    };
    let terms = Terms { ban_ms: 0, periods: Some(Periods::only(quota.period)) };
    let rate = Rate { limit: quota.limit, window_ms: quota.period.length_ms() };
    Resource { rate, terms: Some(terms), ..*asked }
}
