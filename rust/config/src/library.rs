//! The arguments of the client library: the configuration's rules, applied to bytes instead of templates.

use std::ops::RangeInclusive;
use std::path::Path;

use ratelimitly_common::Connection;
use ratelimitly_decision::{Ask, Fail, Item, Name, Plan};
use ratelimitly_proto::{ApiKey, Guard, Protocol, Resource, Tracker};

use crate::burst::read_burst;
use crate::connection::ConnectionDraft;
use crate::definitions::{TRACKER_SETTINGS, new_tracker, read_tracker_settings, settle_buffer};
use crate::grammar;
use crate::mode::{ModeDraft, read_guard_mode};
use crate::model::{MAX_LABEL, MAX_NAME};
use crate::problem::{Problem, printable};
use crate::value::{Field, Value};

const RESOURCE_SETTINGS: [&str; 9] =
    ["bucket", "rate", "tokens", "name", "burst", "dry_run", "cache", "lease", "credit"];

/// What `new` is given.
pub struct Settings {
    pub connection: Connection,
    pub fail: Option<Fail>,
    pub warnings: Vec<Problem>,
}

/// A relative path starts at `folder`.
pub fn read_settings(table: &Value, folder: &Path) -> Result<Settings, Problem> {
    let table = Field::table(table);
    let (draft, fail) = read_draft(&table, folder)?;
    draft.check_usable("the client")?;
    let mut warnings = Vec::new();
    let connection = draft.finish(&mut warnings).ok_or_else(|| table.problem("needs a key"))?;
    Ok(Settings { connection, fail, warnings })
}

/// Finds what is wrong with settings and a request, as far as that can be told where the key may
/// not be at hand.
pub fn validate(settings: &Value, request: &Value) -> Result<(), Problem> {
    let (draft, _) = read_draft(&Field::table(settings), Path::new(""))?;
    let (request, mut plan) = (Field::table(request), Plan::default());
    read_request(draft.protocol, draft.key.as_ref(), &request, &mut plan)?;
    let Some(key) = &draft.key else { return Ok(()) };
    draft.check_usable("the client")?;
    let windows = plan.items.iter().filter_map(Item::resource).map(|asked| asked.rate.window_ms);
    match (windows.enumerate().find(|&(_, ms)| !key.quotas.allows_window(ms)), key.quotas.window_ms)
    {
        (Some((index, window)), Some(quota)) => Err(Problem::new(
            format_args!("resources[{}].rate", index + 1),
            format!("the window of {window}ms exceeds the key's quota of {quota}ms"),
        )),
        _ => Ok(()),
    }
}

/// Replaces the contents of `plan` with `{ resources, guards, label }`. Returns what each item is
/// called, in printable ASCII. An item's [`Name`] holds its own index.
pub fn read_plan(
    connection: &Connection,
    table: &Value,
    plan: &mut Plan,
) -> Result<Vec<String>, Problem> {
    read_request(connection.protocol, Some(&connection.key), &Field::table(table), plan)
}

/// Replaces the contents of `plan` with `{ resources }`, whose tokens may be 0.
pub fn read_resources(table: &Value, plan: &mut Plan) -> Result<(), Problem> {
    let table = Field::table(table);
    table.only(&["resources"])?;
    plan.clear();
    for (index, field) in table.require("resources")?.items()?.enumerate() {
        plan.items.push(resource(index, &field, 0)?);
    }
    Ok(())
}

/// Like [`read_resources`], with a look at each bucket.
pub fn read_looks(table: &Value, plan: &mut Plan) -> Result<(), Problem> {
    read_resources(table, plan)?;
    for item in &mut plan.items {
        item.trial = false;
        if let Ask::Tokens { resource, .. } = &mut item.ask {
            resource.tokens = 0;
        }
    }
    Ok(())
}

/// Reads `{ service }`, with any tracker settings.
pub fn read_tracker(connection: &Connection, table: &Value) -> Result<Tracker, Problem> {
    let table = Field::table(table);
    table.only(&TRACKER_SETTINGS)?;
    tracker(connection.protocol, Some(&connection.key), &table)
}

fn read_draft(table: &Field, folder: &Path) -> Result<(ConnectionDraft, Option<Fail>), Problem> {
    table.only(&[&ConnectionDraft::SETTINGS[..], &["fail"]].concat())?;
    let mut draft = ConnectionDraft::default();
    for name in ConnectionDraft::SETTINGS {
        table.optional(name, |field| match name {
            // A secret store often gives a key back with its newline.
            "auth_key" => {
                let key = Value::text(field.text()?.trim_ascii());
                draft.set(name, &Field::directive(&key, name), folder)
            }
            _ => draft.set(name, field, folder),
        })?;
    }
    Ok((draft, table.optional("fail", |fail| fail.choice(&Fail::NAMES))?))
}

fn read_request(
    protocol: Option<Protocol>,
    key: Option<&ApiKey>,
    table: &Field,
    plan: &mut Plan,
) -> Result<Vec<String>, Problem> {
    table.only(&["resources", "guards", "label"])?;
    plan.clear();
    let mut names = Vec::new();
    if let Some(resources) = table.get("resources") {
        for field in resources.items()? {
            plan.items.push(resource(names.len(), &field, 1)?);
            names.push(name(&field)?);
        }
    }
    if let Some(guards) = table.get("guards") {
        for field in guards.items()? {
            field.only(&[&TRACKER_SETTINGS[..], &["threshold", "name", "cache"]].concat())?;
            let threshold_ms = field.require("threshold")?.duration()?;
            let ask = Ask::Latency(Guard::new(tracker(protocol, key, &field)?, threshold_ms));
            let item = Item::open(Name::Guard(names.len()), ask);
            plan.items.push(Item { mode: read_guard_mode(&field)?, ..item });
            names.push(name(&field)?);
        }
    }
    if let Some(label) = table.get("label") {
        plan.label.extend_from_slice(sized(&label, 0..=MAX_LABEL)?);
    }
    Ok(names)
}

fn resource(index: usize, field: &Field, least_tokens: u32) -> Result<Item, Problem> {
    field.only(&RESOURCE_SETTINGS)?;
    let bucket = field.require("bucket")?;
    let bucket = sized(&bucket, 1..=MAX_NAME)?;
    let rate = field.require("rate")?.parse(grammar::rate_or_zero)?;
    let scaled = read_burst(field, [rate])?.and_then(|burst| rate.with_burst(burst));
    let tokens = field.optional("tokens", |tokens| tokens.number(least_tokens..=u32::MAX))?;
    Ok(Item {
        written_rate: scaled.and(Some(rate)),
        mode: ModeDraft::read(field)?.finish(0),
        trial: field.optional("dry_run", |dry_run| dry_run.flag())?.unwrap_or(false),
        ..Item::zone(index, Resource::new(bucket, scaled.unwrap_or(rate), tokens.unwrap_or(1)))
    })
}

/// Without a name it is called by its place, such as `resources[1]`: a bucket may hold a credential.
fn name(item: &Field) -> Result<String, Problem> {
    let given = item.optional("name", |name| sized(name, 1..=MAX_NAME).map(printable))?;
    Ok(given.unwrap_or_else(|| item.to_string()))
}

fn tracker(
    protocol: Option<Protocol>,
    key: Option<&ApiKey>,
    field: &Field,
) -> Result<Tracker, Problem> {
    let mut settings = read_tracker_settings(field)?;
    settle_buffer(&mut settings, protocol, key).map_err(|why| field.misuse(why))?;
    Ok(new_tracker(sized(&field.require("service")?, 1..=MAX_NAME)?, settings, protocol))
}

fn sized<'a>(field: &Field<'a>, sizes: RangeInclusive<usize>) -> Result<&'a [u8], Problem> {
    Some(field.text()?)
        .filter(|text| sizes.contains(&text.len()))
        .ok_or_else(|| field.problem(format!("must be {} to {} bytes", sizes.start(), sizes.end())))
}
