//! What the Lua layer needs to know, as plain tables. Indexes count from 1.

use mlua::{Function, IntoLua, Lua, Result, Table};
use ratelimitly_client::{LinkNotice, Notice, longest_wait};
use ratelimitly_common::{Cause, Connection};
use ratelimitly_config::{Config, ErrorPages, Problem, Scope, Source, Variable};
use ratelimitly_decision::{By, Charge};
use ratelimitly_proto::{Id, Rate};

use crate::desk::Channel;

pub fn list<T, V: IntoLua>(
    lua: &Lua,
    items: impl IntoIterator<Item = T>,
    describe: impl Fn(T) -> Result<V>,
) -> Result<Table> {
    let list = lua.create_table()?;
    for item in items {
        list.raw_push(describe(item)?)?;
    }
    Ok(list)
}

/// The value, or `nil` and the problem.
pub fn result<T>(
    lua: &Lua,
    result: std::result::Result<T, Problem>,
) -> Result<std::result::Result<T, Table>> {
    Ok(match result {
        Ok(value) => Ok(value),
        Err(problem) => Err(table!(lua, { text: problem.to_string(), misuse: problem.misuse })?),
    })
}

pub fn causes(lua: &Lua) -> Result<Table> {
    let causes = lua.create_table()?;
    for cause in Cause::all() {
        causes.raw_set(
            cause.name(),
            table!(lua, { fault: cause.is_fault(), lasting: cause.is_lasting(), text: cause.text() })?,
        )?;
    }
    Ok(causes)
}

pub fn config(lua: &Lua, config: &Config) -> Result<Table> {
    let variables = list(lua, &config.variables, |variable| match variable {
        Variable::Named(name) => lua.pack(&name[..]),
        Variable::Capture(number) => lua.pack(*number),
    })?;
    let trackers = list(lua, &config.trackers, |tracker| {
        table!(lua, {
            upstream: tracker.source == Source::Upstream,
            slots: from_one(tracker.service.slots()),
        })
    })?;
    let bills = config.zones.iter().any(|zone| zone.final_cost.is_some());
    // A zone that costs nothing is asked for ahead of the others.
    let trips = if bills { 2 } else { 1 };
    let settings = config.connection.as_ref();
    table!(lua, {
        connection: settings.map(|settings| connection(lua, settings, trips, &[])).transpose()?,
        bills: bills,
        warnings: texts(&config.warnings),
        notes: texts(&config.notes),
        variables: variables,
        trackers: trackers,
        scope_list: list(lua, &config.scopes, |each| scope(lua, config, each))?,
    })
}

/// `trips` is the most round trips that a request may wait for, one after the other.
pub fn connection(
    lua: &Lua,
    connection: &Connection,
    trips: u32,
    warnings: &[Problem],
) -> Result<Table> {
    let dns_name = connection.servers.dns_name();
    // One horizon for a request that was sent at the last moment, and one for a thread that is late.
    let patience = trips * (longest_wait(&connection.policy) + 2 * connection.policy.horizon());
    table!(lua, { patience: patience.as_secs_f64(), dns_name: dns_name, warnings: texts(warnings) })
}

pub fn health(lua: &Lua, channel: &Channel) -> Result<Table> {
    let health = channel.link.health();
    let decisions = By::ALL.map(By::name).into_iter().zip(channel.decisions.take());
    let stats = &health.stats;
    table!(lua, {
        ready: health.ready,
        breaker_open: health.breaker_open,
        server_count: health.servers.len(),
        servers: health.servers.to_string(),
        decisions: lua.create_table_from(decisions)?,
        replays: stats.replays,
        dropped_invalid: stats.dropped_invalid,
        dropped_unexpected: stats.dropped_unexpected,
        reports_sent: stats.reports_sent,
        reports_dropped: stats.reports_dropped,
        durations: stats.durations,
        duration_sum_us: stats.duration_sum_us,
    })
}

pub fn notice(lua: &Lua, LinkNotice { link, notice }: LinkNotice) -> Result<Table> {
    let (kind, cause, text) = match notice {
        Notice::Problem { cause, text } => ("problem", Some(cause), Some(text)),
        Notice::Recovered { cause } => ("recovered", Some(cause), None),
        Notice::Debug(text) => ("debug", None, Some(text)),
        Notice::Closed => ("closed", None, None),
    };
    table!(lua, { kind: kind, client: &*link.text, link: link.number, cause: cause.map(Cause::name), text: text })
}

/// Tokens to take from the host's own count of a bucket.
pub fn charge(lua: &Lua, bucket: Id, rate: Rate, tokens: u32) -> Result<Table> {
    let key = [&bucket.0[..], &rate.window_ms.to_le_bytes()].concat();
    table!(lua, {
        key: lua.create_string(key)?,
        tokens: tokens,
        limit: rate.limit,
        window_ms: rate.window_ms,
    })
}

/// Has Lua's `take` make every charge or none, and notes which counts were exhausted.
pub fn charge_locally(lua: &Lua, take: &Function, charges: &mut [Charge]) -> Result<()> {
    let tables =
        list(lua, charges.iter(), |each| charge(lua, each.bucket, each.rate, each.tokens))?;
    take.call::<()>(&tables)?;
    for (charge, table) in charges.iter_mut().zip(tables.sequence_values::<Table>()) {
        charge.exhausted_s = table?.raw_get("exhausted_s")?;
    }
    Ok(())
}

fn scope(lua: &Lua, config: &Config, scope: &Scope) -> Result<Table> {
    table!(lua, {
        name: scope.name.clone(),
        utf8_name: scope.name.to_string(),
        asks: scope.items() > 0,
        dry_run: scope.dry_run,
        limits_error_pages: scope.error_pages == ErrorPages::Limit,
        slots: from_one(config.slots(scope)),
        bucket_slots: from_one(config.bucket_slots(scope)),
        report: scope.report.map(|tracker| tracker + 1),
    })
}

pub fn from_one(indexes: impl IntoIterator<Item = usize>) -> Vec<usize> {
    indexes.into_iter().map(|index| index + 1).collect()
}

fn texts(problems: &[Problem]) -> Vec<String> {
    problems.iter().map(Problem::to_string).collect()
}
