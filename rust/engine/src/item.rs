//! A rule, and what has become of it.

use std::ops::Deref;

use ratelimitly_common::Cause;
use ratelimitly_proto::{Guard, Rate, Resource, Restriction, Status, Terms, Usage};
use serde::{Deserialize, Serialize};

use crate::count::Count;
use crate::options::Fail;
use crate::outcome::Outcome;
use crate::reservations::Reservation;
use crate::rule::{Ask, LocalRate, Name, RetryAfter, Rule};

/// It dereferences to its rule, which changes only to take its local rate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    rule: Rule,
    state: State,
    usage: Option<Usage>,
    latency: Option<Latency>,
    recalled: bool,
    charged_locally: bool,
    reservation: Option<Reservation>,
    recorded: Option<Count>,
}

/// The answer to a guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latency {
    pub ms: u32,
    pub passes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Not decided yet. No item is open in a decision.
    Open,
    Granted(By),
    /// `wait_s` is 0 for a guard with `shed=all`.
    Denied {
        by: By,
        wait_s: u32,
    },
    /// Neither charged nor at fault: it does not apply, or another item refused the request.
    Skipped,
    /// With `deny`, the request is refused whatever the fail policy says.
    Unusable {
        deny: bool,
    },
    Unanswered(Cause),
}

/// Who decided an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum By {
    /// The embedded one too.
    Server,
    /// A remembered denial, or a guard's remembered answer.
    Cache,
    Lease,
    Credit,
    /// A gradual guard's limit.
    Host,
    /// Nobody was asked: the rate is zero, or the cost is too large to send.
    Size,
    /// `fail local`, because of this failure.
    Local(Cause),
}

impl Item {
    /// A zone whose rate is zero is denied from the start, since the wire has no such rate. A quota
    /// of zero may have been topped up.
    #[inline]
    pub(crate) fn new(rule: Rule) -> Self {
        let (state, usage) = match rule.ask {
            Ask::Tokens { resource, .. }
                if resource.rate.limit == 0 && resource.periods().is_none() =>
            {
                (
                    State::Denied { by: By::Size, wait_s: resource.rate.window_ms / 1000 },
                    Some(resource.answer(0, resource.tokens.max(1))),
                )
            }
            Ask::Tokens { .. } | Ask::Latency(_) => (State::Open, None),
            Ask::Nothing => (State::Skipped, None),
            Ask::Unusable { deny, .. } => (State::Unusable { deny }, None),
        };
        Self {
            rule,
            state,
            usage,
            latency: None,
            recalled: false,
            charged_locally: false,
            reservation: None,
            recorded: None,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// Of a zone's bucket, if a server, an account or the host's count has spoken of it.
    pub fn usage(&self) -> Option<Usage> {
        self.usage
    }

    /// The same for a guard.
    pub fn latency(&self) -> Option<Latency> {
        self.latency
    }

    /// What our own stores have said of a zone's bucket.
    pub fn status(&self) -> Option<Status> {
        self.usage?.status
    }

    /// That of the rule, unless an override or a top-up has changed it.
    pub fn shown_rate(&self) -> Option<Rate> {
        let asked = self.resource()?.rate;
        self.status().map(|it| it.rate).filter(|&rate| rate != asked).or(self.rule.shown_rate())
    }

    /// The window of [`Self::shown_rate`].
    pub fn shown_window_s(&self) -> Option<u32> {
        Some(match (self.shown_rate()?.window_ms, self.resource()?.periods()) {
            (u32::MAX, Some(periods)) => periods.current().length_s(),
            (window_ms, _) => window_ms / 1000,
        })
    }

    /// The tokens that a zone's bucket has left, if that is known.
    pub fn remaining(&self) -> Option<u32> {
        Some(self.usage?.remaining(self.resource()?.rate.limit))
    }

    /// The seconds until a zone's bucket is full, if its usage is known.
    pub fn full_in_s(&self) -> Option<u32> {
        Some(self.seconds_until(|_, used| used.into())?.max(self.blocked_s()))
    }

    /// The seconds until a zone has one more token to give, if its usage is known.
    pub fn more_in_s(&self) -> Option<u32> {
        let debt_and_one =
            |limit, used: u32| f64::from(used.saturating_sub(limit)) + f64::from(used.min(1));
        let seconds = self.seconds_until(debt_and_one)?.max(self.blocked_s());
        // An account knows the fraction of a token that the usage rounds away.
        Some(if self.state.is_denied() { seconds.min(self.state.wait_s()) } else { seconds })
    }

    /// What a request would come to if this were its only item.
    pub(crate) fn outcome(&self, fail: Fail) -> Outcome {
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

    /// Whether it is a zone that costs nothing, whose bucket is only read.
    pub(crate) fn is_free(&self) -> bool {
        self.resource().is_some_and(|resource| resource.tokens == 0)
    }

    /// Whether its state was found in this scope, rather than in an earlier one of the request.
    pub(crate) fn is_fresh(&self) -> bool {
        !self.recalled
    }

    /// Whether an earlier scope took its tokens under `fail local`.
    pub(crate) fn was_charged_locally(&self) -> bool {
        self.charged_locally
    }

    pub(crate) fn reservation(&self) -> Option<Reservation> {
        self.reservation
    }

    /// For a zone with terms: the count on the servers that its cost has gone to, or is on its way to.
    pub(crate) fn recorded(&self) -> Option<Count> {
        self.recorded
    }

    /// Whether it is a rate with refunds that got no answer. Since no more than a bucket of an outage
    /// is recorded, the refunds of its reservations could take more back than they had put in.
    pub(crate) fn is_recorded_at_its_end(&self) -> bool {
        let is_rate = self.recorded.is_some_and(|count| count.period.is_none());
        is_rate && self.mode.refunds && self.state.failure().is_some()
    }

    pub(crate) fn set_recorded(&mut self, count: Option<Count>) {
        self.recorded = count;
    }

    /// Takes the state in which an earlier scope left it. Unless that `stands`, it is decided anew.
    pub(crate) fn recall(&mut self, earlier: State, stands: bool) {
        if stands {
            (self.state, self.recalled) = (earlier, true);
        } else {
            self.charged_locally = matches!(earlier, State::Granted(By::Local(_)));
        }
    }

    /// Opens it again, at the rate that holds under `fail local`. A quota that has none passes.
    pub(crate) fn reopen_locally(&mut self, cause: Cause) {
        (self.state, self.usage) = (State::Open, None);
        let Ask::Tokens { resource, local_rate } = &mut self.rule.ask else { return };
        if let Some(LocalRate { written, bucket }) = *local_rate {
            resource.rate = bucket;
            resource.terms = resource.terms.map(|terms| Terms { periods: None, ..terms });
            self.rule.written_rate = self.rule.written_rate.and(Some(written));
        } else if resource.periods().is_some() {
            self.state = State::Granted(By::Local(cause));
        }
    }

    /// Opens what an account has refused, or has skipped for that.
    pub(crate) fn reopen_after_the_accounts(&mut self) {
        let is_undone = matches!(self.state, State::Skipped | State::Denied { by: By::Cache, .. });
        if is_undone && self.is_fresh() && self.ask != Ask::Nothing {
            (self.state, self.usage, self.latency) = (State::Open, None, None);
        }
    }

    /// Whether it is a guard that the servers have failed in this scope, or a remembered answer of theirs.
    pub(crate) fn fails_at_the_servers(&self) -> bool {
        self.latency.is_some_and(|latency| !latency.passes)
    }

    /// Grants a guard that has been answered, whatever the answer, and opens what its failure skipped.
    pub(crate) fn reopen_for_a_probe(&mut self) {
        if self.latency.is_some() {
            self.state = State::Granted(self.state.decided_by().unwrap_or(By::Server));
        } else if self.state == State::Skipped && self.ask != Ask::Nothing {
            (self.state, self.usage) = (State::Open, None);
        }
    }

    pub(crate) fn set_state(&mut self, state: State) {
        self.state = state;
    }

    pub(crate) fn set_usage(&mut self, usage: Usage) {
        self.usage = Some(usage);
    }

    /// Denies a guard that fails.
    pub(crate) fn set_latency(&mut self, latency: Latency, by: By) {
        self.latency = Some(latency);
        if !latency.passes {
            self.state = State::Denied { by, wait_s: 0 };
        }
    }

    /// Returns the one that it had.
    pub(crate) fn replace_reservation(&mut self, new: Option<Reservation>) -> Option<Reservation> {
        std::mem::replace(&mut self.reservation, new)
    }

    /// Denies a zone whose bucket lacks `missing` tokens, debts included.
    pub(crate) fn deny(&mut self, by: By, missing: f64) {
        let Some(Resource { rate, tokens, .. }) = self.resource() else { return };
        // No wait gives a bucket more than it can hold.
        let to_refill = missing - f64::from(tokens.saturating_sub(rate.limit));
        let seconds = match (self.status().filter(|it| it.overrules_the_rate()), self.retry_after) {
            (Some(Status { wait_ms: 0, left_ms, .. }), _) if missing > 0.0 => {
                left_ms as f64 / 1000.0
            }
            (Some(Status { wait_ms, .. }), _) => wait_ms as f64 / 1000.0,
            (None, RetryAfter::Window) => {
                (to_refill / f64::from(rate.limit.max(1))).ceil().max(1.0)
                    * refill_s(rate, rate.limit.into())
            }
            (None, RetryAfter::Refill) => refill_s(rate, to_refill),
        };
        self.state = State::Denied { by, wait_s: (seconds.ceil() as u32).max(1) };
    }

    /// Until so many `tokens` are back, given the limit and what is used. A quota's all come at once.
    fn seconds_until(&self, tokens: impl FnOnce(u32, u32) -> f64) -> Option<u32> {
        let (rate, used) = match self.status() {
            Some(status) if status.is_quota() => return Some(status.left_ms.div_ceil(1000) as u32),
            Some(status) => (status.rate, status.used),
            None => (self.resource()?.rate, self.usage?.used),
        };
        Some(refill_s(rate, tokens(rate.limit, used)).ceil() as u32)
    }

    fn blocked_s(&self) -> u32 {
        let blocked = self.status().filter(|status| status.restriction == Restriction::Blocked);
        blocked.map_or(0, |status| status.wait_ms.div_ceil(1000) as u32)
    }
}

impl Deref for Item {
    type Target = Rule;

    fn deref(&self) -> &Rule {
        &self.rule
    }
}

impl From<&Guard> for Latency {
    fn from(answer: &Guard) -> Self {
        Self { ms: answer.latency_ms, passes: answer.passes() }
    }
}

impl By {
    /// All that make a real decision, the servers first.
    pub const ALL: [Self; 5] = [Self::Server, Self::Credit, Self::Lease, Self::Cache, Self::Host];

    /// Its index in [`Self::ALL`].
    pub(crate) fn rank(self) -> Option<usize> {
        Self::ALL.iter().position(|&by| by == self)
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

/// The seconds in which so many tokens refill. At a rate of zero it is a window, after which the
/// client may as well ask again.
fn refill_s(rate: Rate, tokens: f64) -> f64 {
    let window_ms = f64::from(rate.window_ms);
    match rate.limit {
        0 => window_ms / 1000.0,
        limit => tokens * window_ms / (f64::from(limit) * 1000.0),
    }
}
