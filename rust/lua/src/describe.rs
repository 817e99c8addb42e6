//! What the Lua layer needs to know, as plain tables. Indexes count from 1.

use mlua::{IntoLua, Lua, Result, Table};
use ratelimitly_client::{ConnectionNotice, Notice, longest_wait};
use ratelimitly_common::{Cause, Store};
use ratelimitly_config::{Config, ErrorPages, Problem, Scope, Source, Variable};
use ratelimitly_host::Health;
use serde_json::json;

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

pub fn constants(lua: &Lua) -> Result<Table> {
    let causes = lua.create_table()?;
    for cause in Cause::ALL {
        causes.raw_set(
            cause.name(),
            table!(lua, { fault: cause.is_fault(), lasting: cause.is_lasting(), text: cause.text() })?,
        )?;
    }
    table!(lua, { version: env!("CARGO_PKG_VERSION"), causes: causes })
}

/// For the error log.
pub fn lines(lua: &Lua, lines: Vec<(Cause, String)>) -> Result<Table> {
    list(lua, lines, |(cause, text)| table!(lua, { cause: cause.name(), text: text }))
}

pub fn config(lua: &Lua, config: &Config) -> Result<Table> {
    let variables = list(lua, &config.variables, |variable| match variable {
        Variable::Named(name) => lua.pack(&name[..]),
        Variable::Capture(number) => lua.pack(*number),
    })?;
    let trackers = list(lua, &config.trackers, |tracker| {
        table!(lua, {
            upstream: tracker.source == Source::Upstream || tracker.is_counted,
            slots: from_one(tracker.service.slots()),
        })
    })?;
    table!(lua, {
        warnings: texts(&config.warnings),
        notes: texts(&config.notes),
        variables: variables,
        trackers: trackers,
        scope_list: list(lua, &config.scopes, |each| scope(lua, config, each))?,
    })
}

pub fn session(lua: &Lua, index: usize, store: &Store) -> Result<Table> {
    // A trip has one horizon more for a request that was sent at the last moment, and one for a
    // thread that is late. A zone with `cost=0` takes a trip of its own.
    let patience = store.connection().map(|config| {
        2.0 * (longest_wait(&config.policy) + 2 * config.policy.horizon()).as_secs_f64()
    });
    table!(lua, { index: index, patience: patience, is_embedded: *store == Store::Embedded })
}

/// Whether any worker is ready, and the JSON of `status()`.
pub fn status(workers: &[Option<Health>]) -> (bool, String) {
    let describe = |(id, health): (usize, &Option<Health>)| {
        let Health { servers, ready, breaker_open, .. } = health.unwrap_or_default();
        let pid = health.map(|health| health.pid);
        json!({ "breaker_open": breaker_open, "id": id, "pid": pid, "ready": ready, "servers": servers })
    };
    let ready = workers.iter().flatten().any(|worker| worker.ready);
    let workers: Vec<_> = workers.iter().enumerate().map(describe).collect();
    (
        ready,
        json!({ "ready": ready, "version": env!("CARGO_PKG_VERSION"), "workers": workers })
            .to_string(),
    )
}

pub fn notice(
    lua: &Lua,
    ConnectionNotice { connection, notice }: ConnectionNotice,
) -> Result<Table> {
    let (kind, cause, text) = match notice {
        Notice::Problem { cause, text } => ("problem", Some(cause), Some(text)),
        Notice::Recovered { cause } => ("recovered", Some(cause), None),
        Notice::Debug(text) => ("debug", None, Some(text)),
        Notice::Closed => ("closed", None, None),
    };
    table!(lua, { kind: kind, client: &*connection.text, connection: connection.number, cause: cause.map(Cause::name), text: text })
}

fn scope(lua: &Lua, config: &Config, scope: &Scope) -> Result<Table> {
    table!(lua, {
        name: scope.name.clone(),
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

pub fn texts(problems: &[Problem]) -> Vec<String> {
    problems.iter().map(Problem::to_string).collect()
}
