//! The counters in host memory, where they add up across workers and outlive a reload, and their
//! Prometheus text.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use ratelimitly_client::{DURATION_BOUNDS_US, Stats};
use ratelimitly_common::Cause;
use ratelimitly_engine::{By, Load};
use ratelimitly_host::{Health, Host};

/// One counter.
#[derive(Clone, Copy)]
pub enum Series<'a> {
    Requests {
        scope: &'a str,
        outcome: &'a str,
    },
    Denials {
        zone: &'a str,
        enforced: bool,
    },
    UnusableFinalCosts {
        zone: &'a str,
    },
    Failures {
        cause: &'a str,
    },
    Decisions(By),
    Replays,
    Dropped {
        reason: &'a str,
    },
    Reports {
        result: &'a str,
    },
    /// Those that took no longer than the bound at this index, and longer than the one before.
    Durations(usize),
    DurationSum,
}

/// By the first letter of their counters' names.
const FAMILIES: [(char, &str, &str); 8] = [
    ('r', "requests_total", "Requests evaluated, by scope and outcome."),
    ('d', "denials_total", "Denials, by the zone or guard that made them."),
    (
        'u',
        "unusable_final_costs_total",
        "Final costs that rendered unusable and were not charged, by zone.",
    ),
    ('b', "decisions_total", "Decisions, by who made them."),
    ('f', "failures_total", "Requests that got no decision, by cause."),
    ('a', "replays_total", "Requests sent again because a round passed without a reply."),
    ('x', "dropped_datagrams_total", "Datagrams received and not used."),
    ('l', "reports_total", "Latency reports."),
];

impl Series<'_> {
    /// Its name in host memory: its family's letter, and its labels as Prometheus has them.
    pub fn name(self) -> String {
        match self {
            Self::Requests { scope, outcome } => {
                format!(r#"rscope="{}",outcome="{outcome}""#, escape(scope))
            }
            Self::Denials { zone, enforced } => {
                format!(r#"dzone="{}",enforced="{enforced}""#, escape(zone))
            }
            Self::UnusableFinalCosts { zone } => format!(r#"uzone="{}""#, escape(zone)),
            Self::Decisions(by) => format!(r#"bby="{}""#, <&str>::from(by)),
            Self::Failures { cause } => format!(r#"fcause="{cause}""#),
            Self::Replays => "a".into(),
            Self::Dropped { reason } => format!(r#"xreason="{reason}""#),
            Self::Reports { result } => format!(r#"lresult="{result}""#),
            Self::Durations(index) => format!("h{index}"),
            Self::DurationSum => "s".into(),
        }
    }

    /// What a connection and its engine have counted.
    pub(crate) fn of(
        stats: &Stats,
        decided: [u64; By::ALL.len()],
    ) -> impl Iterator<Item = (Self, u64)> {
        let durations = stats.durations.into_iter().enumerate();
        [
            (Self::Replays, stats.replays),
            (Self::Dropped { reason: "invalid" }, stats.dropped_invalid),
            (Self::Dropped { reason: "unexpected" }, stats.dropped_unexpected),
            (Self::Reports { result: "sent" }, stats.reports_sent),
            (Self::Reports { result: "dropped" }, stats.reports_dropped),
            (Self::DurationSum, stats.duration_sum_us),
        ]
        .into_iter()
        .chain(durations.map(|(index, count)| (Self::Durations(index), count)))
        .chain(By::ALL.map(Self::Decisions).into_iter().zip(decided))
    }

    /// Those that show from the start.
    pub(crate) fn fixed() -> impl Iterator<Item = Self> {
        let failures = Cause::ALL.iter().filter(|cause| cause.is_failure());
        let counted: Vec<_> = Self::of(&Stats::default(), Default::default()).collect();
        let counted = counted.into_iter().map(|(series, _)| series);
        counted.chain(failures.map(|cause| Self::Failures { cause: cause.name() }))
    }
}

pub(crate) fn text(host: &Host, workers: &[Option<Health>]) -> String {
    let stored = host
        .counts()
        .into_iter()
        .map(|(name, count)| (String::from_utf8_lossy(&name).into(), count));
    let counts: BTreeMap<String, u64> =
        Series::fixed().map(|series| (series.name(), 0)).chain(stored).collect();
    let mut text = Text::default();
    for (letter, name, help) in FAMILIES {
        text.family(name, "counter", help);
        for (key, count) in &counts {
            key.strip_prefix(letter).inspect(|labels| text.sample("", labels, count));
        }
    }
    text.family("evictions_total", "counter", "Counts that host memory forgot to make room.");
    text.sample("", "", host.evictions());

    let help = "Time from sending a request to its decision or timeout.";
    text.family("decision_duration_seconds", "histogram", help);
    let bounds = DURATION_BOUNDS_US.iter().map(|&us| (us as f64 / 1e6).to_string());
    let mut total = 0;
    for (index, bound) in bounds.chain(["+Inf".into()]).enumerate() {
        total += counts[&Series::Durations(index).name()];
        text.sample("_bucket", &format!(r#"le="{bound}""#), total);
    }
    text.sample("_sum", "", counts[&Series::DurationSum.name()] as f64 / 1e6);
    text.sample("_count", "", total);

    text.family("known_servers", "gauge", "The most servers that any worker knows.");
    text.sample("", "", workers.iter().flatten().map(|worker| worker.servers).max().unwrap_or(0));
    text.family("breaker_open", "gauge", "Workers whose breaker is open.");
    text.sample("", "", workers.iter().flatten().filter(|worker| worker.breaker_open).count());
    text.out
}

/// Each guard comes with its name.
pub(crate) fn guards(guards: &[(String, Load)]) -> String {
    let labelled =
        || guards.iter().map(|(name, load)| (format!(r#"guard="{}""#, escape(name)), load));
    let mut text = Text::default();
    let help =
        "The requests that a gradual guard lets be in progress; +Inf while it is not shedding.";
    text.family("guard_limit", "gauge", help);
    for (labels, load) in labelled() {
        text.sample("", &labels, load.limit.map_or("+Inf".into(), |limit| limit.to_string()));
    }
    text.family(
        "guard_in_progress",
        "gauge",
        "The requests that a gradual guard counts as in progress.",
    );
    labelled().for_each(|(labels, load)| text.sample("", &labels, load.in_progress));
    if guards.is_empty() { String::new() } else { text.out }
}

#[derive(Default)]
struct Text {
    out: String,
    family: &'static str,
}

impl Text {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        let _ = writeln!(
            self.out,
            "# HELP ratelimitly_{name} {help}\n# TYPE ratelimitly_{name} {kind}"
        );
    }

    fn sample(&mut self, suffix: &str, labels: &str, value: impl Display) {
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        let _ =
            writeln!(self.out, "ratelimitly_{}{suffix}{open}{labels}{close} {value}", self.family);
    }
}

fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}
