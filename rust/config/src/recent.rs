//! The IDs of recent buckets. Deriving one is the dearest step of a decision that needs no datagram.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use ratelimitly_proto::{Rate, Resource};

use crate::model::MAX_NAME;

const SLOTS: usize = 1024;

/// A bucket has one slot, and takes it from whichever had it before.
pub(crate) struct RecentBuckets {
    hasher: RandomState,
    slots: Vec<Option<(Vec<u8>, Resource)>>,
}

impl Default for RecentBuckets {
    fn default() -> Self {
        Self { hasher: RandomState::default(), slots: vec![None; SLOTS] }
    }
}

impl RecentBuckets {
    /// The same as [`Resource::new`].
    pub(crate) fn resource(&mut self, bucket: &[u8], rate: Rate, tokens: u32) -> Resource {
        // A key may be as long as a client likes.
        if bucket.len() > MAX_NAME {
            return Resource::new(bucket, rate, tokens);
        }
        let hash = self.hasher.hash_one((bucket, rate.limit, rate.window_ms));
        let slot = &mut self.slots[hash as usize % SLOTS];
        if let Some((text, known)) = slot
            && text == bucket
            && known.rate == rate
        {
            return Resource { tokens, ..*known };
        }
        let resource = Resource::new(bucket, rate, tokens);
        let mut text = slot.take().map_or_else(Vec::new, |(text, _)| text);
        bucket.clone_into(&mut text);
        *slot = Some((text, resource));
        resource
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_that_share_a_slot_keep_their_own_ids() {
        let mut recent = RecentBuckets::default();
        for tokens in 1..=2 {
            for n in 0..4 * SLOTS as u32 {
                let (bucket, rate) =
                    ((n % 50).to_le_bytes(), Rate { limit: n / 50, window_ms: 1000 });
                assert_eq!(
                    recent.resource(&bucket, rate, tokens),
                    Resource::new(&bucket, rate, tokens)
                );
            }
        }
    }
}
