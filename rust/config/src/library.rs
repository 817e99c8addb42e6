//! The arguments of the client library: the configuration's rules, applied to bytes instead of templates.

use std::ops::RangeInclusive;
use std::path::Path;

use jiff::Timestamp;
use ratelimitly_common::{Cause, Store};
use ratelimitly_engine::{Ask, Fail, Gradual, LocalRate, Mode, Name, Rule, Visit};
use ratelimitly_proto::{ApiKey, Guard, Protocol, Resource, Tracker};

use crate::burst::{read_burst, scale};
use crate::connection::ConnectionDraft;
use crate::definitions::{TRACKER_SETTINGS, new_tracker, read_tracker_settings, settle_buffer};
use crate::grammar;
use crate::mode::{ModeDraft, read_guard_mode};
use crate::model::{MAX_LABEL, MAX_NAME};
use crate::problem::{Problem, printable};
use crate::shed::Shed;
use crate::terms::{self, Quota, StoreKind, read_terms, with_terms};
use crate::value::{Field, Value};

const RESOURCE_SETTINGS: [&str; 8] =
    ["bucket", "rate", "local_rate", "tokens", "name", "burst", "dry_run", "show"];

/// What `new` is given.
pub struct Settings {
    pub store: Store,
    pub memory: Option<usize>,
    pub fail: Option<Fail>,
    pub warnings: Vec<Problem>,
}

/// A request that has been read, and can be made a plan any number of times.
#[derive(Default)]
pub struct Prepared {
    /// The resources and then the guards. A rule's [`Name`] holds its own index.
    pub rules: Vec<Rule>,
    /// What each rule is called, in printable ASCII.
    pub names: Vec<String>,
    /// For each resource. Only one that has a name is listed among the busiest.
    pub listings: Vec<Option<Listing>>,
    pub label: Vec<u8>,
    /// For each resource, if it is to be [moved](Self::move_to).
    quotas: Vec<Option<Quota>>,
}

pub struct Listing {
    pub bucket: Vec<u8>,
    /// It is not to be masked.
    pub show: bool,
}

impl Prepared {
    /// Makes the resource at `index` that of another bucket, in the periods of the present time.
    pub fn move_to(&self, index: usize, bucket: &[u8], resource: &mut Resource) {
        *resource = match &self.quotas[index] {
            Some(quota) => with_terms(quota_now(quota, bucket, resource.tokens), resource.terms),
            None => Resource { id: Resource::new(bucket, resource.rate, 0).id, ..*resource },
        };
    }
}

/// A relative path starts at `folder`.
pub fn read_settings(table: &Value, folder: &Path) -> Result<Settings, Problem> {
    let table = Field::table(table);
    let (draft, fail) = read_draft(&table, folder)?;
    draft.check_usable("the client")?;
    let mut warnings = Vec::new();
    let memory = draft.memory;
    let store = draft.finish(&mut warnings).ok_or_else(|| table.problem("needs a key"))?;
    Ok(Settings { store, memory, fail, warnings })
}

/// Finds what is wrong with settings and a request, as far as that can be told where the key may
/// not be at hand.
pub fn validate(settings: &Value, request: &Value) -> Result<(), Problem> {
    let (draft, _) = read_draft(&Field::table(settings), Path::new(""))?;
    let request = read_request(
        draft.protocol,
        draft.key_in_use(),
        draft.store_kind(),
        &Field::table(request),
    )?;
    let Some(key) = draft.key_in_use() else { return Ok(()) };
    draft.check_usable("the client")?;
    let mut resources = request.rules.iter().filter_map(Rule::resource).enumerate();
    let too_long = resources.find(|(_, asked)| !key.quotas.allows(asked));
    match (too_long.map(|(index, asked)| (index, asked.rate.window_ms)), key.quotas.window_ms) {
        (Some((index, window)), Some(quota)) => Err(Problem::new(
            format_args!("resources[{}].rate", index + 1),
            format!("the window of {window}ms exceeds the key's quota of {quota}ms"),
        )),
        _ => Ok(()),
    }
}

/// Reads `{ resources, guards, label }`.
pub fn read_check(store: &Store, table: &Value) -> Result<Prepared, Problem> {
    let (protocol, key) = wire_of(store);
    read_request(protocol, key, StoreKind::of(store), &Field::table(table))
}

/// Reads `{ resources }`, whose tokens may be 0.
fn read_resources(store: &Store, table: &Value) -> Result<Vec<Rule>, Problem> {
    let table = Field::table(table);
    table.only(&["resources"])?;
    let resources = table.require("resources")?;
    let read = |(index, field)| resource(index, &field, 0, StoreKind::of(store));
    resources.items()?.enumerate().map(read).collect()
}

/// Reads `{ resources }`, each of which the key must be able to pay for.
pub fn read_charges(store: &Store, table: &Value) -> Result<Vec<(Resource, Mode)>, Problem> {
    let rules = read_resources(store, table)?.into_iter();
    let charges: Vec<_> = rules.filter_map(|rule| Some((rule.resource()?, rule.mode))).collect();
    let allows = |key: &ApiKey| charges.iter().all(|(asked, _)| key.quotas.allows(asked));
    let is_allowed = wire_of(store).1.is_none_or(allows);
    if is_allowed { Ok(charges) } else { Err(Cause::OverQuota.into()) }
}

/// Reads `{ resources }`, to peek at each bucket or to reset it.
pub fn read_peeks(store: &Store, table: &Value) -> Result<Prepared, Problem> {
    let resources = read_resources(store, table)?.into_iter().filter_map(|rule| rule.resource());
    let peek = |(index, resource): (_, Resource)| {
        Rule::zone(index, Resource { tokens: 0, ..resource.without_ban() })
    };
    let rules: Vec<_> = resources.enumerate().map(peek).collect();
    Ok(Prepared { names: vec![String::new(); rules.len()], rules, ..Prepared::default() })
}

/// Reads `{ service }`, with any tracker settings and the `fair` that the request was checked with.
pub fn read_report(store: &Store, table: &Value) -> Result<(Tracker, Visit), Problem> {
    let table = Field::table(table);
    table.only(&[&TRACKER_SETTINGS[..], &["fair"]].concat())?;
    let (protocol, key) = wire_of(store);
    let tracker = tracker(protocol, key, &table)?;
    Ok((tracker, Visit::new(tracker.id, tenant(&table)?)))
}

fn wire_of(store: &Store) -> (Option<Protocol>, Option<&ApiKey>) {
    store
        .connection()
        .map_or((None, None), |connection| (connection.protocol, Some(&connection.key)))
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
    kind: StoreKind,
    table: &Field,
) -> Result<Prepared, Problem> {
    table.only(&["resources", "guards", "label"])?;
    let Prepared { mut rules, mut names, mut listings, mut quotas, .. } = Prepared::default();
    if let Some(resources) = table.get("resources") {
        for field in resources.items()? {
            rules.push(resource(names.len(), &field, 1, kind)?);
            names.push(name(&field)?);
            listings.push(listing(&field)?);
            quotas.push(Quota::read(&field, None)?);
        }
    }
    if let Some(guards) = table.get("guards") {
        for field in guards.items()? {
            let own = ["threshold", "name", "cache"];
            field.only(&[&TRACKER_SETTINGS[..], &own, &Shed::SETTINGS].concat())?;
            let threshold_ms = field.require("threshold")?.duration()?;
            let ask = Ask::Latency(Guard::new(tracker(protocol, key, &field)?, threshold_ms));
            let rule = Rule::new(Name::Guard(names.len()), ask);
            rules.push(Rule { mode: read_guard_mode(&field)?, gradual: gradual(&field)?, ..rule });
            names.push(name(&field)?);
        }
    }
    let label = table.optional("label", |label| sized(label, 0..=MAX_LABEL).map(Vec::from))?;
    Ok(Prepared { rules, names, listings, quotas, label: label.unwrap_or_default() })
}

fn resource(
    index: usize,
    field: &Field,
    least_tokens: u32,
    kind: StoreKind,
) -> Result<Rule, Problem> {
    field.only(&[&RESOURCE_SETTINGS[..], &ModeDraft::SETTINGS, &terms::SETTINGS].concat())?;
    let bucket = field.require("bucket")?;
    let bucket = sized(&bucket, 1..=MAX_NAME)?;
    let local_rate = field.optional("local_rate", |rate| rate.parse(grammar::rate))?;
    let (mut resource, written_rate, burst) = match Quota::read(field, None)? {
        Some(quota) => (quota_now(&quota, bucket, 1), None, None),
        None => {
            let rate = field.require("rate")?.parse(grammar::rate_or_zero)?;
            let burst = read_burst(field, [rate].into_iter().chain(local_rate))?;
            let scaled = burst.and_then(|burst| rate.with_burst(burst));
            (Resource::new(bucket, scaled.unwrap_or(rate), 1), scaled.and(Some(rate)), burst)
        }
    };
    resource.tokens =
        field.optional("tokens", |it| it.number(least_tokens..=u32::MAX))?.unwrap_or(1);
    let mode = ModeDraft::read(field)?.finish(0);
    let dry_run = field.optional("dry_run", |dry_run| dry_run.flag())?.unwrap_or(false);
    let resource = with_terms(resource, read_terms(field, mode)?);
    if let Some(why) = kind.refusal(resource.periods().is_some(), resource.ban_ms(), mode) {
        return Err(field.problem(why));
    }
    let ask = Ask::Tokens {
        resource: if dry_run { resource.without_ban() } else { resource },
        local_rate: local_rate
            .and_then(|written| Some(LocalRate { written, bucket: scale(written, burst)? })),
    };
    Ok(Rule { written_rate, mode, dry_run, ..Rule::new(Name::Zone(index), ask) })
}

fn quota_now(quota: &Quota, bucket: &[u8], tokens: u32) -> Resource {
    let (size, start) = quota.size.fixed().zip(quota.start.fixed()).expect("it has no templates");
    quota.resource(bucket, size, &start, Timestamp::now(), tokens)
}

fn listing(resource: &Field) -> Result<Option<Listing>, Problem> {
    let show = resource.optional("show", |show| show.flag())?.unwrap_or(false);
    resource.optional("name", |_| {
        Ok(Listing { bucket: resource.require("bucket")?.text()?.into(), show })
    })
}

/// Nothing tells whether the caller will report, so the default waits until it has.
fn gradual(guard: &Field) -> Result<Option<Gradual>, Problem> {
    let (shed, tenant) = (Shed::read(guard)?, tenant(guard)?);
    let gradual = Gradual { tenant, needs_reports: shed.is_none(), ..Gradual::default() };
    Ok((shed != Some(Shed::All)).then_some(gradual))
}

fn tenant(table: &Field) -> Result<Option<u64>, Problem> {
    table.optional("fair", |fair| fair.text().map(Gradual::hash))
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
