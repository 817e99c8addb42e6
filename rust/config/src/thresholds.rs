//! How slow a sample must be to fail every guard of its tracker.

use ratelimitly_engine::{Ask, Name, Plan};

use crate::model::Config;

/// In milliseconds, for each tracker. A threshold that is a template counts once it has been rendered.
pub struct Thresholds(pub Vec<Option<u32>>);

impl Thresholds {
    pub fn new(config: &Config) -> Self {
        let mut greatest = vec![None; config.trackers.len()];
        for guard in &config.guards {
            greatest[guard.tracker] = greatest[guard.tracker].max(guard.threshold_ms.fixed());
        }
        Self(greatest)
    }

    pub fn note(&mut self, config: &Config, plan: &Plan) {
        for item in plan.items() {
            if let (Name::Guard(index), Ask::Latency(guard)) = (item.name, &item.ask) {
                let greatest = &mut self.0[config.guards[index].tracker];
                *greatest = (*greatest).max(Some(guard.threshold_ms));
            }
        }
    }
}
