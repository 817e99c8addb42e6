//! All that a store has on one bucket, at one moment.

use ratelimitly_proto::{Effect, Id, Period, Rate, Resource, Restriction, Status, Usage};

use crate::bucket::Bucket;
use crate::records::{Marks, Override, Quota, saturate};
use crate::tables::Tables;

/// A reset or a top-up of a rate is kept for its window, and for at least this long.
const LEAST_KEPT_MS: u32 = 60_000;
/// The wait that is told where nothing says when a denial will end.
const UNKNOWN_WAIT_MS: u64 = 1000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub count: Count,
    pub marks: Option<Marks>,
    pub overridden: Option<Override>,
    now_ms: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Count {
    Rate(Bucket),
    /// With the period that was asked for, and whether it takes no more room.
    Quota {
        quota: Quota,
        period: Period,
        is_stored: bool,
    },
    /// It grants nothing: the rate has a zero in it, the store's clock is in neither of the quota's
    /// periods, or there is no room for the quota.
    None,
}

impl Entry {
    #[inline]
    pub fn load(tables: &impl Tables, resource: &Resource) -> Self {
        let (id, now_ms) = (resource.id, tables.now_ms());
        let count = match resource.periods() {
            Some(periods) => periods.at(tables.unix_ms()).map_or(Count::None, |period| {
                let stored = tables.quota(id);
                let quota = Quota::of(stored, period, resource.rate.limit);
                Count::Quota { quota, period, is_stored: stored.is_some() }
            }),
            None => (tables.bucket(id).or(Bucket::new(resource.rate, 0, now_ms)))
                .map_or(Count::None, |bucket| Count::Rate(bucket.refilled(now_ms))),
        };
        let marks = tables.marks(id).filter(|marks| now_ms < marks.expiry_ms());
        let overridden = tables.override_of(id).filter(|it| now_ms < it.until_ms);
        let mut entry =
            Self { count, marks: marks.map(|it| it.at(now_ms)), overridden: None, now_ms };
        if marks.is_some() || overridden.is_some() {
            entry.set_override(overridden);
            entry.draw_top_up();
        }
        entry
    }

    /// A quota must have room.
    #[inline]
    pub fn save(&self, tables: &mut impl Tables, id: Id) {
        match self.count {
            Count::Rate(bucket) if bucket.used() > 0 || tables.bucket(id).is_some() => {
                tables.put_bucket(id, bucket)
            }
            Count::Quota { quota, is_stored, .. } if is_stored || quota.used + quota.top_up > 0 => {
                tables.put_quota(id, quota)
            }
            _ => {}
        }
        self.marks.inspect(|&marks| tables.put_marks(id, marks));
        if let Some(overridden @ Override { bucket: Some(_), .. }) = self.overridden {
            tables.put_override(id, overridden, None);
        }
    }

    /// A new rate starts with what has been used, so that no client gains by being slowed.
    pub fn set_override(&mut self, mut overridden: Option<Override>) {
        if let Some(Override { effect: Effect::Rate(rate), bucket, .. }) = &mut overridden {
            let used = match self.count {
                Count::None => None,
                _ => Some(self.bucket().map_or(0, Bucket::used)),
            };
            let start = || Some(Bucket::new(*rate, 0, self.now_ms)?.spend(used?));
            *bucket = bucket.map(|bucket| bucket.refilled(self.now_ms)).or_else(start);
        }
        self.overridden = overridden;
    }

    pub fn is_new_quota(&self) -> bool {
        matches!(self.count, Count::Quota { is_stored: false, .. })
    }

    /// The bucket whose refill decides.
    pub fn bucket(&self) -> Option<Bucket> {
        match (self.overridden.and_then(|it| it.bucket), self.count) {
            (Some(bucket), _) | (None, Count::Rate(bucket)) => Some(bucket),
            _ => None,
        }
    }

    /// The tokens by which it is short of `wanted`.
    #[inline]
    pub fn deficit(&self, wanted: u32) -> u32 {
        match self.restriction() {
            Restriction::Blocked => wanted.max(1),
            Restriction::Allowed => 0,
            _ => {
                let lacking = self.bucket().map_or(0, |bucket| bucket.deficit(wanted));
                lacking.saturating_sub(self.top_up()).max(self.quota_deficit(wanted))
            }
        }
    }

    /// A quota is money, so it counts even what an override lets through.
    #[inline]
    pub fn spend(&mut self, tokens: u32) {
        let restriction = self.restriction();
        match &mut self.count {
            Count::Quota { quota, .. } => quota.used = quota.used.saturating_add(tokens.into()),
            Count::Rate(_) if restriction == Restriction::Allowed => {}
            // A higher rate must leave no debt behind when it ends.
            Count::Rate(own) if restriction == Restriction::OtherRate => {
                *own = own.spend(tokens.min(own.rate().limit.saturating_sub(own.used())))
            }
            Count::Rate(own) => *own = own.spend(tokens),
            Count::None => {}
        }
        self.change_override(|bucket| bucket.spend(tokens));
        self.draw_top_up();
    }

    /// Undoes a [`Self::spend`]. Under an override, the bucket's own count gets back only what it gave.
    pub fn refund(&mut self, tokens: u32) {
        let Count::Rate(own) = self.count else { return self.give_back(tokens) };
        let spared = match self.overridden {
            Some(Override { effect: Effect::Allow, .. }) => tokens,
            Some(Override { bucket: Some(other), .. }) => {
                other.used().saturating_sub(own.rate().limit.max(own.used()))
            }
            _ => 0,
        };
        self.count = Count::Rate(own.give_back(tokens.saturating_sub(spared)));
        self.change_override(|bucket| bucket.give_back(tokens));
    }

    fn give_back(&mut self, tokens: u32) {
        match &mut self.count {
            Count::Quota { quota, .. } => quota.used = quota.used.saturating_sub(tokens.into()),
            Count::Rate(own) => *own = own.give_back(tokens),
            Count::None => {}
        }
        self.change_override(|bucket| bucket.give_back(tokens));
    }

    /// Returns whether there was anything to forget. A top-up was paid for, and stays.
    pub fn reset(&mut self) -> bool {
        let was_banned = self.ban_left_ms() > 0;
        let was_used = self.bucket().is_some_and(|bucket| bucket.used() > 0)
            || matches!(self.count, Count::Quota { is_stored: true, .. });
        self.give_back(u32::MAX);
        self.marks.iter_mut().for_each(|marks| marks.banned_until_ms = 0);
        if let Count::Quota { quota, .. } = &mut self.count {
            (quota.used, quota.generation) = (0, quota.generation.wrapping_add(1));
        } else if was_used || was_banned {
            self.keep_marks().reset_ms = self.now_ms;
        }
        was_used || was_banned
    }

    pub fn grant(&mut self, tokens: u32) {
        if let Count::Quota { quota, .. } = &mut self.count {
            quota.top_up = quota.top_up.saturating_add(tokens.into());
        } else {
            let marks = self.keep_marks();
            marks.top_up = marks.top_up.saturating_add(tokens);
            self.draw_top_up();
        }
    }

    /// Returns whether it did. A refusal during a ban or a block starts none.
    pub fn ban(&mut self, ban_ms: u32) -> bool {
        let starts = ban_ms > 0 && self.restriction() != Restriction::Blocked;
        if starts {
            self.marks.get_or_insert_default().banned_until_ms = self.now_ms + u64::from(ban_ms);
        }
        starts
    }

    /// `None` for a rate that has not been reset lately.
    pub fn generation(&self) -> Option<u32> {
        match self.count {
            Count::Quota { quota, .. } => Some(quota.generation),
            _ => self.reset_ms().map(|reset_ms| reset_ms as u32),
        }
    }

    /// The answer to a resource that was short of `wanted` by `deficit`.
    #[inline]
    pub fn usage(&self, asked: &Resource, wanted: u32, deficit: u32, unix_ms: u64) -> Usage {
        if let (Count::Rate(bucket), None, None, None) =
            (self.count, self.marks, self.overridden, asked.terms)
        {
            return asked.answer(bucket.used(), deficit);
        }
        let wait_ms = if deficit > 0 { self.wait_ms(wanted, unix_ms) } else { 0 };
        let status = Status { wait_ms, ..self.status(asked.rate, unix_ms) };
        let used = match status.restriction {
            Restriction::None if status.rate == asked.rate => status.used,
            _ => asked.rate.limit.saturating_sub(status.remaining()),
        };
        Usage { status: Some(status), ..asked.answer(used, deficit) }
    }

    fn status(&self, asked: Rate, unix_ms: u64) -> Status {
        let restriction = self.restriction();
        let status = Status {
            rate: asked,
            restriction,
            generation: self.generation().unwrap_or(0),
            reset_ago_ms: self.reset_ms().map(|at_ms| saturate(self.now_ms.saturating_sub(at_ms))),
            ..Status::default()
        };
        match (self.count, self.bucket()) {
            (Count::Quota { quota, period, .. }, _) => Status {
                rate: Rate { limit: saturate(quota.size()), window_ms: period.length_ms() },
                used: saturate(quota.used),
                end_s: period.end_s,
                left_ms: period.end_ms() - unix_ms,
                ..status
            },
            (_, Some(bucket)) => {
                let limit = bucket.rate().limit.saturating_add(self.top_up());
                let used = if restriction == Restriction::Allowed { 0 } else { bucket.used() };
                Status { rate: Rate { limit, ..bucket.rate() }, used, ..status }
            }
            (_, None) => status,
        }
    }

    fn wait_ms(&self, wanted: u32, unix_ms: u64) -> u64 {
        let override_left_ms = self.overridden.map(|it| it.until_ms - self.now_ms);
        let refill_ms = self.bucket().map_or(0, |bucket| bucket.wait_ms(wanted));
        let of_rate = match self.overridden.map(|it| it.effect) {
            Some(Effect::Block) => override_left_ms.map_or(0, |left_ms| left_ms.max(refill_ms)),
            _ => override_left_ms.map_or(refill_ms, |left_ms| left_ms.min(refill_ms)),
        };
        let of_count = match self.count {
            Count::Quota { period, .. } if self.quota_deficit(wanted) > 0 => {
                period.end_ms() - unix_ms
            }
            Count::None => UNKNOWN_WAIT_MS,
            _ => 0,
        };
        of_rate.max(of_count).max(self.ban_left_ms())
    }

    #[inline]
    fn restriction(&self) -> Restriction {
        match self.overridden.map(|it| it.effect) {
            Some(Effect::Allow) => Restriction::Allowed,
            Some(Effect::Block) => Restriction::Blocked,
            _ if self.ban_left_ms() > 0 || matches!(self.count, Count::None) => {
                Restriction::Blocked
            }
            Some(Effect::Rate(_)) => Restriction::OtherRate,
            None => Restriction::None,
        }
    }

    fn quota_deficit(&self, wanted: u32) -> u32 {
        if let Count::Quota { quota, .. } = self.count { quota.deficit(wanted) } else { 0 }
    }

    /// Of a rate.
    fn top_up(&self) -> u32 {
        self.marks.map_or(0, |marks| marks.top_up)
    }

    fn ban_left_ms(&self) -> u64 {
        self.marks.map_or(0, |marks| marks.banned_until_ms.saturating_sub(self.now_ms))
    }

    fn reset_ms(&self) -> Option<u64> {
        self.marks.map(|marks| marks.reset_ms).filter(|&reset_ms| reset_ms > 0)
    }

    /// While they last, hosts are told the bucket's status.
    pub fn keep_marks(&mut self) -> &mut Marks {
        let window_ms = if let Count::Rate(own) = self.count { own.rate().window_ms } else { 0 };
        let marks = self.marks.get_or_insert_default();
        marks.kept_until_ms = self.now_ms + u64::from(window_ms.max(LEAST_KEPT_MS));
        marks
    }

    /// Refills the bucket from what has been granted to it.
    fn draw_top_up(&mut self) {
        let bucket = self.bucket();
        let Some(marks) = &mut self.marks else { return };
        let drawn = marks.top_up.min(bucket.map_or(0, Bucket::used));
        marks.top_up -= drawn;
        self.give_back(drawn);
    }

    fn change_override(&mut self, change: impl FnOnce(Bucket) -> Bucket) {
        if let Some(Override { bucket: Some(bucket), .. }) = &mut self.overridden {
            *bucket = change(*bucket);
        }
    }
}
