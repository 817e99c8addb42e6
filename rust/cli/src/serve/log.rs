//! The server's log: at most a line a minute for each kind of trouble.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use ratelimitly_proto::Description;
use ratelimitly_server::Rewritten;

use super::Status;
use crate::store::short;

const QUIET: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Log {
    /// For each kind: its count at its latest line, and when that was.
    told: HashMap<&'static str, (u64, Instant)>,
    has_told_of_failing_saves: bool,
    /// As the log last had it.
    description: Description,
}

pub fn rewritten(path: &Path, Rewritten { cause, displaced }: &Rewritten) -> String {
    let moved = displaced.as_ref().map(|to| format!("; what was there is now {}", to.display()));
    let (path, moved) = (path.display(), moved.unwrap_or_default());
    format!("state: every count was written to a new {path}, because {cause}{moved}")
}

impl Log {
    /// The lines that are due. Each counts what has happened since the last one of its kind.
    pub fn lines(&mut self, status: &Status, now: Instant) -> Vec<String> {
        let (stats, mut lines) = (&status.stats, self.changes(status));
        for (reason, from) in &stats.latest_dropped_from {
            if let Some(count) = self.news(reason.into(), stats.drops[reason], now) {
                let (name, text) = (<&str>::from(reason), reason.text());
                lines.push(format!(
                    "{name}: datagrams {text} were dropped ({count}, the latest from {from})"
                ));
            }
        }
        if let Some(count) = self.news("buckets", stats.evictions, now) {
            lines.push(format!(
                "full: the least used buckets were forgotten to make room ({count}; the bound is {})",
                stats.held["buckets"].bound
            ));
        }
        if let Some(count) = self.news("quotas", stats.quotas_refused, now) {
            let bound = stats.held["quotas"].bound;
            lines.push(format!("full: there is no room for another quota, so requests for new ones were refused ({count}; the bound is {bound})"));
        }
        if let Some(count) = self.news("controls", stats.controls_unlogged, now) {
            lines.push(format!("control: too many came at once to be logged one by one ({count})"));
        }
        if let Some(count) = self.news("trackers", stats.samples_dropped, now) {
            let bound = stats.held["trackers"].bound;
            lines.push(format!(
                "full: samples for new trackers were dropped ({count}; the bound is {bound})"
            ));
        }
        if let Some(saving) = &status.saving {
            match &saving.error {
                Some(error) => {
                    if let Some(count) = self.news("state", saving.failures, now) {
                        self.has_told_of_failing_saves = true;
                        lines.push(format!(
                            "state: saves failed ({count}), and serving goes on: {error}"
                        ));
                    }
                }
                None if self.has_told_of_failing_saves => {
                    self.has_told_of_failing_saves = false;
                    lines.push("state: saving works again".into());
                }
                None => {}
            }
        }
        lines
    }

    /// What is new of the storage. A store's trouble is told when it begins, changes or ends.
    fn changes(&mut self, Status { stats, description: now, .. }: &Status) -> Vec<String> {
        let (before, has_store) =
            (std::mem::replace(&mut self.description, now.clone()), stats.held.is_empty());
        let is_new = |warning: &&String| !before.warnings.contains(warning);
        let topic = if has_store { "store" } else { "state" };
        let mut lines =
            Vec::from_iter(match (&before.fault, &now.fault, before.counts, now.counts) {
                (old, Some(fault), ..) if old.as_ref() != Some(fault) => {
                    Some(format!("nothing is decided, because {fault}"))
                }
                (_, None, None, Some(id)) if has_store => {
                    Some(format!("its ID is {}, as it must be for every copy", short(id)))
                }
                (_, None, Some(old), Some(id)) if old != id => Some(format!(
                    "it has lost its counts, or is another: its ID is now {}",
                    short(id)
                )),
                (Some(_), None, ..) => Some("it answers again".into()),
                _ => None,
            });
        lines.extend(now.warnings.iter().filter(is_new).cloned());
        lines.iter().map(|line| format!("{topic}: {line}")).collect()
    }

    /// How far a count has risen since its latest line, if it is time for another.
    fn news(&mut self, kind: &'static str, count: u64, now: Instant) -> Option<u64> {
        let risen = match self.told.get(kind) {
            Some(&(_, at)) if now - at < QUIET => 0,
            Some(&(told, _)) => count - told,
            None => count,
        };
        if risen == 0 {
            return None;
        }
        self.told.insert(kind, (count, now));
        Some(risen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_told_at_once_and_then_each_minute_that_it_rose() {
        let (mut log, start) = (Log::default(), Instant::now());
        let counts = [(0, 0), (1, 3), (60, 8), (61, 9), (200, 9)];
        let told = counts
            .map(|(second, count)| log.news("key", count, start + Duration::from_secs(second)));
        assert_eq!(told, [None, Some(3), None, Some(6), None]);
    }
}
