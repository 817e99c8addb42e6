//! What the library's calls return. None needs a handle, because the client may have been closed.

use mlua::{Function, Lua, Result, Table};
use ratelimitly_decision::{
    Decision, Fail, Figures, Headers, Item, Ledger, Name, Plan, Quota, fall_back,
};

use super::Check;
use crate::describe;
use crate::inquiry::Inquiry;

/// Ends the wait of a check, and applies its fail policy with `charge`. Returns the decision's own
/// fields, and those that go in its metatable.
pub fn decision(lua: &Lua, inquiry: &mut Inquiry, charge: &Function) -> Result<(Table, Table)> {
    let inherited = blank_decision(lua, &inquiry.plan, &check_of(inquiry)?.names)?;
    let allowed = conclude(lua, inquiry, charge, &inherited)?;
    let guards = inquiry.plan.items.iter().filter(|item| matches!(item.name, Name::Guard(_)));
    let own = table!(lua, {
        allowed: allowed,
        resources: describe::list(lua, zones(&inquiry.plan), |item| resource(lua, item))?,
        guards: describe::list(lua, guards, |item| guard(lua, item))?,
    })?;
    Ok((own, inherited))
}

/// What a decision says whatever the answer, for [`conclude`] to fill in.
pub fn blank_decision(lua: &Lua, plan: &Plan, names: &[String]) -> Result<Table> {
    let quotas = describe::list(lua, zones(plan).zip(names), |(item, name)| {
        let rate = item.shown_rate();
        table!(lua, {
            name: &name[..],
            limit: rate.map(|rate| rate.limit),
            window: rate.map(|rate| rate.window_ms / 1000),
            dry_run: item.trial,
        })
    })?;
    table!(lua, { quotas: quotas })
}

/// Like [`decision`], but overwrites a table of [`blank_decision`]. Returns whether the request goes on.
pub fn conclude(
    lua: &Lua,
    inquiry: &mut Inquiry,
    charge: &Function,
    table: &Table,
) -> Result<bool> {
    let Check { names, shared } = check_of(inquiry)?.clone();
    let Inquiry { plan, visit, check, .. } = inquiry;
    *check = None;
    plan.give_up();
    fall_back(plan, visit.fail, |charges| describe::charge_locally(lua, charge, charges))?;
    let mut decision = Decision::default();
    Ledger::default().conclude(plan, visit, &mut decision);
    if visit.fail == Fail::Local {
        let in_outage = decision.failure.is_some_and(|cause| !cause.blames_the_request());
        shared.counts_locally.set(in_outage);
    }

    let name = |name| match name {
        Name::Zone(index) | Name::Guard(index) => Some(&names[index][..]),
        Name::Label => None,
    };
    let denials = || lua.create_sequence_from(decision.denials.iter().map(|each| name(each.name)));
    table.raw_set("outcome", decision.outcome.name())?;
    table.raw_set("zone", decision.culprit.and_then(name))?;
    table.raw_set("denials", decision.culprit.map(|_| denials()).transpose()?)?;
    table.raw_set("retry_after", decision.retry_after_s)?;
    table.raw_set("cause", decision.failure.map(|cause| cause.name()))?;
    for (item, quota) in zones(plan).zip(table.raw_get::<Table>("quotas")?.sequence_values()) {
        let quota: Table = quota?;
        quota.raw_set("remaining", item.remaining())?;
        quota.raw_set("reset", item.full_in_s())?;
        quota.raw_set("refill", item.more_in_s())?;
        quota.raw_set("denied", item.state.is_denied())?;
    }
    Ok(decision.refusal.is_none())
}

/// What `client:peek` returns.
pub fn figures(lua: &Lua, plan: &Plan) -> Result<Table> {
    let resources = describe::list(
        lua,
        &plan.items,
        |item| table!(lua, { used: item.usage().map(|usage| usage.used), remaining: item.remaining() }),
    )?;
    table!(lua, { resources: resources })
}

/// The headers for the `quotas` of a decision, or `None` if there is no such style.
pub fn headers(lua: &Lua, tables: &Table, style: &[u8]) -> Result<Option<Table>> {
    let Some((_, style)) = Headers::NAMES.iter().find(|(name, _)| name.as_bytes() == style) else {
        return Ok(None);
    };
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
    Ok(Some(headers))
}

fn resource(lua: &Lua, item: &Item) -> Result<Table> {
    let usage = item.usage();
    // A denial under `fail local`, or of a cost too large to send, comes with no figures.
    let all_tokens = item.resource().filter(|_| item.state.is_denied()).map(|asked| asked.tokens);
    table!(lua, {
        deficit: usage.map(|usage| usage.deficit).or(all_tokens).unwrap_or(0),
        used: usage.map(|usage| usage.used),
        remaining: item.remaining(),
    })
}

fn guard(lua: &Lua, item: &Item) -> Result<Table> {
    match item.figures {
        Some(Figures::Tracker(answer)) => {
            table!(lua, { passed: answer.passes(), latency_ms: answer.latency_ms })
        }
        _ => table!(lua, { passed: true }),
    }
}

fn zones(plan: &Plan) -> impl Iterator<Item = &Item> {
    plan.items.iter().filter(|item| matches!(item.name, Name::Zone(_)))
}

fn check_of(inquiry: &Inquiry) -> Result<&Check> {
    inquiry.check.as_ref().ok_or_else(|| mlua::Error::runtime("no check was begun"))
}
