//! What the Lua layer needs to know, as plain tables. Indexes count from 1.

use mlua::{Lua, Result, Table, Value};
use ratelimitly_client::Health;
use ratelimitly_common::{Connection, Servers};
use ratelimitly_config::{Config, Fail, Headers, Problem, Scope, Source, Variable};

macro_rules! table {
    ($lua:expr, { $($key:ident: $value:expr),* $(,)? }) => {{
        let table = $lua.create_table()?;
        $(table.raw_set(stringify!($key), $value)?;)*
        Ok(table)
    }};
}

pub fn config(lua: &Lua, config: &Config) -> Result<Table> {
    let variables = config.variables.iter().map(|variable| match variable {
        Variable::Named(name) => lua.pack(&name[..]),
        Variable::Capture(number) => lua.pack(*number),
    });
    let trackers = config.trackers.iter().map(|tracker| {
        table!(lua, { upstream: tracker.source == Source::Upstream, slots: from_one(tracker.service.slots()) })
    });
    let zone_names = config.zones.iter().map(|zone| zone.name.clone());
    table!(lua, {
        fail: name(&Fail::NAMES, config.fail),
        connection: config.connection.as_ref().map(|settings| connection(lua, settings, &[])).transpose()?,
        warnings: texts(&config.warnings),
        variables: variables.collect::<Result<Vec<Value>>>()?,
        zone_names: zone_names.collect::<Vec<_>>(),
        trackers: trackers.collect::<Result<Vec<_>>>()?,
        scope_list: config.scopes.iter().map(|each| scope(lua, config, each)).collect::<Result<Vec<_>>>()?,
    })
}

pub fn connection(lua: &Lua, connection: &Connection, warnings: &[Problem]) -> Result<Table> {
    let dns_name = match &connection.servers {
        Servers::Discovered { name, .. } => Some(&name[..]),
        Servers::Fixed(_) => None,
    };
    table!(lua, { horizon: connection.policy.horizon().as_secs_f64(), dns_name: dns_name, warnings: texts(warnings) })
}

pub fn health(lua: &Lua, health: &Health) -> Result<Table> {
    let stats = &health.stats;
    table!(lua, {
        ready: health.ready,
        breaker_open: health.breaker_open,
        server_count: health.servers.len(),
        servers: health.servers.to_string(),
        replays: stats.replays,
        dropped_invalid: stats.dropped_invalid,
        dropped_unexpected: stats.dropped_unexpected,
        reports_sent: stats.reports_sent,
        reports_dropped: stats.reports_dropped,
        durations: stats.durations,
        duration_sum_us: stats.duration_sum_us,
    })
}

fn scope(lua: &Lua, config: &Config, scope: &Scope) -> Result<Table> {
    let status = scope.status;
    table!(lua, {
        name: scope.name.clone(),
        utf8_name: scope.name.to_string(),
        zones: from_one(scope.zones.iter().copied()),
        guards: from_one(scope.guards.iter().copied()),
        slots: from_one(config.slots(scope)),
        report: scope.report.map(|tracker| tracker + 1),
        headers: (scope.headers != Headers::Off).then(|| name(&Headers::NAMES, scope.headers)),
        dry_run: scope.dry_run,
        status: lua.create_table_from([
            ("limited", status.limited),
            ("shed", status.shed),
            ("unavailable", status.unavailable),
        ])?,
    })
}

fn from_one(indexes: impl IntoIterator<Item = usize>) -> Vec<usize> {
    indexes.into_iter().map(|index| index + 1).collect()
}

fn texts(problems: &[Problem]) -> Vec<String> {
    problems.iter().map(Problem::to_string).collect()
}

fn name<T: PartialEq>(names: &[(&'static str, T)], value: T) -> Option<&'static str> {
    names.iter().find(|(_, named)| *named == value).map(|(name, _)| *name)
}
