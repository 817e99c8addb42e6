//! The arguments of the client library: the configuration's rules, applied to bytes instead of templates.

use std::ops::RangeInclusive;
use std::path::Path;

use ratelimitly_common::Connection;
use ratelimitly_proto::{Guard, Request, Resource, Tracker};

use crate::connection::ConnectionDraft;
use crate::definitions::{TRACKER_SETTINGS, read_tracker_settings, settle_buffer};
use crate::grammar;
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

/// Reads `{ resources, guards, label }`.
pub fn read_request(
    connection: &Connection,
    table: &Value,
    request: &mut Request,
) -> Result<(), Problem> {
    let table = Field::table(table);
    table.only(&["resources", "guards", "label"])?;
    request.clear();
    if let Some(resources) = table.get("resources") {
        for resource in resources.items()? {
            resource.only(&["bucket", "rate", "tokens"])?;
            request.blocks.resources.push(Resource::new(
                sized(&resource.require("bucket")?, 1..=MAX_NAME)?,
                resource.require("rate")?.parse(grammar::rate)?,
                resource.optional("tokens", |tokens| tokens.number(1..=u16::MAX))?.unwrap_or(1),
            ));
        }
    }
    if let Some(guards) = table.get("guards") {
        for guard in guards.items()? {
            guard.only(&[&TRACKER_SETTINGS[..], &["threshold"]].concat())?;
            let threshold_ms = guard.require("threshold")?.duration()?;
            request.blocks.guards.push(Guard::new(tracker(connection, &guard)?, threshold_ms));
        }
    }
    if let Some(label) = table.get("label") {
        request.label.extend_from_slice(sized(&label, 0..=MAX_LABEL)?);
    }
    Ok(())
}

/// Reads `{ service }`, with any tracker settings.
pub fn read_tracker(connection: &Connection, table: &Value) -> Result<Tracker, Problem> {
    let table = Field::table(table);
    table.only(&TRACKER_SETTINGS)?;
    tracker(connection, &table)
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
