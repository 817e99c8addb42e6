//! What a replay has found. As JSON it is what `--json` prints.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use bstr::BString;
use indexmap::IndexMap;
use indicatif::HumanCount;
use jiff::Timestamp;
use ratelimitly_config::{Config, Limit, Scope, Zone, quoted};
use ratelimitly_host::readable;
use serde::Serialize;

use super::least::Shape;
use super::log::{Log, SAMPLES};
use super::order::REACH;
use super::samples;
use super::tally::{Tally, ZoneTally};

const WORST: usize = 10;
const SHARES: [(&str, usize); 3] = [("99%", 990), ("99.9%", 999), ("100%", 1000)];

#[derive(Serialize)]
pub struct Report {
    pub scope: String,
    pub requests: u64,
    pub refused: u64,
    /// Lines that did not parse.
    pub skipped: u64,
    pub unmatched: u64,
    pub from: String,
    pub to: String,
    /// What the reader must know of these figures, in sentences.
    pub notes: Vec<String>,
    pub skipped_samples: Vec<String>,
    pub zones: IndexMap<String, ZoneReport>,
    /// The first and the last second.
    #[serde(skip)]
    pub span_s: [u64; 2],
    #[serde(skip)]
    pub step_s: u64,
}

#[derive(Serialize)]
pub struct ZoneReport {
    /// `None` if it is a template.
    pub limit: Option<String>,
    pub requests: u64,
    pub refused: u64,
    pub clients: u64,
    pub clients_refused: u64,
    /// By the share of the clients that meet no refusal at it.
    pub least: IndexMap<&'static str, Option<String>>,
    pub worst: Vec<ClientReport>,
    /// As in [`ZoneTally`].
    #[serde(skip)]
    pub refusals: BTreeMap<u64, u64>,
    /// Each client's least number, in rising order. `u32::MAX` stands for none.
    #[serde(skip)]
    pub needs: Vec<u32>,
    /// `None` unless all its clients have the same.
    #[serde(skip)]
    pub shape: Option<Shape>,
    /// The number in `limit`.
    #[serde(skip)]
    pub size: Option<u32>,
}

#[derive(Serialize)]
pub struct ClientReport {
    pub bucket: String,
    pub id: String,
    pub requests: u64,
    pub refused: u64,
    pub least: Option<String>,
}

impl Report {
    /// It fails where the figures would mean nothing.
    pub fn new(
        config: &Config,
        scope: &Scope,
        tally: Tally,
        logs: &[Log],
        show: bool,
    ) -> Result<Self> {
        let sum = |count: fn(&Log) -> u64| logs.iter().map(count).sum();
        let (skipped, unmatched) = (sum(|log| log.skipped), sum(|log| log.unmatched));
        if let Some(log) = logs.iter().find(|log| log.skipped > 0 && sum(|log| log.parsed) == 0) {
            let (title, sample) =
                (&log.format.title, samples::describe(log, &log.samples[0], show));
            bail!("no line parses as {title}, so give nginx's log_format with --format; {sample}");
        }
        ensure!(tally.requests + unmatched > 0, "the logs are empty");
        ensure!(tally.requests > 0, "--match fits the path of none of the {unmatched} requests");
        ensure!(
            tally.misplaced <= tally.requests / 10,
            "{} of {} requests come over {} lines after their time; give each log as an argument of its own",
            HumanCount(tally.misplaced),
            HumanCount(tally.requests),
            HumanCount(REACH as u64),
        );
        let samples = logs
            .iter()
            .flat_map(|log| log.samples.iter().map(move |it| samples::describe(log, it, show)));
        let span_s = [tally.first_ms, tally.now_ms].map(|ms| ms / 1000);
        let [from, to] = span_s.map(|second| time(second).to_string());
        Ok(Self {
            scope: scope.name.to_string(),
            requests: tally.requests,
            refused: tally.refused,
            skipped,
            unmatched,
            from,
            to,
            notes: notes(config, scope, &tally, logs, show),
            skipped_samples: samples.take(SAMPLES).collect(),
            span_s,
            step_s: tally.step_s,
            zones: (tally.zones.into_iter().map(|(index, tally)| (&config.zones[index], tally)))
                .map(|(zone, tally)| (zone.name.to_string(), ZoneReport::new(zone, tally)))
                .collect(),
        })
    }
}

impl ZoneReport {
    fn new(zone: &Zone, ZoneTally { clients, refusals, .. }: ZoneTally) -> Self {
        let mut shapes = clients.values().map(|client| client.demand.shape);
        let shape = shapes.next().filter(|&first| shapes.all(|other| other == first));
        let mut clients: Vec<_> = clients
            .iter()
            .map(|(id, it)| (it.demand.least().unwrap_or(u32::MAX), id, it))
            .collect();
        let spell = |need| shape.filter(|_| need < u32::MAX).map(|shape| shape.spell(need));
        clients.sort_unstable_by_key(|&(need, id, client)| (Reverse((client.refused, need)), id.0));
        let worst = clients.iter().take(WORST).map(|&(need, id, client)| ClientReport {
            bucket: readable(&client.bucket).chars().take(200).collect(),
            id: id.to_string(),
            requests: client.requests,
            refused: client.refused,
            least: (need < u32::MAX).then(|| client.demand.shape.spell(need)),
        });
        let mut needs: Vec<_> = clients.iter().map(|&(need, ..)| need).collect();
        needs.sort_unstable();
        let least = |thousandths: usize| {
            needs.get((needs.len() * thousandths).div_ceil(1000).checked_sub(1)?)
        };
        let size = match &zone.limit {
            Limit::Rate(rate) => rate.fixed().map(|rate| rate.limit),
            Limit::Quota(quota) => quota.size.fixed(),
        };
        let burst = zone.burst.map_or(String::new(), |burst| format!(" burst={burst}"));
        Self {
            limit: size.and_then(spell).map(|limit| limit + &burst),
            requests: clients.iter().map(|(.., client)| client.requests).sum(),
            refused: refusals.values().sum(),
            clients: clients.len() as u64,
            clients_refused: clients.iter().filter(|(.., client)| client.refused > 0).count()
                as u64,
            least: SHARES.map(|(name, share)| (name, least(share).copied().and_then(spell))).into(),
            worst: worst.collect(),
            refusals,
            needs,
            shape,
            size,
        }
    }
}

pub fn time(second: u64) -> Timestamp {
    Timestamp::from_second(second as i64).unwrap_or_default()
}

fn notes(config: &Config, scope: &Scope, tally: &Tally, logs: &[Log], show: bool) -> Vec<String> {
    let mut notes = Vec::new();
    if !scope.guards.is_empty() {
        let names: Vec<_> =
            scope.guards.iter().map(|&it| quoted(&config.guards[it].name)).collect();
        notes.push(format!(
            "Guards are left out ({}): a log cannot tell how a backend would have done with less.",
            names.join(", ")
        ));
    }
    if tally.has_whole_seconds {
        notes.push("Times are in whole seconds, so each log's requests of a second are spread evenly over it.".into());
    }
    if tally.late > 0 {
        notes.push(format!(
            "Requests that were logged too long after their start, and are decided late: {}.",
            HumanCount(tally.late)
        ));
    }
    for log in logs.iter().filter(|log| log.parsed == 0 && log.skipped > 0) {
        notes.push(format!("No line of {} parses as {}.", log.name, log.format.title));
    }
    if tally.estimated > 0 {
        notes.push(format!(
            "Requests that were refused then have no final cost, so {} are given the mean of the others.",
            HumanCount(tally.estimated)
        ));
    }
    for zone in tally.zones.values() {
        let Some(first) = &zone.first_unusable else { continue };
        let first = if show {
            first.as_str().into()
        } else {
            BString::from(samples::masked(first.as_bytes()))
        };
        notes.push(format!(
            "Unusable values: {}. In the first, {first}.",
            HumanCount(zone.unusable)
        ));
    }
    notes
}
