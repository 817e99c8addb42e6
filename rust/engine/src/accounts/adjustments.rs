//! What the host has still to tell our own servers: final costs, refunds, unspent leases, and what
//! was admitted in an outage.
//!
//! Each count has one record in host memory, in which these add up. One part of it at a time is on its
//! way, as an operation that takes effect once. So any worker may send that again until it is answered.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::{Key, Moment, Record};
use ratelimitly_proto::{Action, Id, Operation, Period, Rate, Response};

use super::Ledger;
use super::payments::Subject;
use crate::count::Count;

/// After this, its sender may have died.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE_AFTER_SILENCE: Duration = Duration::from_millis(200);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// A record lasts for its bucket's window, after which it would change nothing, and at least this long.
const LEAST_LIFE: Duration = Duration::from_secs(10);
/// The records that are looked at under one hold of the lock.
pub(super) const BATCH: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Adjustment {
    /// That of the bucket's account, so a bucket's counts share it.
    key: Key,
    /// The operation that carries `sent`.
    operation: Key,
    /// In tokens. What goes back is negative.
    sent: i64,
    unsent: i64,
    /// When it is to be sent, or sent again.
    due: Moment,
    /// When it was made, or last answered.
    since: Moment,
    servers: u32,
    limit: u32,
    window_ms: u32,
    /// Zeros for a rate.
    period_s: [u32; 2],
    /// Whether it has one, and then its value.
    generation: [u32; 2],
    padding: u32,
}

/// An adjustment's operation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    pub count: Count,
    id: Id,
    tokens: i64,
}

impl Record for Adjustment {
    fn key(&self) -> Key {
        self.key
    }
}

impl Sent {
    /// With its tokens.
    pub fn operation(self) -> (Operation, u32) {
        let refund = Action::Refund { generation: self.count.generation };
        let action = if self.tokens > 0 { Action::Spend } else { refund };
        (Operation { id: self.id, action }, self.tokens.unsigned_abs() as u32)
    }
}

impl Ledger<'_> {
    /// Adds tokens to a count on the servers, or with a negative number gives them back.
    pub fn adjust(&mut self, count: Count, tokens: i64) {
        self.adjust_up_to(count, tokens, i64::MAX);
    }

    /// Records what was admitted with no answer. A rate refills meanwhile, so it is never left more than empty.
    pub fn record_unanswered(&mut self, count: Count, tokens: u32) {
        let most = if count.period.is_some() { i64::MAX } else { count.rate.limit.into() };
        self.adjust_up_to(count, tokens.into(), most);
    }

    /// The tokens that the bucket is yet to be told that it has lost.
    pub(super) fn untold(&self, bucket: Id) -> u32 {
        let table = &self.accounts.adjustments;
        let records =
            table.find_all(&self.memory, self.key(bucket)).map(|at| table.get(&self.memory, at));
        records.map(|it| (it.sent + it.unsent).max(0)).sum::<i64>().try_into().unwrap_or(u32::MAX)
    }

    /// For a bucket that is being reset.
    pub(super) fn forget_unsent(&mut self, bucket: Id) {
        let table = &self.accounts.adjustments;
        for index in table.find_all(&self.memory, self.key(bucket)).collect::<Vec<_>>() {
            table.get_mut(&mut self.memory, index).unsent = 0;
        }
    }

    pub(super) fn has_adjustments(&self) -> bool {
        let table = &self.accounts.adjustments;
        (0..table.len(&self.memory))
            .any(|at| table.get(&self.memory, at).servers == self.accounts.servers)
    }

    /// Sends those of a batch that are due. It goes backwards from `end`, since a removal moves the
    /// last record forwards, and returns where the next batch ends.
    pub(super) fn sweep_adjustments(&mut self, end: usize) -> usize {
        let end = end.min(self.accounts.adjustments.len(&self.memory));
        for index in (end.saturating_sub(BATCH)..end).rev() {
            let record = *self.accounts.adjustments.get(&self.memory, index);
            let life = Duration::from_millis(record.window_ms.into()).max(LEAST_LIFE);
            if record.since + life <= self.now {
                self.accounts.adjustments.remove(&mut self.memory, index);
            } else if record.servers == self.accounts.servers
                && self.accounts.may_resend(record.due, self.now)
            {
                self.send_adjustment(index);
            }
        }
        end.saturating_sub(BATCH)
    }

    pub(super) fn handle_adjustment(
        &mut self,
        sent: Sent,
        response: Option<&Response>,
        asked: Moment,
    ) {
        let (table, now) = (&self.accounts.adjustments, self.now);
        let is_it = |&index: &usize| table.get(&self.memory, index).operation == sent.id.0;
        let Some(index) = table.find_all(&self.memory, self.key(sent.count.bucket)).find(is_it)
        else {
            return;
        };
        let record = table.get_mut(&mut self.memory, index);
        let Some(response) = response.filter(|response| response.progress.has_taken_effect())
        else {
            record.due = now + response.map_or(PAUSE_AFTER_SILENCE, |_| PAUSE_AFTER_REFUSAL);
            return;
        };
        (record.sent, record.since) = (0, now);
        self.send_adjustment(index);
        // The count of a period that is over tells nothing of the next.
        let is_quota = sent.count.period.is_some();
        let mut usages = response.usages.iter().copied();
        if let Some(usage) = usages.find(|it| it.status.is_some_and(|it| it.is_quota() == is_quota))
        {
            self.with(sent.count.resource(0), |account| account.note_adjusted(usage, asked));
        }
    }

    fn adjust_up_to(&mut self, count: Count, tokens: i64, most: i64) {
        if tokens == 0 {
            return;
        }
        let Some(index) = self.find_adjustment(count).or_else(|| self.add_adjustment(count)) else {
            return;
        };
        let record = self.accounts.adjustments.get_mut(&mut self.memory, index);
        record.unsent = (record.unsent + tokens).min(most.max(record.unsent));
        if record.sent == 0 && !self.accounts.conditions.silent {
            self.send_adjustment(index);
        }
    }

    fn find_adjustment(&self, count: Count) -> Option<usize> {
        let table = &self.accounts.adjustments;
        // A quota's size may change within a period.
        let is_it =
            |other: Count| (other.period, other.generation) == (count.period, count.generation);
        let mut indexes = table.find_all(&self.memory, self.key(count.bucket));
        indexes.find(|&index| is_it(self.count_of(table.get(&self.memory, index))))
    }

    /// In a full table it takes the place of a small one.
    fn add_adjustment(&mut self, count: Count) -> Option<usize> {
        let Period { start_s, end_s } = count.period.unwrap_or_default();
        let record = Adjustment {
            key: self.key(count.bucket),
            since: self.now,
            servers: self.accounts.servers,
            limit: count.rate.limit,
            window_ms: count.rate.window_ms,
            period_s: [start_s, end_s],
            generation: count.generation.map_or([0, 0], |generation| [1, generation]),
            ..Adjustment::zeroed()
        };
        let table = &self.accounts.adjustments;
        let size = |other: &Adjustment| (other.sent + other.unsent).abs() as f64;
        if let Some((index, _)) = table.least_used(&self.memory, record.key, size) {
            table.remove(&mut self.memory, index);
            self.host.note_eviction();
        }
        table.push(&mut self.memory, record).then(|| table.len(&self.memory) - 1)
    }

    /// Removes a record that has nothing left to send.
    fn send_adjustment(&mut self, index: usize) {
        let (table, most) = (&self.accounts.adjustments, i64::from(u32::MAX));
        let mut record = *table.get(&self.memory, index);
        if record.sent == 0 {
            record.sent = record.unsent.clamp(-most, most);
            record.unsent -= record.sent;
            record.operation = self.host.new_operation_id().0;
        }
        if record.sent == 0 {
            return table.remove(&mut self.memory, index);
        }
        *table.get_mut(&mut self.memory, index) = Adjustment { due: self.now + PATIENCE, ..record };
        let sent =
            Sent { count: self.count_of(&record), id: Id(record.operation), tokens: record.sent };
        self.accounts.start(Subject::Adjustment(sent), self.now);
    }

    fn count_of(&self, record: &Adjustment) -> Count {
        let Adjustment { limit, window_ms, period_s: [start_s, end_s], generation, .. } = *record;
        Count {
            bucket: Id(self.key(Id(record.key))),
            rate: Rate { limit, window_ms },
            period: (end_s > 0).then_some(Period { start_s, end_s }),
            generation: (generation[0] > 0).then_some(generation[1]),
        }
    }
}
