//! What a worker tells of itself and of host memory: counters, health, and lines for the log.

use ratelimitly_common::Cause;
use ratelimitly_host::{Counter, Health, Moment};

use crate::metrics::{self, Series};
use crate::worker::Worker;

#[derive(Default)]
pub(crate) struct Monitor {
    /// A counter has found no room since the log last said so.
    lacks_counters: bool,
    /// The host's, when this worker last looked.
    evictions: Option<u64>,
}

impl Worker {
    /// `None` if host memory has no room for another.
    pub fn counter(&mut self, series: Series) -> Option<Counter> {
        let counter = self.memory.host().counter(series.name().as_bytes());
        self.monitor.lacks_counters |= counter.is_none();
        counter
    }

    pub fn count(&mut self, series: Series, amount: u64) {
        self.counter(series).inspect(|&counter| self.memory.host().add(counter, amount));
    }

    /// Adds what the sessions have counted to the host's counters, and says how the best of them is.
    /// `number` is nginx's for this worker, unless a successor has it by now.
    pub fn publish(&mut self, number: Option<usize>) {
        let (host, now) = (self.memory.host().clone(), Moment::now());
        let (mut best, mut counts) = (None::<Health>, Vec::new());
        for session in self.running().filter(|session| session.is_started) {
            let (health, stats) = session.report(&host, number.is_some(), now);
            if session.is_counted {
                counts.extend(
                    Series::of(&stats, session.engine.take_decided()).filter(|count| count.1 > 0),
                );
                let best = best.get_or_insert(health);
                best.servers = best.servers.max(health.servers);
                best.ready |= health.ready;
                best.breaker_open |= health.breaker_open;
            }
        }
        counts.into_iter().for_each(|(series, amount)| self.count(series, amount));
        number.zip(best).inspect(|&(number, best)| host.publish_health(number, best, now));
    }

    /// Of each of so many workers. `None` for one that has no session, or is stuck.
    pub fn health(&mut self, workers: usize) -> Vec<Option<Health>> {
        let (host, now) = (self.memory.host(), Moment::now());
        (0..workers).map(|number| host.health(number, now)).collect()
    }

    pub fn metrics(&mut self, workers: usize) -> String {
        let health = self.health(workers);
        metrics::text(self.memory.host(), &health)
    }

    /// What has happened to host memory since the previous call.
    pub fn memory_problems(&mut self) -> Vec<(Cause, String)> {
        let (host, mut problems) = (self.memory.host(), Vec::new());
        let text = |bytes: usize| match bytes % (1 << 20) {
            0 => format!("{}m", bytes >> 20),
            _ => format!("{}k", bytes >> 10),
        };
        let (size, evictions) = (host.memory().size(), host.evictions());
        if let Some(old) = host.memory().take_resize() {
            let (old, new) = (text(old), text(size));
            let text =
                format!("its size has changed from {old} to {new}, so host memory starts empty");
            problems.push((Cause::Memory, text));
        }
        if self.monitor.evictions.replace(evictions).is_some_and(|seen| seen < evictions) {
            problems.push((Cause::Memory, Cause::Memory.text().into()));
        }
        if std::mem::take(&mut self.monitor.lacks_counters) {
            problems.push((Cause::Metrics, Cause::Metrics.text().into()));
        }
        problems
    }
}
