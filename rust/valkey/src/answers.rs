//! The replies that the answers of batch.lua stand for.
//!
//! An answer is a letter, the time, each guard's latency, and each resource's record as the job
//! found it.
//!
//! | Letter | Means |
//! |---|---|
//! | `G`, `D` | A charge is granted, or denied. |
//! | `A` | All of those that are alike are granted, and their number comes last. Each is remembered as `G`, with how many were ahead of it. |
//! | `L` | It came too late, or has been cancelled. |
//! | `R` | It has been answered before, with what follows. |
//! | `N` | Any other operation is new. |
//! | `P` | The operation has taken effect before. For a charge, the time of that comes last. |
//! | `W` | It must come again: it is older than the store's memory of operations, or the list is being tidied. |

use ratelimitly_proto::{Action, InForce, Progress, Resource, Response};
use ratelimitly_server::{Answer, Dropped, Job, Outcome};
use ratelimitly_store::{apply, in_force};

use crate::record::Reader;
use crate::script::parse_id;
use crate::snapshot::Snapshot;

/// A job whose answer makes no sense stays undecided.
pub(crate) fn finish(mut jobs: &mut [&mut Job], answers: &[Vec<u8>]) {
    for answer in answers {
        if let [b'A', found @ .., count] = &answer[..] {
            grant_alike(
                jobs.split_off_mut(..usize::from(*count)).unwrap_or_default(),
                Reader(found),
            );
            continue;
        }
        let Some(job) = jobs.split_off_first_mut() else { return };
        match conclude(job, Reader(answer)) {
            Some(outcome @ (Outcome::Answered(_) | Outcome::Operated { .. })) => {
                job.finish(outcome)
            }
            Some(outcome) => job.outcome = outcome,
            None => {}
        }
    }
}

fn grant_alike(jobs: &mut [&mut Job], mut answer: Reader) -> Option<()> {
    let (mut snapshot, latencies) = findings(jobs.first()?, &mut answer)?;
    for job in jobs {
        let told = charge(job, &mut snapshot, latencies, true)?;
        job.finish(Outcome::Answered(told));
    }
    Some(())
}

fn conclude(job: &mut Job, mut answer: Reader) -> Option<Outcome> {
    let is_replay = answer.0.starts_with(b"R");
    answer.0 = &answer.0[is_replay.into()..];
    let letter = answer.byte()?;
    match job.action() {
        _ if job.is_report => return Some(Outcome::Recorded),
        _ if letter == b'L' => return Some(Outcome::Dropped(Dropped::Late)),
        Some(Action::Cancel) => {
            job.acknowledge();
            return Some(Outcome::Operated { has_changed: false });
        }
        Some(Action::List { .. }) if letter == b'W' => {
            job.response.progress = Progress::Later;
            return Some(Outcome::Operated { has_changed: false });
        }
        Some(Action::List { .. }) => return list(answer, &mut job.response),
        _ => {}
    }

    let (mut snapshot, latencies) = findings(job, &mut answer)?;
    if !job.is_charge() {
        let has_changed = job.apply(&mut snapshot, letter == b'N');
        if letter == b'W' {
            job.response.progress = Progress::Later;
        }
        return Some(Outcome::Operated { has_changed });
    } else if letter == b'P' {
        snapshot.unix_ms = answer.double()?;
        job.repeat_charge(&mut snapshot);
        return Some(Outcome::Answered(Answer::Replayed));
    }
    let (is_granted, ahead) = (letter == b'G', answer.byte().unwrap_or(0));
    for resource in job.request.blocks.resources.iter().filter(|_| ahead > 0) {
        let tokens = resource.tokens.saturating_mul(ahead.into());
        apply(&mut snapshot, &Action::Spend, &Resource { tokens, ..*resource });
    }
    let told = charge(job, &mut snapshot, latencies, is_granted)?;
    Some(Outcome::Answered(if is_replay { Answer::Replayed } else { told }))
}

/// The job's records, and its guards' latencies.
fn findings<'a>(job: &Job, answer: &mut Reader<'a>) -> Option<(Snapshot, &'a [u8])> {
    let (asked, mut snapshot) = (&job.request.blocks, Snapshot::new(answer.double()?));
    let latencies = answer.0.split_off(..4 * asked.guards.len())?;
    asked.resources.iter().try_for_each(|resource| snapshot.add(resource.id, answer.sized()?))?;
    Some((snapshot, latencies))
}

/// `None` if the rules disagree with the script.
fn charge(
    job: &mut Job,
    snapshot: &mut Snapshot,
    latencies: &[u8],
    is_granted: bool,
) -> Option<Answer> {
    let mut latencies = Reader(latencies);
    let told = job.charge(snapshot, |_| latencies.u32().unwrap_or(0), is_granted, usize::MAX);
    ((told == Answer::Granted) == is_granted).then_some(told)
}

/// The answer has IDs in their order, each with its record.
fn list(mut answer: Reader, into: &mut Response) -> Option<Outcome> {
    let (mut snapshot, mut room) = (Snapshot::new(answer.double()?), Response::LISTING_SIZE);
    while let Some(hex) = answer.0.split_off(..32) {
        let id = parse_id(hex)?;
        snapshot.add(id, answer.sized()?)?;
        let found: Vec<_> = in_force(&snapshot, id).collect();
        let Some(left) = room.checked_sub(found.iter().map(InForce::size).sum()) else { break };
        room = left;
        into.in_force.extend(found);
    }
    Some(Outcome::Operated { has_changed: false })
}
