//! The client library's calls, which the gateway plugins use too.

use std::cell::RefCell;
use std::time::Duration;

use mlua::{AnyUserData, BString, Lua, LuaString, Result, Table, UserDataRef, Value};
use ratelimitly_common::Cause;
use ratelimitly_config::{Problem, Source, library, mask, parse_duration};
use ratelimitly_engine::{
    Ask, Creditor, Fail, Finished, Gradual, Headers, Item, Name, Plan, Quota, RequestState,
    ScopeOptions, Timing,
};
use ratelimitly_host::{Moment, ZoneName};
use ratelimitly_proto::{Guard, Resource};
use ratelimitly_worker::{Next, SessionHandle, Worker};

use crate::convert::{self, Measured, value};
use crate::describe::{self, list};
use crate::export::{Exporter, no_such_check};

/// What a Lua client holds. Destroying it lets go of the session at once.
struct Client {
    session: SessionHandle,
    fail: Fail,
}

struct ReusableCheck {
    session: usize,
    options: ScopeOptions,
    request: library::Prepared,
    /// For each resource, among the busiest buckets.
    listed: Vec<Option<ZoneName>>,
}

type ClientRef = UserDataRef<Client>;
type CheckRef = UserDataRef<ReusableCheck>;

pub fn export(core: &Exporter<Worker>) -> Result<()> {
    core.define("connect", |worker, lua, (settings, prefix): (Value, BString)| {
        let settings = match value(settings)
            .and_then(|table| library::read_settings(&table, convert::path(&prefix)))
        {
            Ok(settings) => settings,
            Err(problem) => return Ok(Err(problem.to_string())),
        };
        if let Some(Err(why)) = settings.memory.map(|size| worker.memory.choose(size)) {
            return Ok(Err(format!("memory: {why}")));
        }
        let (session, is_new) = worker.join(settings.store);
        let table = describe::session(lua, *session, worker.store(*session))?;
        table.set("warnings", describe::texts(if is_new { &settings.warnings } else { &[] }))?;
        // With no policy, nothing is granted without a decision, so leased tokens go back.
        let fail = settings.fail.unwrap_or(Fail::Close);
        table.set("client", lua.create_any_userdata(Client { session, fail })?)?;
        Ok(Ok(table))
    })?;
    // It leaves the worker alone, because a finalizer may call it in the middle of another function.
    let disconnect = core.lua.create_function(|_, client: AnyUserData| client.destroy())?;
    core.table.set("disconnect", disconnect)?;
    core.define("validate", |_, _, (settings, request)| {
        let validate = || library::validate(&value(settings)?, &value(request)?);
        Ok(validate().err().map(|problem| problem.to_string()))
    })?;

    core.define("prepare", prepare)?;
    let plan = RefCell::new(Plan::default());
    core.define(
        "begin",
        move |worker, _, (prepared, usable, buckets, keys): (CheckRef, bool, _, Option<Table>)| {
            let (plan, state, now) =
                (&mut *plan.borrow_mut(), RequestState::default(), Moment::now());
            fill(plan, &prepared.request, buckets, keys.as_ref())?;
            let options = ScopeOptions { offline: !usable, ..prepared.options };
            let (check, next) = worker.begin(prepared.session, plan, options, &state, now);
            let spell = |index, text: &mut _| spell(&prepared.request, index, keys.as_ref(), text);
            worker.session(prepared.session).engine.count_requests(
                check,
                &prepared.listed,
                spell,
                now,
            );
            Ok((check, next == Next::Wait, next == Next::FinishAndSend))
        },
    )?;
    core.define("finish", |worker, lua, (prepared, check, table): (CheckRef, _, Table)| {
        let engine = &mut worker.session(prepared.session).engine;
        let (state, now) = (&mut RequestState::default(), Moment::now());
        let finished = engine.finish(check, state, now).ok_or_else(no_such_check)?;
        write_decision(lua, finished, &prepared.request.names, &table)?;
        engine.count_refusals(&prepared.listed, now);
        let mut bytes = Vec::new();
        Ok(state.zones_to_charge().map(|_| {
            state.write(&mut bytes);
            BString::from(bytes)
        }))
    })?;
    core.define("settle", |worker, _, (client, bytes, costs): (ClientRef, BString, Table)| {
        let (mut state, now) = (RequestState::default(), Moment::now());
        state.read(&bytes);
        let final_cost = |index: usize| costs.raw_get(index + 1).ok().flatten();
        worker.session(*client.session).engine.complete(&mut state, 0, final_cost, now);
        Ok(worker.send_calls(*client.session, now))
    })?;
    core.define("reset", |worker, lua, (client, request): (ClientRef, _)| {
        let request = value(request)
            .and_then(|table| library::read_peeks(worker.store(*client.session), &table));
        let mut plan = Plan::default();
        request.iter().try_for_each(|request| fill(&mut plan, request, None, None))?;
        let reset =
            |_| worker.reset(*client.session, &plan).map_err(|why| Problem::new("server", why));
        describe::result(lua, request.and_then(reset).map(|()| true))
    })?;

    core.define("charge", |worker, lua, (client, request, is_local): (ClientRef, _, Table)| {
        let charges = value(request)
            .and_then(|table| library::read_charges(worker.store(*client.session), &table));
        let (session, now) = (worker.session(*client.session), Moment::now());
        for (index, &(resource, mode)) in charges.iter().flatten().enumerate() {
            let creditor = is_local.raw_get::<Option<bool>>(index + 1)?;
            let creditor =
                creditor.map(|is_local| if is_local { Creditor::Host } else { Creditor::Servers });
            session.engine.charge(resource, mode, creditor, now);
        }
        worker.send_calls(*client.session, now);
        describe::result(lua, charges.map(|_| true))
    })?;
    core.define("report", |worker, lua, (client, tracker, milliseconds): (ClientRef, _, f64)| {
        let age = convert::duration(milliseconds / 1e3);
        let timing = Timing { age, backend: Some(age), is_cut_short: false, reported: Some(age) };
        describe::result(lua, report(worker, &client, tracker, timing))
    })?;
    core.define(
        "report_upstream",
        |worker, lua, (client, tracker, threshold, Measured(times)): (ClientRef, _, BString, _)| {
            let (times, threshold_ms) =
                (times.unwrap_or_default(), parse_duration(&threshold).ok());
            let timing = times.timing(Source::Upstream, threshold_ms, Duration::ZERO);
            describe::result(lua, report(worker, &client, tracker, timing))
        },
    )?;
    core.define("headers", |_, lua, (quotas, is_legacy)| headers(lua, &quotas, is_legacy))
}

fn report(
    worker: &mut Worker,
    client: &Client,
    table: Value,
    timing: Timing,
) -> std::result::Result<bool, Problem> {
    let (tracker, visit) = library::read_report(worker.store(*client.session), &value(table)?)?;
    worker.session(*client.session).engine.leave(&visit, tracker.settings, &timing, Moment::now());
    timing.reported.map(|latency| worker.report(*client.session, tracker, latency));
    Ok(true)
}

/// Returns the request, and a decision table with the fields that do not depend on the answer.
fn prepare(
    worker: &mut Worker,
    lua: &Lua,
    (client, request, peek, is_counted, takes_final_costs): (ClientRef, Value, bool, bool, bool),
) -> Result<std::result::Result<Table, Table>> {
    let (session, fail) = (*client.session, if peek { Fail::Close } else { client.fail });
    let request = value(request).and_then(|table| match peek {
        true => library::read_peeks(worker.store(session), &table),
        false => library::read_check(worker.store(session), &table),
    });
    let request = match describe::result(lua, request)? {
        Ok(request) => request,
        Err(problem) => return Ok(Err(problem)),
    };
    let resources =
        request.rules.iter().zip(&request.names).filter(|(rule, _)| rule.resource().is_some());
    let quotas = list(
        lua,
        resources,
        |(rule, name)| table!(lua, { name: &name[..], dry_run: rule.dry_run }),
    )?;
    let options =
        ScopeOptions { fail, peek, is_counted, takes_final_costs, ..ScopeOptions::default() };
    let listed = request.listings.iter().zip(&request.names);
    let listed =
        listed.map(|(it, name)| it.as_ref().map(|_| ZoneName::new(name.as_bytes()))).collect();
    let request = lua.create_any_userdata(ReusableCheck { session, options, request, listed })?;
    table!(lua, { decision: table!(lua, { quotas: quotas })?, request: request }).map(Ok)
}

/// Any `buckets` take the place of those that the request was read with, and the first of the `keys`
/// that of a tenant.
fn fill(
    plan: &mut Plan,
    request: &library::Prepared,
    buckets: Option<Table>,
    keys: Option<&Table>,
) -> Result<()> {
    plan.clear();
    plan.label.extend(&request.label);
    for (index, mut rule) in request.rules.iter().cloned().enumerate() {
        if let (Ask::Tokens { resource, .. }, Some(buckets)) = (&mut rule.ask, &buckets) {
            request.move_to(index, &buckets.raw_get::<LuaString>(index + 1)?.as_bytes(), resource);
        }
        if let (Some(Gradual { tenant: Some(tenant), .. }), Some(keys)) = (&mut rule.gradual, keys)
        {
            *tenant = Gradual::hash(&keys.raw_get::<LuaString>(1)?.as_bytes());
        }
        if let (Ask::Latency(Guard { tracker, .. }), Some(_)) = (&rule.ask, rule.gradual)
            && !plan.reports_to.contains(&tracker.id)
        {
            plan.reports_to.push(tracker.id);
        }
        plan.push(rule);
    }
    Ok(())
}

/// How a resource is shown among the busiest. A plugin has `keys`, each a kind, `=` and a value, and
/// beside them their `owner`.
fn spell(request: &library::Prepared, index: usize, keys: Option<&Table>, text: &mut Vec<u8>) {
    let Some(listing) = &request.listings[index] else { return };
    let key = keys.and_then(|keys| keys.raw_get::<BString>(index + 1).ok());
    let value_start = key.as_ref().and_then(|key| key.iter().position(|&byte| byte == b'='));
    text.extend(key.as_deref().unwrap_or(&listing.bucket));
    if !listing.show {
        mask(text, value_start.map_or(0, |at| at + 1));
    }
    if let Some(owner) = keys.and_then(|keys| keys.raw_get::<BString>("owner").ok()) {
        text.extend(b" on ".iter().chain(owner.iter()));
    }
}

/// Overwrites a table of [`prepare`], and adds to its `resources` and `guards` if it has those lists.
fn write_decision(
    lua: &Lua,
    Finished { decision, plan, .. }: Finished,
    names: &[String],
    table: &Table,
) -> Result<()> {
    let name = |name| match name {
        Name::Zone(index) | Name::Guard(index) => Some(&names[index][..]),
        Name::Label => None,
    };
    let denials = || lua.create_sequence_from(decision.denials.iter().map(|each| name(each.name)));
    table.raw_set("allowed", decision.refusal.is_none())?;
    table.raw_set("outcome", decision.outcome.name())?;
    table.raw_set("zone", decision.at_fault.and_then(name))?;
    table.raw_set("denials", decision.at_fault.map(|_| denials()).transpose()?)?;
    table.raw_set("retry_after", decision.retry_after_s)?;
    table.raw_set("cause", decision.failure.map(Cause::name))?;
    for (item, quota) in
        plan.items().iter().zip(table.raw_get::<Table>("quotas")?.sequence_values::<Table>())
    {
        let quota = quota?;
        quota.raw_set("limit", item.shown_rate().unwrap_or_default().limit)?;
        quota.raw_set("window", item.shown_window_s().unwrap_or(0))?;
        quota.raw_set("remaining", item.remaining())?;
        quota.raw_set("reset", item.full_in_s())?;
        quota.raw_set("refill", item.more_in_s())?;
        quota.raw_set("denied", item.state().is_denied())?;
    }
    let Some(resources) = table.raw_get::<Option<Table>>("resources")? else { return Ok(()) };
    let guards: Table = table.raw_get("guards")?;
    plan.items().iter().try_for_each(|item| match item.resource() {
        Some(asked) => resources.raw_push(resource(lua, item, asked)?),
        None => guards.raw_push(table!(lua, {
            passed: item.latency().is_none_or(|latency| latency.passes),
            latency_ms: item.latency().map(|latency| latency.ms),
        })?),
    })
}

fn resource(lua: &Lua, item: &Item, asked: Resource) -> Result<Table> {
    // A denial under `fail local`, or of a cost too large to send, comes with no usage.
    let all_tokens = if item.state().is_denied() { asked.tokens } else { 0 };
    table!(lua, {
        deficit: item.usage().map_or(all_tokens, |usage| usage.deficit),
        used: item.usage().map(|usage| usage.status.map_or(usage.used, |status| status.used)),
        remaining: item.remaining(),
    })
}

/// The headers for the `quotas` of a decision.
fn headers(lua: &Lua, tables: &Table, is_legacy: bool) -> Result<Table> {
    let style = if is_legacy { Headers::Legacy } else { Headers::Ietf };
    let (mut quotas, mut names) = (Vec::new(), Vec::new());
    for quota in tables.sequence_values::<Table>() {
        let quota = quota?;
        let Some(remaining) = quota.raw_get("remaining")? else { continue };
        if quota.raw_get("dry_run")? {
            continue;
        }
        quotas.push(Quota {
            zone: names.len(),
            limit: quota.raw_get("limit")?,
            window_s: quota.raw_get("window")?,
            remaining,
            full_s: quota.raw_get("reset")?,
            more_s: quota.raw_get("refill")?,
            denied: quota.raw_get("denied")?,
        });
        names.push(quota.raw_get("name")?);
    }
    let headers = lua.create_table()?;
    let set = |name, value: Option<&str>| headers.raw_set(name, value);
    style.write(quotas.into_iter(), &names, &mut String::new(), set)?;
    Ok(headers)
}
