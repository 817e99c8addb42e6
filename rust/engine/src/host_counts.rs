//! `fail local`: deciding from the host's own counts when the servers do not answer.

use ratelimitly_proto::Resource;

use crate::item::{By, Item, State};
use crate::options::Fail;
use crate::plan::Plan;
use crate::rule::{Ask, RetryAfter};

/// The counts that a host's workers keep together. A resource has the bucket's local rate.
pub trait HostCounts {
    /// Makes every charge, or else none, and then marks those whose counts have too few tokens.
    /// A charge of 0 tokens reserves one.
    fn take(&mut self, charges: &mut [LocalCharge]);

    /// Charges a final cost, whether or not it fits, and perhaps `releases` a reserved token.
    fn owe(&mut self, resource: Resource, releases: bool);

    /// Whether it has a count for this bucket.
    fn has(&mut self, resource: Resource) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalCharge {
    pub resource: Resource,
    /// If the count has too few tokens: the seconds until it ends.
    pub exhausted_s: Option<u32>,
}

/// Under `fail local`, decides the unanswered zones. Guards pass, and dry runs stay unanswered.
pub(crate) fn fall_back(plan: &mut Plan, fail: Fail, counts: &mut impl HostCounts) {
    let cause = if fail == Fail::Local { plan.failure() } else { None };
    let Some(cause) = cause.filter(|&cause| fail.after(cause) == Fail::Local) else { return };
    let mut items: Vec<_> = plan.items.iter_mut().collect();
    items.retain(|item| {
        !item.dry_run && item.is_fresh() && item.state() == State::Unanswered(cause)
    });
    let mut charges: Vec<_> = items.iter().filter_map(|item| charge_for(item)).collect();
    counts.take(&mut charges);

    let (by, fits) = (By::Local(cause), charges.iter().all(|charge| charge.exhausted_s.is_none()));
    let mut charges = charges.into_iter();
    for item in items {
        item.set_state(match charge_for(item).and_then(|_| charges.next()) {
            _ if fits => State::Granted(by),
            Some(LocalCharge { resource, exhausted_s: Some(seconds) }) => {
                let least = match item.retry_after {
                    RetryAfter::Window => resource.rate.window_ms.div_ceil(1000),
                    RetryAfter::Refill => 1,
                };
                State::Denied { by, wait_s: seconds.max(least) }
            }
            _ => State::Skipped,
        });
    }
}

fn charge_for(item: &Item) -> Option<LocalCharge> {
    let Ask::Tokens { resource, local_rate: rate } = item.ask else { return None };
    let resource = Resource { rate, ..resource };
    (!item.was_charged_locally()).then_some(LocalCharge { resource, exhausted_s: None })
}
