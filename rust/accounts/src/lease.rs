//! Tokens that a server has granted ahead of demand.

use std::time::{Duration, Instant};

#[derive(Default)]
pub(crate) struct Lease {
    /// The older one is first, and is spent first.
    lots: [Option<Lot>; 2],
    /// The tokens wanted lately, each fading with its age, and when the last of them was.
    demand: Option<(f64, Instant)>,
    /// Requests have taken all that it held, since the latest purchase was started.
    pub ran_dry: bool,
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
        self.ran_dry |= self.held(term, now) < tokens;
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

    /// About as many tokens as were wanted in the last `span`.
    pub fn demand(&self, span: Duration, now: Instant) -> f64 {
        self.demand.map_or(0.0, |(tokens, at)| tokens * (-(now - at).div_duration_f64(span)).exp())
    }

    pub fn note_demand(&mut self, tokens: u16, span: Duration, now: Instant) {
        self.demand = Some((self.demand(span, now) + f64::from(tokens), now));
    }

    pub fn is_in_use(&self, term: Duration, now: Instant) -> bool {
        self.held(term, now) > 0 || self.demand.is_some_and(|(_, at)| now < at + term)
    }

    /// Drops the lots that are spent or have lapsed.
    fn tidy(&mut self, term: Duration, now: Instant) {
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
