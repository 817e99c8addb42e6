//! Tokens that have been spent and not paid for: on credit, or as a final cost.

use std::time::{Duration, Instant};

use ratelimitly_proto::{Rate, Resource};

/// The most tokens in one payment. The official clients send no more than 16 blocks.
pub(super) const MAX_PAYMENT: u32 = 16 * Resource::BLOCK_TOKENS;
/// A debt is at most this many buckets' worth.
const MAX_BUCKETS: u64 = 10;
/// The last instalment of an exiting worker is under a hundredth of the sum.
const INSTALMENTS: usize = 8;

#[derive(Default)]
pub(super) struct Debt {
    /// Whether or not a payment is on its way.
    pub tokens: u64,
    /// The debt is "in default": a payment was denied for lack of tokens, and it is still unpaid.
    pub in_default: bool,
    /// The refill before this moment has been accounted for, and forgives nothing more.
    counted: Option<Instant>,
}

impl Debt {
    pub fn add_final_cost(&mut self, tokens: u32, rate: Rate, now: Instant) {
        if self.tokens == 0 {
            self.counted = Some(now);
        }
        let most = MAX_BUCKETS * u64::from(rate.limit);
        self.tokens += u64::from(tokens).min(most.saturating_sub(self.tokens));
    }

    pub fn reduce(&mut self, tokens: u64) {
        self.tokens -= tokens;
        self.in_default &= self.tokens > 0;
    }

    /// Forgives what has refilled since the previous call, but no more than `most`.
    pub fn lapse(&mut self, most: u64, rate: Rate, now: Instant) {
        let per_token = f64::from(rate.window_ms) / 1000.0 / f64::from(rate.limit);
        let counted = self.counted.unwrap_or(now);
        let refilled = (now.saturating_duration_since(counted).as_secs_f64() / per_token).floor();
        self.counted = Some(if most == 0 {
            now
        } else {
            counted + Duration::from_secs_f64(refilled * per_token)
        });
        self.reduce(most.min(refilled as u64));
    }
}

/// Splits a sum into a half, a quarter and so on. A server grants each whole or not at all, so
/// with no reply to go by they still take nearly all that the bucket has.
pub(super) fn instalments(mut tokens: u32) -> impl Iterator<Item = u32> {
    let sizes = (1..=INSTALMENTS).map(move |number| {
        let size = if number == INSTALMENTS { tokens } else { tokens.div_ceil(2) };
        let size = size.min(MAX_PAYMENT);
        tokens -= size;
        size
    });
    sizes.filter(|&size| size > 0)
}
