//! One zone or guard of one request.

use std::time::Duration;

use ratelimitly_common::Cause;
use ratelimitly_proto::{Guard, Rate, Resource, Usage};
use serde::{Deserialize, Serialize};

use crate::fallback::Fail;
use crate::outcome::Outcome;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub name: Name,
    pub ask: Ask,
    /// The rate as it was written, for a zone whose `burst` has put another on the wire.
    pub written_rate: Option<Rate>,
    /// A zone's `delay`: how many of the tokens taken before a request's own do not hold it.
    pub delay: Option<u32>,
    pub mode: Mode,
    pub retry_after: RetryAfter,
    pub state: State,
    /// Present if a server or an account spoke of it, whatever the state.
    pub figures: Option<Figures>,
    /// A zone with `dry_run=on`. It is asked for alone, and has no part in the outcome.
    pub trial: bool,
    /// The state comes from an earlier scope of the same request.
    pub recalled: bool,
    /// An earlier scope took its tokens under `fail local`.
    pub charged_locally: bool,
    /// For a zone that costs nothing: the token that the request stands for while it is in progress.
    pub deposit: Option<Deposit>,
}

/// A number by which the worker's accounts know one request in progress.
pub type Deposit = u64;

/// How a denied zone's wait is worked out. No reply says when a bucket refills.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RetryAfter {
    /// In whole windows, which is enough however the servers refill.
    Window,
    /// As if they refill evenly.
    #[default]
    Refill,
}

/// An index into the configuration's zones or guards, or into a library request's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Name {
    Zone(usize),
    Guard(usize),
    /// The scope's label, which is an item only when it is unusable.
    Label,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ask {
    Tokens {
        resource: Resource,
        local_rate: Rate,
    },
    Latency(Guard),
    /// It did not render. `why` is for the log, and is empty for an item that is skipped.
    Nothing {
        why: String,
    },
}

/// What a worker may decide about an item by itself. Zero turns a setting off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mode {
    pub cache_ms: u32,
    pub lease_ms: u32,
    pub credit: u16,
    /// The zone has a `final_cost`.
    pub billed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Not decided yet. No item is open in a decision.
    Open,
    Granted(By),
    /// `wait_s` is 0 for a guard.
    Denied {
        by: By,
        wait_s: u32,
    },
    /// Neither charged nor at fault: `invalid skip` dropped it, or another item stopped the request.
    Skipped,
    /// With `deny`, the request is refused whatever the fail policy says.
    Unusable {
        deny: bool,
    },
    Unanswered(Cause),
}

/// Who decided an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum By {
    Server,
    /// A remembered denial, or a guard's remembered answer.
    Cache,
    Lease,
    Credit,
    /// Nobody was asked: the rate is zero, or the cost is too large to send.
    Size,
    /// `fail local`, because of this failure.
    Local(Cause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figures {
    Bucket(Usage),
    Tracker(Guard),
}

impl Item {
    pub fn open(name: Name, ask: Ask) -> Self {
        Self {
            name,
            ask,
            written_rate: None,
            delay: None,
            mode: Mode::default(),
            retry_after: RetryAfter::default(),
            state: State::Open,
            figures: None,
            trial: false,
            recalled: false,
            charged_locally: false,
            deposit: None,
        }
    }

    /// An open zone with no local rate of its own.
    pub fn zone(index: usize, resource: Resource) -> Self {
        Self::zone_with_local_rate(index, resource, resource.rate)
    }

    /// A zone whose rate is zero is denied from the start, since the wire has no such rate.
    pub fn zone_with_local_rate(index: usize, resource: Resource, local_rate: Rate) -> Self {
        let mut item = Self::open(Name::Zone(index), Ask::Tokens { resource, local_rate });
        if resource.rate.limit == 0 {
            item.figures = Some(Figures::Bucket(resource.answer(0, resource.tokens.max(1))));
            item.state = State::Denied { by: By::Size, wait_s: resource.rate.window_ms / 1000 };
        }
        item
    }

    pub fn skipped(name: Name) -> Self {
        Self { state: State::Skipped, ..Self::open(name, Ask::Nothing { why: String::new() }) }
    }

    pub fn unusable(name: Name, deny: bool, why: String) -> Self {
        Self { state: State::Unusable { deny }, ..Self::open(name, Ask::Nothing { why }) }
    }

    /// What a request would come to if this were its only item.
    pub fn outcome(&self, fail: Fail) -> Outcome {
        match self.state {
            State::Open | State::Skipped => Outcome::None,
            State::Granted(By::Local(_)) => Outcome::LocalAllowed,
            State::Granted(_) => Outcome::Allowed,
            State::Denied { by: By::Local(_), .. } => Outcome::LocalLimited,
            State::Denied { .. } if matches!(self.name, Name::Guard(_)) => Outcome::Shed,
            State::Denied { .. } => Outcome::Limited,
            State::Unusable { deny: false } if fail == Fail::Open => Outcome::Invalid,
            State::Unusable { .. } => Outcome::InvalidRefused,
            State::Unanswered(cause) if fail.after(cause) == Fail::Open => Outcome::Unavailable,
            State::Unanswered(_) => Outcome::UnavailableRefused,
        }
    }

    /// What a zone asks for.
    pub fn resource(&self) -> Option<Resource> {
        match self.ask {
            Ask::Tokens { resource, .. } => Some(resource),
            _ => None,
        }
    }

    /// Whether it is a zone that costs nothing, whose bucket is only read.
    pub fn is_look(&self) -> bool {
        self.resource().is_some_and(|resource| resource.tokens == 0)
    }

    /// The figures of a zone's bucket, if they are known.
    pub fn usage(&self) -> Option<Usage> {
        match self.figures? {
            Figures::Bucket(usage) => Some(usage),
            Figures::Tracker(_) => None,
        }
    }

    /// The tokens that a zone's bucket has left, if that is known.
    pub fn remaining(&self) -> Option<u32> {
        Some(self.resource()?.rate.limit.saturating_sub(self.usage()?.used))
    }

    /// The rate that a zone's client is told. Where a burst makes the bucket larger than the written
    /// rate, it is stated over as many windows as cover the bucket: no more can remain than the limit.
    pub fn shown_rate(&self) -> Option<Rate> {
        let bucket = self.resource()?.rate;
        let Some(Rate { limit, window_ms }) = self.written_rate else { return Some(bucket) };
        let windows = bucket.limit.div_ceil(limit.max(1)).max(1);
        Some(Rate {
            limit: limit.saturating_mul(windows),
            window_ms: window_ms.saturating_mul(windows),
        })
    }

    /// The seconds until a zone's bucket is full, if its figures are known.
    pub fn full_in_s(&self) -> Option<u32> {
        Some(refill_s(self.resource()?.rate, self.usage()?.used.into()).ceil() as u32)
    }

    /// The seconds until a zone has one more token to give, if its figures are known.
    pub fn more_in_s(&self) -> Option<u32> {
        let (rate, used) = (self.resource()?.rate, self.usage()?.used);
        let debt = used.saturating_sub(rate.limit);
        let seconds = refill_s(rate, f64::from(debt) + f64::from(used.min(1))).ceil() as u32;
        // An account knows the fraction of a token that the figures round away.
        Some(if self.state.is_denied() { seconds.min(self.state.wait_s()) } else { seconds })
    }

    /// Denies a zone whose bucket lacks `missing` tokens, debts included.
    pub fn deny(&mut self, by: By, missing: f64) {
        let Some(Resource { rate, tokens, .. }) = self.resource() else { return };
        // No wait gives a bucket more than it can hold.
        let missing = missing - f64::from(tokens.saturating_sub(rate.limit));
        let seconds = match self.retry_after {
            RetryAfter::Window => {
                (missing / f64::from(rate.limit)).ceil().max(1.0)
                    * refill_s(rate, rate.limit.into())
            }
            RetryAfter::Refill => refill_s(rate, missing),
        };
        self.state = State::Denied { by, wait_s: (seconds.ceil() as u32).max(1) };
    }
}

impl RetryAfter {
    pub const NAMES: [(&str, Self); 2] = [("window", Self::Window), ("refill", Self::Refill)];
}

/// The seconds in which so many tokens refill. At a rate of zero it is a window, after which the
/// client may as well ask again.
fn refill_s(rate: Rate, tokens: f64) -> f64 {
    let window_ms = f64::from(rate.window_ms);
    match rate.limit {
        0 => window_ms / 1000.0,
        limit => tokens * window_ms / (f64::from(limit) * 1000.0),
    }
}

impl By {
    /// All that make a real decision, the servers first.
    pub const ALL: [Self; 4] = [Self::Server, Self::Credit, Self::Lease, Self::Cache];

    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Cache => "cache",
            Self::Lease => "lease",
            Self::Credit => "credit",
            Self::Size => "size",
            Self::Local(_) => "local",
        }
    }
}

impl Mode {
    pub fn is_off(self) -> bool {
        self == Self::default()
    }

    pub fn cache(self) -> Duration {
        Duration::from_millis(self.cache_ms.into())
    }

    pub fn lease(self) -> Duration {
        Duration::from_millis(self.lease_ms.into())
    }
}

impl State {
    pub fn is_denied(self) -> bool {
        matches!(self, Self::Denied { .. })
    }

    pub fn decided_by(self) -> Option<By> {
        match self {
            Self::Granted(by) | Self::Denied { by, .. } => Some(by),
            _ => None,
        }
    }

    /// Why no server decided, if one was asked and did not.
    pub fn failure(self) -> Option<Cause> {
        match self {
            Self::Unanswered(cause)
            | Self::Granted(By::Local(cause))
            | Self::Denied { by: By::Local(cause), .. } => Some(cause),
            _ => None,
        }
    }

    /// The seconds after which a denied item may pass, and 0 for any other.
    pub(crate) fn wait_s(self) -> u32 {
        match self {
            Self::Denied { wait_s, .. } => wait_s,
            _ => 0,
        }
    }
}
