//! The server's metrics, as Prometheus text.

use std::fmt::Result;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue, EncodeLabelValue, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::Status;

pub fn text(status: Status) -> String {
    let (mut registry, mut out) = (Registry::with_prefix("ratelimitly_server"), String::new());
    registry.register_collector(Box::new(status));
    text::encode_registry(&mut out, &registry).expect("a String takes any text");
    out
}

impl Collector for Status {
    fn encode(&self, encoder: DescriptorEncoder) -> Result {
        let (stats, mut out) = (&self.stats, Families(encoder));
        let decisions =
            stats.decisions.iter().map(|(answer, &count)| (<&str>::from(answer), count));
        out.labelled("decisions_total", "Requests answered.", "outcome", decisions)?;
        let drops = stats.drops.iter().map(|(reason, &count)| (<&str>::from(reason), count));
        out.labelled("drops_total", "Datagrams dropped without a reply.", "reason", drops)?;
        out.labelled("datagrams_total", "Authentic datagrams.", "key_id", stats.by_key.clone())?;
        let help = "Samples with no room for a tracker.";
        out.single("samples_dropped_total", help, stats.samples_dropped)?;
        out.single("evictions_total", "Buckets and bans forgotten for room.", stats.evictions)?;
        let help = "Requests refused, because a new quota had no room.";
        out.single("quotas_refused_total", help, stats.quotas_refused)?;
        out.single("controls_total", "Resets, grants and overrides.", stats.controls)?;

        if stats.held.is_empty() {
            let is_up = self.description.fault.is_none();
            out.single("store_up", "1 if the store takes our writes.", u64::from(is_up))?;
        } else {
            let counts = stats.held.iter().map(|(&kind, held)| (kind, held.count as u64));
            out.labelled("held", "Entries in memory.", "kind", counts)?;
            let bounds = stats.held.iter().map(|(&kind, held)| (kind, held.bound as u64));
            out.labelled("bound", "The most entries that are kept.", "kind", bounds)?;
        }

        let help = "1 if the latest SIGHUP found a bad key file.";
        out.single("keys_stale", help, u64::from(self.has_stale_keys))?;
        let Some(saving) = &self.saving else { return Ok(()) };
        let age = saving.saved.elapsed().as_secs_f64();
        out.single("save_age_seconds", "The time since the latest save, or the start.", age)?;
        out.single("save_failures_total", "Saves that failed.", saving.failures)
    }
}

/// A counter's value is written as a gauge's, under its whole name. The library would otherwise
/// leave `_total` off the family's name, as OpenMetrics has it and Prometheus's own format does not.
struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn single(&mut self, name: &str, help: &str, value: impl EncodeGaugeValue) -> Result {
        self.0.encode_descriptor(name, help, None, kind_of(name))?.encode_gauge(&value)
    }

    fn labelled(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (impl EncodeLabelValue, u64)>,
    ) -> Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind_of(name))?;
        values.into_iter().try_for_each(|(labelled, value)| {
            family.encode_family(&[(label, labelled)])?.encode_gauge(&value)
        })
    }
}

fn kind_of(name: &str) -> MetricType {
    if name.ends_with("_total") { MetricType::Counter } else { MetricType::Gauge }
}
