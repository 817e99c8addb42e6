//! The requests of all the logs, in the order in which they began.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyhow::Result;

use super::log::{Log, Request};

/// A request is put in its place if that is no more than so many lines away.
pub const REACH: usize = 100_000;
/// A line is written when its request ends. Where a log tells how long that took, the reach grows to
/// cover so long a request, up to so many lines.
const LONGEST_MS: u64 = 300_000;
const LONGEST_REACH: usize = 1_000_000;

/// Gives `emit` one batch after another.
pub fn merge(logs: &mut [Log], mut emit: impl FnMut(Vec<Request>)) -> Result<()> {
    // Each log by how far it has got. That is the earlier of its last two times, so that one wrong
    // time does not hold a log back.
    let mut turns: BinaryHeap<_> = (0..logs.len()).map(|index| Reverse((0, index, 0))).collect();
    let (mut pending, mut reach, mut has_durations) = (Vec::new(), REACH, false);
    while let Some(Reverse((_, index, last_ms))) = turns.pop() {
        let Some(request) = logs[index].next_request(index as u32)? else { continue };
        turns.push(Reverse((request.end_ms().min(last_ms), index, request.end_ms())));
        has_durations |= request.lasts_ms > 0;
        pending.push(request);
        if pending.len() >= reach + REACH.max(reach / 2) {
            pending.sort_by_key(|request| request.time.unix_ms);
            let old_ms = last_ms.saturating_sub(if has_durations { LONGEST_MS } else { 0 });
            let recent = pending.len() - pending.partition_point(|it| it.time.unix_ms < old_ms);
            reach = recent.clamp(REACH, LONGEST_REACH);
            let ready = pending.len() - reach;
            let whole_seconds = pending.partition_point(|it| second(it) < second(&pending[ready]));
            let count = if whole_seconds > ready / 2 { whole_seconds } else { ready };
            emit(spread(pending.drain(..count).collect(), logs.len()));
        }
    }
    pending.sort_by_key(|request| request.time.unix_ms);
    emit(spread(pending, logs.len()));
    Ok(())
}

/// Where a log tells only the second, its requests of that second are evenly spaced, in their order.
fn spread(mut sorted: Vec<Request>, logs: usize) -> Vec<Request> {
    // For each log: how many it has in this second, and how many of them have been placed.
    let mut counts = vec![(0, 0); logs];
    for requests in sorted.chunk_by_mut(|a, b| second(a) == second(b)) {
        let whole = requests.iter().filter(|request| request.time.is_whole);
        whole.for_each(|request| counts[request.log as usize].0 += 1);
        for request in requests.iter_mut().filter(|request| request.time.is_whole) {
            let (all, placed) = &mut counts[request.log as usize];
            request.time.unix_ms += (1000 * *placed + 500) / *all;
            *placed += 1;
            if placed == all {
                (*all, *placed) = (0, 0);
            }
        }
        requests.sort_by_key(|request| request.time.unix_ms);
    }
    sorted.retain(|request| request.is_picked);
    sorted
}

fn second(request: &Request) -> u64 {
    request.time.unix_ms / 1000
}
