//! Tokens that a server has granted ahead of demand.

use std::time::Duration;

use ratelimitly_host::Moment;

/// The tokens that may lapse for each one that is spent.
const STAKE: f64 = 0.1;
/// The share of its limit above which a bucket can spare tokens that may lapse.
const NEARLY_FULL: f64 = 0.9;

#[derive(Default)]
pub(super) struct Lease {
    /// The older one is first, and is spent first.
    lots: [Option<Lot>; 2],
    /// What was wanted lately, each part fading with its age, and when the last of it was.
    demand: Option<(Demand, Moment)>,
    /// The cost of the latest request, if it has come since a payment was last considered.
    pub wanted_for: Option<u32>,
    /// Requests have taken all that it held, since the latest purchase was started.
    pub ran_dry: bool,
    /// Taken for requests that still wait, and may be refused.
    pub set_aside: u64,
    /// How many tokens may be bought and left to expire: a share of those spent, less those expired.
    stake: f64,
    /// Bought and never spent, since [`Self::take_lapsed`].
    lapsed: u32,
    /// That of the count which the tokens are from.
    generation: u32,
    /// The end of a quota's period, which no token outlasts.
    ends: Option<Moment>,
}

/// One large final cost is many tokens, but no sign that more will follow within a term.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    pub requests: f64,
    pub tokens: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lot {
    pub tokens: u32,
    /// When they were asked for, which is no later than when they were granted.
    pub bought: Moment,
    pub generation: u32,
}

/// What a bucket has to sell, in tokens.
pub(super) struct Availability {
    pub available: f64,
    pub limit: f64,
    /// The most to hold: what refills in the lease's term, or a small share of a quota.
    pub in_a_term: f64,
    /// It has lately denied a request.
    pub is_exhausted: bool,
}

impl Lease {
    /// How many tokens to buy, so that `cover` of the demand for requests of this `cost` is held.
    pub fn purchase(
        &self,
        cost: f64,
        bucket: Availability,
        term: Duration,
        cover: Duration,
        now: Moment,
    ) -> u32 {
        let Availability { available, limit, in_a_term, is_exhausted } = bucket;
        // A lease that ran dry underestimates demand, because requests that wait arrive more slowly.
        let growth = if self.ran_dry && !is_exhausted { 3.0 } else { 1.0 };
        let demand = self.demand(cover, now);
        let wanted = (growth * demand.tokens).min(in_a_term);
        // Other workers need their part of the bucket. Once it is exhausted, what is bought is
        // sure to be spent, and a small part would leave the refill lying there.
        let parts = if is_exhausted { 2.0 } else { 8.0 };
        // Tokens that lapse are lost. That does no harm to a bucket that is nearly full, and any
        // other risks only a part of what has really been spent.
        let surplus = (available - NEARLY_FULL * limit) / 4.0;
        let target = wanted.min(available / parts).min(surplus.max(self.stake));
        let held = self.stock(term, now);
        let is_hot = demand.requests >= 2.0 && wanted.min(demand.tokens) >= 2.0 * cost;
        if !is_hot || target - held < cost || held > wanted / 2.0 {
            return 0;
        }
        (target - held) as u32
    }

    /// The tokens that are held, with those that are set aside and may come back.
    pub fn stock(&self, term: Duration, now: Moment) -> f64 {
        f64::from(self.held(term, now)) + self.set_aside as f64
    }

    /// The tokens that are younger than `term`.
    pub fn held(&self, term: Duration, now: Moment) -> u32 {
        self.lots
            .iter()
            .flatten()
            .filter(|lot| self.is_live(lot, term, now))
            .map(|lot| lot.tokens)
            .sum()
    }

    /// Takes all the tokens or none.
    pub fn take(&mut self, tokens: u32, term: Duration, now: Moment) -> Option<Lot> {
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
        Some(Lot { tokens, bought, generation: self.generation })
    }

    /// Adds as much of `lot` as keeps the lease within `most`.
    pub fn add(&mut self, mut lot: Lot, most: u32, term: Duration, now: Moment) {
        self.tidy(term, now);
        if lot.generation != self.generation {
            return;
        }
        let room = if self.is_live(&lot, term, now) {
            most.saturating_sub(self.held(term, now))
        } else {
            0
        };
        self.lapsed = self.lapsed.saturating_add(lot.tokens.saturating_sub(room));
        lot.tokens = lot.tokens.min(room);
        if lot.tokens == 0 {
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

    /// Says which count the next lot is from. Those of another are worth nothing now.
    pub fn move_to(&mut self, generation: u32, ends: Option<Moment>) {
        if generation != self.generation {
            (self.lots, self.lapsed, self.generation) = ([None; 2], 0, generation);
        }
        self.ends = ends;
    }

    pub fn take_lapsed(&mut self, term: Duration, now: Moment) -> u32 {
        self.tidy(term, now);
        std::mem::take(&mut self.lapsed)
    }

    /// About as much as was wanted in the last `span`.
    fn demand(&self, span: Duration, now: Moment) -> Demand {
        self.demand.map_or_else(Demand::default, |(demand, at)| {
            let weight = (-(now - at).div_duration_f64(span)).exp();
            Demand { requests: weight * demand.requests, tokens: weight * demand.tokens }
        })
    }

    pub fn note_demand(&mut self, more: Demand, span: Duration, now: Moment) {
        let Demand { requests, tokens } = self.demand(span, now);
        let sum = Demand { requests: requests + more.requests, tokens: tokens + more.tokens };
        self.demand = Some((sum, now));
    }

    pub fn note_spent(&mut self, tokens: f64, term: Duration, now: Moment) {
        self.tidy(term, now);
        self.stake += STAKE * tokens;
    }

    pub fn is_in_use(&self, term: Duration, now: Moment) -> bool {
        self.set_aside > 0
            || self.held(term, now) > 0
            || self.demand.is_some_and(|(_, at)| now < at + term)
    }

    /// Drops the lots that are spent or have lapsed.
    fn tidy(&mut self, term: Duration, now: Moment) {
        let lapsed = self.lots.iter().flatten().filter(|lot| !self.is_live(lot, term, now));
        let lapsed: u32 = lapsed.map(|lot| lot.tokens).sum();
        self.stake = (self.stake - f64::from(lapsed)).max(0.0);
        self.lapsed = self.lapsed.saturating_add(lapsed);
        let mut live = self
            .lots
            .into_iter()
            .flatten()
            .filter(|lot| lot.tokens > 0 && self.is_live(lot, term, now));
        self.lots = [live.next(), live.next()];
    }

    fn is_live(&self, lot: &Lot, term: Duration, now: Moment) -> bool {
        now < lot.bought + term && self.ends.is_none_or(|ends| now < ends)
    }
}

impl Lot {
    /// Merged lots take the older time, so that no token outlives its term.
    fn merge(self, other: Self) -> Self {
        Self { tokens: self.tokens + other.tokens, bought: self.bought.min(other.bought), ..self }
    }
}
