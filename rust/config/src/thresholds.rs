//! How slow a sample must be to fail every guard of its tracker.

use ratelimitly_decision::{Ask, Name, Plan};

use crate::model::Config;

pub struct Thresholds {
    /// For each tracker. A threshold that is a template counts once it has been rendered.
    pub greatest_ms: Vec<Option<u32>>,
}

impl Thresholds {
    pub fn new(config: &Config) -> Self {
        let mut thresholds = Self { greatest_ms: vec![None; config.trackers.len()] };
        for guard in &config.guards {
            thresholds.raise(guard.tracker, guard.threshold_ms.fixed());
        }
        thresholds
    }

    pub fn note(&mut self, config: &Config, plan: &Plan) {
        for item in &plan.items {
            if let (Name::Guard(index), Ask::Latency(guard)) = (item.name, &item.ask) {
                self.raise(config.guards[index].tracker, Some(guard.threshold_ms));
            }
        }
    }

    fn raise(&mut self, tracker: usize, threshold_ms: Option<u32>) {
        self.greatest_ms[tracker] = self.greatest_ms[tracker].max(threshold_ms);
    }
}
