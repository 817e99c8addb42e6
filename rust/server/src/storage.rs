//! Where the counts are kept, and what that is asked to do.

use ratelimitly_proto::{
    Action, Description, Guard, Pdu, Request, RequestId, Response, Sample, Tracker, Usage,
};
use ratelimitly_store::{self as store, Charged, Tables, apply, in_force};

use crate::clock::Now;
use crate::stats::{Answer, Dropped, Stats};

/// This process's memory, which a state file may keep, or a store that many servers share.
pub trait Storage: Send + Sync {
    /// Gives each job its outcome, in order, and a reply if it is to have one.
    fn decide(&self, jobs: &mut [Job], now: Now);

    /// The most jobs to give it at once.
    fn batch_size(&self) -> usize;

    fn set_bounds(&self, bounds: Bounds);

    fn describe(&self) -> Description;

    /// Forgets a bounded share of what is idle. Returns whether there is more to forget.
    fn expire(&self, _monotonic_ms: u64) -> bool {
        false
    }

    /// Adds what it holds.
    fn add_stats(&self, _: &mut Stats) {}
}

/// What the keys allow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bounds {
    pub buckets: usize,
    pub trackers: usize,
    /// In one tracker.
    pub samples: u32,
}

/// An authentic datagram. Jobs are reused, so that one allocates nothing.
#[derive(Debug)]
pub struct Job {
    pub id: RequestId,
    /// The time since the kernel received it, and since its timestamp.
    pub waited_ms: u64,
    pub age_ms: u64,
    /// For how long its sender waits, and its replays are to be known.
    pub ttl_ms: u32,
    /// A report has only these, and anything else only the request.
    pub samples: Vec<Sample>,
    pub request: Request,
    pub is_report: bool,
    pub outcome: Outcome,
    pub response: Response,
    /// The response's PDU.
    pub reply: Vec<u8>,
    charged: Vec<store::Answer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Dropped(Dropped),
    Recorded,
    Answered(Answer),
    Operated { has_changed: bool },
}

impl Job {
    /// `None` for a vendor's request.
    pub fn action(&self) -> Option<&Action> {
        self.request.operation.as_ref().map(|operation| &operation.action)
    }

    pub fn is_charge(&self) -> bool {
        self.action().is_none_or(|action| *action == Action::Charge)
    }

    /// Decides a charge by the store's rules. Unless it `may_grant`,
    /// nothing is charged even if all fits. It is denied if it has more resources than `most`.
    pub fn charge(
        &mut self,
        tables: &mut impl Tables,
        mut latency_ms: impl FnMut(&Tracker) -> u32,
        may_grant: bool,
        most: usize,
    ) -> Answer {
        let (asked, response) = (&self.request.blocks, &mut self.response);
        let answer = |guard: &Guard| Guard { latency_ms: latency_ms(&guard.tracker), ..*guard };
        response.guards.extend(asked.guards.iter().map(answer));
        let (admissible, has_room) =
            (response.guards.iter().all(Guard::passes), asked.resources.len() <= most);
        let may_grant = may_grant && admissible && has_room;
        let charged = store::charge(tables, &asked.resources, may_grant, &mut self.charged);
        let denied_without_room =
            |usage: Usage| Usage { deficit: usage.deficit.max((!has_room).into()), ..usage };
        response.usages.extend(self.charged.iter().map(|answer| denied_without_room(answer.usage)));
        match (has_room, charged, admissible) {
            (false, ..) | (_, Charged::Full, _) => Answer::Full,
            (_, Charged::Lacks, _) => Answer::Limited,
            (.., false) => Answer::Shed,
            _ => Answer::Granted,
        }
    }

    /// Grants a charge that has been made already. The tables' wall clock must be as it was then.
    pub fn repeat_charge(&mut self, tables: &mut impl Tables) {
        let asked = &self.request.blocks;
        self.response.guards.extend(&asked.guards);
        self.response
            .usages
            .extend(asked.resources.iter().map(|it| apply(tables, &Action::Read, it).usage));
    }

    /// Answers a cancellation, which tells nothing.
    pub fn acknowledge(&mut self) {
        let asked = &self.request.blocks;
        self.response.guards.extend(&asked.guards);
        self.response.usages.extend(asked.resources.iter().map(|resource| resource.answer(0, 0)));
    }

    /// Carries out an action on one bucket if it `is_new`, and otherwise only reads that. Returns
    /// whether anything has changed.
    pub fn apply(&mut self, tables: &mut impl Tables, is_new: bool) -> bool {
        let Request { operation: Some(operation), blocks, .. } = &self.request else {
            return false;
        };
        let (action, Some(resource)) = (&operation.action, blocks.resources.first()) else {
            return false;
        };
        let applied = apply(tables, if is_new { action } else { &Action::Read }, resource);
        self.response.usages.push(applied.usage);
        if is_new {
            self.response.progress = applied.progress;
        }
        if action.is_control() || *action == Action::Read {
            self.response.in_force.extend(in_force(tables, resource.id));
        }
        applied.has_changed
    }

    /// Makes the response its reply.
    pub fn finish(&mut self, outcome: Outcome) {
        self.outcome = outcome;
        Pdu::write_response(&self.response, &mut self.reply);
    }
}

impl Default for Job {
    fn default() -> Self {
        let (waited_ms, age_ms, ttl_ms, samples, request, is_report, response, reply, charged) =
            Default::default();
        let (id, outcome) = (RequestId([0; 16]), Outcome::Dropped(Dropped::Store));
        Self {
            id,
            waited_ms,
            age_ms,
            ttl_ms,
            samples,
            request,
            is_report,
            outcome,
            response,
            reply,
            charged,
        }
    }
}
