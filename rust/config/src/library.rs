//! The arguments of the client library: the configuration's rules, applied to bytes instead of templates.

use std::ops::RangeInclusive;
use std::path::Path;

use ratelimitly_common::Connection;
use ratelimitly_decision::{Ask, Item, Name, Plan};
use ratelimitly_proto::{Guard, Resource, Tracker};

use crate::connection::ConnectionDraft;
use crate::definitions::{TRACKER_SETTINGS, read_tracker_settings, settle_buffer};
use crate::grammar;
use crate::mode::{ModeDraft, read_guard_mode};
use crate::model::{MAX_LABEL, MAX_NAME};
use crate::problem::Problem;
use crate::value::{Field, Value};

/// Reads a table of connection settings alone, and adds its warnings to `warnings`.
pub fn read_connection(
    table: &Value,
    folder: &Path,
    warnings: &mut Vec<Problem>,
) -> Result<Connection, Problem> {
    let table = Field::table(table);
    table.only(&ConnectionDraft::SETTINGS)?;
    let mut draft = ConnectionDraft::default();
    for name in ConnectionDraft::SETTINGS {
        table.optional(name, |field| draft.set(name, field, folder))?;
    }
    draft.check_usable("the client")?;
    draft.finish(warnings).ok_or_else(|| table.problem("needs a key"))
}

/// Replaces the contents of `plan` with `{ resources, guards, label }`.
pub fn read_plan(connection: &Connection, table: &Value, plan: &mut Plan) -> Result<(), Problem> {
    let table = Field::table(table);
    table.only(&["resources", "guards", "label"])?;
    plan.clear();
    add_resources(&table, 1, plan)?;
    if let Some(guards) = table.get("guards") {
        for (index, guard) in guards.items()?.enumerate() {
            let item = Item::open(Name::Guard(index), latency(connection, &guard)?);
            plan.items.push(Item { mode: read_guard_mode(&guard)?, ..item });
        }
    }
    if let Some(label) = table.get("label") {
        plan.label.extend_from_slice(sized(&label, 0..=MAX_LABEL)?);
    }
    Ok(())
}

/// Replaces the contents of `plan` with `{ resources }`, whose tokens may be 0.
pub fn read_resources(table: &Value, plan: &mut Plan) -> Result<(), Problem> {
    let table = Field::table(table);
    table.only(&["resources"])?;
    table.require("resources")?;
    plan.clear();
    add_resources(&table, 0, plan)
}

/// Like [`read_resources`], with a look at each bucket.
pub fn read_looks(table: &Value, plan: &mut Plan) -> Result<(), Problem> {
    read_resources(table, plan)?;
    for item in &mut plan.items {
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
    tracker(connection, &table)
}

fn add_resources(table: &Field, least_tokens: u32, plan: &mut Plan) -> Result<(), Problem> {
    let Some(resources) = table.get("resources") else { return Ok(()) };
    for (index, field) in resources.items()?.enumerate() {
        field.only(&[["bucket", "rate", "tokens"], ModeDraft::SETTINGS].concat())?;
        let resource = Resource::new(
            sized(&field.require("bucket")?, 1..=MAX_NAME)?,
            field.require("rate")?.parse(grammar::rate)?,
            field.optional("tokens", |tokens| tokens.number(least_tokens..=u32::MAX))?.unwrap_or(1),
        );
        let mode = ModeDraft::read(&field)?.finish(0);
        plan.items.push(Item { mode, ..Item::zone(index, resource) });
    }
    Ok(())
}

fn latency(connection: &Connection, field: &Field) -> Result<Ask, Problem> {
    field.only(&[&TRACKER_SETTINGS[..], &["threshold", "cache"]].concat())?;
    let threshold_ms = field.require("threshold")?.duration()?;
    Ok(Ask::Latency(Guard::new(tracker(connection, field)?, threshold_ms)))
}

fn tracker(connection: &Connection, field: &Field) -> Result<Tracker, Problem> {
    let mut settings = read_tracker_settings(field)?;
    settle_buffer(&mut settings, connection.protocol, Some(&connection.key))
        .map_err(|why| field.misuse(why))?;
    Ok(Tracker::new(sized(&field.require("service")?, 1..=MAX_NAME)?, settings))
}

fn sized<'a>(field: &Field<'a>, sizes: RangeInclusive<usize>) -> Result<&'a [u8], Problem> {
    Some(field.text()?)
        .filter(|text| sizes.contains(&text.len()))
        .ok_or_else(|| field.problem(format!("must be {} to {} bytes", sizes.start(), sizes.end())))
}
