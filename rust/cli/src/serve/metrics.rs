//! The server's figures, as Prometheus text.

use std::fmt::Display;

use super::Status;

pub fn text(status: &Status) -> String {
    let (stats, mut text) = (&status.stats, Text::default());
    let decisions = stats.decisions.iter().map(|(outcome, count)| (outcome.name(), count));
    text.series("decisions_total", "Requests answered.", "outcome", decisions);
    let drops = stats.drops.iter().map(|(reason, count)| (reason.name(), count));
    text.series("drops_total", "Datagrams dropped without a reply.", "reason", drops);
    text.series("datagrams_total", "Authentic datagrams.", "key_id", &stats.by_key);
    text.single(
        "samples_dropped_total",
        "Samples with no room for a tracker.",
        stats.samples_dropped,
    );

    let tables =
        [("buckets", stats.buckets), ("trackers", stats.trackers), ("replies", stats.replies)];
    text.series(
        "held",
        "Entries in memory.",
        "kind",
        tables.map(|(kind, held)| (kind, held.count)),
    );
    let bounds = tables.map(|(kind, held)| (kind, held.bound));
    text.series("bound", "With this many entries, new ones may be refused.", "kind", bounds);

    text.single(
        "keys_stale",
        "1 if the latest SIGHUP found a bad key file.",
        u8::from(status.has_stale_keys),
    );
    if let Some(saving) = &status.saving {
        let age = format!("{:.3}", saving.saved.elapsed().as_secs_f64());
        text.single("save_age_seconds", "The time since the latest save, or the start.", age);
        text.single("save_failures_total", "Saves that failed.", saving.failures);
    }
    text.0
}

#[derive(Default)]
struct Text(String);

impl Text {
    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        let name = self.family(name, help);
        self.0 += &format!("{name} {value}\n");
    }

    fn series(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        let name = self.family(name, help);
        for (labelled, value) in values {
            self.0 += &format!("{name}{{{label}=\"{labelled}\"}} {value}\n");
        }
    }

    /// Starts one, and returns its whole name.
    fn family(&mut self, name: &str, help: &str) -> String {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("ratelimitly_server_{name}");
        self.0 += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        name
    }
}
