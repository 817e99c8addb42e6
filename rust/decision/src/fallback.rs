//! The fail policy, for what got no answer.

use ratelimitly_common::Cause;
use ratelimitly_proto::{Id, Rate};

use crate::item::{Ask, By, Name, RetryAfter, State};
use crate::plan::Plan;

/// What to do with a request that got no decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fail {
    #[default]
    Open,
    Close,
    Local,
}

/// Tokens to take from the host's own count of a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    pub bucket: Id,
    pub rate: Rate,
    /// With 0, the request stands for a token until its bill is settled.
    pub tokens: u32,
    /// If the count has too few, the host sets the seconds until it ends.
    pub exhausted_s: Option<u32>,
    zone: Name,
}

impl Fail {
    pub const NAMES: [(&str, Self); 3] =
        [("open", Self::Open), ("close", Self::Close), ("local", Self::Local)];

    /// The policy for a request that is left unanswered for `cause`. A client can bring about an
    /// overload, so that one never lets a request pass.
    pub(crate) fn after(self, cause: Cause) -> Self {
        if cause == Cause::Overload { Self::Close } else { self }
    }
}

impl Charge {
    fn wait_s(&self, retry_after: RetryAfter) -> u32 {
        let least = match retry_after {
            RetryAfter::Window => self.rate.window_ms.div_ceil(1000),
            RetryAfter::Refill => 1,
        };
        self.exhausted_s.unwrap_or(0).max(least)
    }
}

/// Under `fail local`, decides the unanswered zones with `take`, which makes every charge or none.
/// Guards pass. Trial zones stay unanswered.
pub fn fall_back<E>(
    plan: &mut Plan,
    fail: Fail,
    take: impl FnOnce(&mut [Charge]) -> Result<(), E>,
) -> Result<(), E> {
    let Some(cause) = plan.failure().filter(|&cause| fail.after(cause) == Fail::Local) else {
        return Ok(());
    };
    let mut items: Vec<_> = plan.items.iter_mut().collect();
    items.retain(|item| !item.trial && !item.recalled && item.state == State::Unanswered(cause));

    let mut charges = Vec::new();
    for item in items.iter().filter(|item| !item.charged_locally) {
        if let Ask::Tokens { resource, local_rate: rate, .. } = item.ask {
            let (bucket, tokens, zone) = (resource.id, resource.tokens, item.name);
            charges.push(Charge { bucket, rate, tokens, exhausted_s: None, zone });
        }
    }
    take(&mut charges)?;

    let by = By::Local(cause);
    charges.retain(|charge| charge.exhausted_s.is_some());
    for item in items {
        item.state = match charges.iter().find(|charge| charge.zone == item.name) {
            Some(charge) => State::Denied { by, wait_s: charge.wait_s(item.retry_after) },
            None if charges.is_empty() => State::Granted(by),
            None => State::Skipped,
        };
    }
    Ok(())
}
