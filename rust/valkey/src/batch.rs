//! What batch.lua is given for each job.
//!
//! A job names its request's ID and its records by their places in two lists, which Lua indexes
//! faster than it builds a name. Plain requests that are alike, as those of a flood are, are given
//! once with their number.

use std::io::Write;

use bytes::BufMut;
use indexmap::IndexSet;
use ratelimitly_proto::{Action, Effect, Id, RequestId, Resource};
use ratelimitly_server::{Bounds, Job};
use ratelimitly_store::tracker;

use crate::record::{write_doubles, write_effect, write_u32s};

/// How long a report may wait, or anything else that names no TTL.
const DEFAULT_TTL_MS: u32 = 500;
/// No datagram is taken for longer after it was sent.
const LONGEST_TTL_MS: u32 = 30_000;
/// The kind of a vendor's request.
const PLAIN: u8 = 1;

#[derive(Default)]
pub(crate) struct Batch {
    pub jobs: Vec<u8>,
    pub ids: IndexSet<RequestId>,
    pub records: IndexSet<Id>,
    pub longest_ttl_ms: u32,
    /// Where the last of `jobs` starts.
    last: usize,
}

impl Batch {
    /// `now_ms` is the store's time when the job's wait and age were taken.
    pub fn add(&mut self, job: &Job, now_ms: u64, bounds: Bounds) {
        let (start, place) = (self.jobs.len(), self.ids.insert_full(job.id).0 as u16 + 1);
        self.jobs.push(1);
        self.jobs.put_u16_le(place);
        write(job, now_ms, bounds, &mut self.records, &mut self.jobs);
        match self.jobs[self.last..].split_at_mut(start - self.last) {
            ([count, low, high, earlier @ ..], [_, _, _, new @ ..])
                if kind_of(job) == PLAIN
                    && earlier == new
                    && *count < u8::MAX
                    && u16::from_le_bytes([*low, *high]) + u16::from(*count) == place =>
            {
                *count += 1;
                self.jobs.truncate(start);
            }
            _ => self.last = start,
        }
        self.longest_ttl_ms = self.longest_ttl_ms.max(ttl_ms(job));
    }
}

pub(crate) fn ttl_ms(job: &Job) -> u32 {
    if job.is_report || job.ttl_ms == 0 { DEFAULT_TTL_MS } else { job.ttl_ms.min(LONGEST_TTL_MS) }
}

fn write(job: &Job, now_ms: u64, bounds: Bounds, records: &mut IndexSet<Id>, out: &mut Vec<u8>) {
    out.push(kind_of(job));
    write_doubles([now_ms.saturating_sub(job.waited_ms)], out);
    out.put_u32_le(ttl_ms(job));
    // A datagram has room for fewer than 256 of anything.
    if job.is_report {
        out.extend([job.samples.len() as u8, 0]);
        for sample in &job.samples {
            let settings = sample.tracker.settings;
            let room = tracker::room(settings).min(bounds.samples).max(1);
            write_id(sample.tracker.id, out);
            write_u32s([settings.ttl_ms, sample.observed_ms, room], out);
        }
        return;
    }
    let asked = &job.request.blocks;
    out.extend([asked.guards.len() as u8, asked.resources.len() as u8]);
    for guard in &asked.guards {
        let settings = guard.tracker.settings;
        write_id(guard.tracker.id, out);
        write_u32s([settings.max_samples, settings.min_samples, guard.threshold_ms], out);
    }
    for resource in &asked.resources {
        // Lua counts from 1, and two other keys come first.
        out.put_u16_le(records.insert_full(resource.id).0 as u16 + 3);
        write_resource(resource, out);
    }
    if let Some(operation) = &job.request.operation {
        write_id(operation.id, out);
        write_doubles([now_ms.saturating_sub(job.age_ms)], out);
        let (number, effect, text) = match &operation.action {
            Action::Refund { generation: Some(generation) } => {
                (f64::from(*generation), Effect::Block, String::new())
            }
            Action::Override { effect, for_ms, note } => (*for_ms as f64, *effect, note.clone()),
            Action::List { after: Some(after) } => (0.0, Effect::Block, after.to_string()),
            _ => (-1.0, Effect::Block, String::new()),
        };
        out.put_f64_le(number);
        write_effect(effect, &text, out);
    }
}

/// As batch.lua and operations.lua number them.
fn kind_of(job: &Job) -> u8 {
    match job.action() {
        _ if job.is_report => 0,
        None => PLAIN,
        Some(Action::Charge) => 2,
        Some(Action::Cancel) => 3,
        Some(Action::Spend) => 4,
        Some(Action::Refund { .. }) => 5,
        Some(Action::Read) => 6,
        Some(Action::Reset) => 7,
        Some(Action::Grant) => 8,
        Some(Action::Override { .. }) => 9,
        Some(Action::ClearOverride) => 10,
        Some(Action::List { .. } | Action::Describe) => 11,
    }
}

/// It ends with 0 for a rate, 1 and the periods for a quota, or 2 for a bucket that is named by its ID.
fn write_resource(resource: &Resource, out: &mut Vec<u8>) {
    let Resource { id, rate, tokens, .. } = *resource;
    write_u32s([rate.limit, rate.window_ms, tokens, resource.ban_ms()], out);
    let Some(periods) = resource.periods() else {
        return out.push(if *resource == Resource::by_id(id, tokens) { 2 } else { 0 });
    };
    let [first, second] = periods.both();
    out.push(1);
    write_u32s([first.start_s, second.start_s, second.end_s, periods.current().start_s], out);
}

fn write_id(id: Id, out: &mut Vec<u8>) {
    write!(out, "{id}").expect("a Vec takes any bytes");
}
