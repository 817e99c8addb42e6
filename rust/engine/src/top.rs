//! Counting a plan's requests and refusals in the host's lists of the busiest buckets.

use ratelimitly_host::{Memory, Moment, ZoneName};
use ratelimitly_proto::Id;

use crate::plan::Plan;
use crate::rule::{Ask, Name};

impl Plan {
    /// It calls `spell` outside the lock.
    #[inline]
    pub(crate) fn count_requests(
        &self,
        memory: &Memory,
        zones: &[Option<ZoneName>],
        mut spell: impl FnMut(usize, &mut Vec<u8>),
        now: Moment,
    ) {
        let mut top = memory.top(now);
        for index in 0..self.items.len() {
            if let Some((zone, name, bucket)) = self.listed(index, zones)
                && top.count_request(name, bucket)
            {
                drop(top);
                let mut text = Vec::with_capacity(128);
                spell(zone, &mut text);
                top = memory.top(now);
                top.name(name, bucket, &text);
            }
        }
    }

    pub(crate) fn count_refusals(&self, memory: &Memory, zones: &[Option<ZoneName>], now: Moment) {
        for index in (0..self.items.len()).filter(|&index| self.items[index].state().is_denied()) {
            if let Some((_, name, bucket)) = self.listed(index, zones) {
                memory.top(now).count_refusal(name, bucket);
            }
        }
    }

    /// A request counts once for a zone, however often its scopes name that.
    #[inline]
    fn listed<'a>(
        &self,
        index: usize,
        zones: &'a [Option<ZoneName>],
    ) -> Option<(usize, &'a ZoneName, Id)> {
        let item = &self.items[index];
        let (Name::Zone(zone), Ask::Tokens { resource, .. }) = (item.name, &item.ask) else {
            return None;
        };
        let mut later = self.items[index + 1..].iter();
        let counts = item.is_fresh() && later.all(|other| other.name != item.name);
        Some((zone, zones.get(zone)?.as_ref().filter(|_| counts)?, resource.id))
    }
}
