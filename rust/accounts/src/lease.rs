//! Tokens that a server has granted ahead of demand.

use std::time::{Duration, Instant};

/// The tokens that may lapse for each one that is spent.
const STAKE: f64 = 0.1;

#[derive(Default)]
pub(crate) struct Lease {
    /// The older one is first, and is spent first.
    lots: [Option<Lot>; 2],
    /// What was wanted lately, each part fading with its age, and when the last of it was.
    demand: Option<(Demand, Instant)>,
    /// The cost of the latest request, if it has come since a payment was last considered.
    pub wanted_for: Option<u32>,
    /// Requests have taken all that it held, since the latest purchase was started.
    pub ran_dry: bool,
    /// Taken for requests that still wait, and may be refused.
    pub set_aside: u64,
    /// How many tokens may be put at risk: a share of those spent, less those that have lapsed.
    pub stake: f64,
}

/// One large final cost is many tokens, but no sign that more will follow within a term.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demand {
    pub requests: f64,
    pub tokens: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lot {
    pub tokens: u32,
    /// When they were asked for, which is no later than when they were granted.
    pub bought: Instant,
}

impl Lease {
    /// The tokens that are younger than `term`.
    pub fn held(&self, term: Duration, now: Instant) -> u32 {
        self.lots.iter().flatten().filter(|lot| now < lot.bought + term).map(|lot| lot.tokens).sum()
    }

    /// Takes all the tokens or none.
    pub fn take(&mut self, tokens: u32, term: Duration, now: Instant) -> Option<Lot> {
        if self.held(term, now) < tokens {
            return None;
        }
        self.tidy(term, now);
        let bought = self.lots[0]?.bought;
        let mut wanted = tokens;
        for lot in self.lots.iter_mut().flatten() {
            let taken = lot.tokens.min(wanted);
            lot.tokens -= taken;
            wanted -= taken;
        }
        Some(Lot { tokens, bought })
    }

    /// Adds as much of `lot` as keeps the lease within `most`.
    pub fn add(&mut self, mut lot: Lot, most: u32, term: Duration, now: Instant) {
        self.tidy(term, now);
        lot.tokens = lot.tokens.min(most.saturating_sub(self.held(term, now)));
        if lot.tokens == 0 || now >= lot.bought + term {
            return;
        }
        self.lots = match self.lots {
            [None, _] => [Some(lot), None],
            [Some(old), None] if old.bought <= lot.bought => [Some(old), Some(lot)],
            [Some(new), None] => [Some(lot), Some(new)],
            [Some(old), Some(new)] if new.bought < lot.bought => [Some(old.merge(new)), Some(lot)],
            [Some(old), Some(new)] => [Some(old.merge(lot)), Some(new)],
        };
    }

    /// About as much as was wanted in the last `span`.
    pub fn demand(&self, span: Duration, now: Instant) -> Demand {
        self.demand.map_or_else(Demand::default, |(demand, at)| {
            let weight = (-(now - at).div_duration_f64(span)).exp();
            Demand { requests: weight * demand.requests, tokens: weight * demand.tokens }
        })
    }

    pub fn note_demand(&mut self, more: Demand, span: Duration, now: Instant) {
        let Demand { requests, tokens } = self.demand(span, now);
        let sum = Demand { requests: requests + more.requests, tokens: tokens + more.tokens };
        self.demand = Some((sum, now));
    }

    pub fn note_spent(&mut self, tokens: f64, term: Duration, now: Instant) {
        self.tidy(term, now);
        self.stake += STAKE * tokens;
    }

    pub fn is_in_use(&self, term: Duration, now: Instant) -> bool {
        self.set_aside > 0
            || self.held(term, now) > 0
            || self.demand.is_some_and(|(_, at)| now < at + term)
    }

    /// Drops the lots that are spent or have lapsed.
    fn tidy(&mut self, term: Duration, now: Instant) {
        let lapsed = self.lots.iter().flatten().filter(|lot| now >= lot.bought + term);
        self.stake = lapsed.fold(self.stake, |stake, lot| stake - f64::from(lot.tokens)).max(0.0);
        let mut live =
            self.lots.into_iter().flatten().filter(|lot| lot.tokens > 0 && now < lot.bought + term);
        self.lots = [live.next(), live.next()];
    }
}

impl Lot {
    /// No token comes out younger than it went in.
    fn merge(self, other: Self) -> Self {
        Self { tokens: self.tokens + other.tokens, bought: self.bought.min(other.bought) }
    }
}
