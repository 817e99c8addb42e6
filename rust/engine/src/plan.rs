//! A rendered request, and how it is split into datagrams.

use std::cmp::Reverse;

use ratelimitly_common::Cause;
use ratelimitly_proto::{Id, KeyQuotas, Operation, Request, Resource, Response, Verdict};
use smallvec::SmallVec;

use crate::count::Count;
use crate::item::{By, Item, State};
use crate::options::Fail;
use crate::rule::{Ask, Name, Rule};

/// Reused from request to request, so that filling it allocates nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub(crate) items: Vec<Item>,
    pub label: Vec<u8>,
    /// The trackers with gradual guards to which the request will report.
    pub reports_to: Vec<Id>,
}

/// The open items that share a datagram, and so are granted or denied together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Enforced,
    /// The enforced zones that cost nothing. Reading a bucket takes a datagram that is denied, so
    /// these are asked for first, and the other enforced items only if all of them pass.
    Free,
    /// The zone with `dry_run=on` at this index. Alone, its denial keeps no other from being charged.
    DryRun(usize),
}

impl Plan {
    pub fn clear(&mut self) {
        self.items.clear();
        self.label.clear();
        self.reports_to.clear();
    }

    /// A zone that a scope names twice is added twice.
    #[inline]
    pub fn push(&mut self, rule: Rule) {
        self.items.push(Item::new(rule));
    }

    pub fn items(&self) -> &[Item] {
        &self.items
    }

    /// Whether a worker may decide any of it by itself.
    pub(crate) fn has_modes(&self) -> bool {
        self.items.iter().any(|item| !item.mode.is_off())
    }

    /// The items that make the outcome.
    pub(crate) fn enforced(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().filter(|item| !item.dry_run)
    }

    pub(crate) fn has_failures(&self) -> bool {
        self.items.iter().any(|item| item.state().failure().is_some())
    }

    /// Whether none of it refuses the request.
    pub(crate) fn goes_on(&self, fail: Fail) -> bool {
        self.enforced().all(|item| item.outcome(fail).refusal().is_none())
    }

    /// Whether an account has refused the request in this scope, with no server asked.
    pub(crate) fn is_refused_from_memory(&self) -> bool {
        self.enforced().any(|item| {
            item.is_fresh() && matches!(item.state(), State::Denied { by: By::Cache, .. })
        })
    }

    /// The parts that can be asked for now.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Part> {
        let is_open = |&part: &Part| self.open(part).next().is_some();
        let enforced = [Part::Free, Part::Enforced].into_iter().find(is_open);
        let items = self.items.iter().enumerate();
        let dry_runs = items.filter(|(_, item)| item.dry_run && item.state() == State::Open);
        enforced.into_iter().chain(dry_runs.map(|(index, _)| Part::DryRun(index)))
    }

    /// Replaces the contents of `request` with what `part` asks for.
    pub(crate) fn fill(&self, part: Part, request: &mut Request) {
        request.clear();
        request.label.extend_from_slice(&self.label);
        for item in self.open(part) {
            match item.ask {
                Ask::Tokens { resource, .. } => {
                    let tokens = resource.tokens.max(1);
                    request.blocks.resources.push(Resource { tokens, ..resource });
                }
                Ask::Latency(guard) => request.blocks.guards.push(guard),
                _ => {}
            }
        }
        if self.is_all_free(part) {
            request.blocks.resources.push(Resource::never_granted());
        }
    }

    /// Takes the response to what [`Self::fill`] wrote, with its blocks in the request's order.
    pub(crate) fn answer(&mut self, part: Part, response: &Response) {
        let granted = if self.is_all_free(part) {
            self.open(part).zip(&response.usages).all(|(_, usage)| usage.deficit == 0)
        } else {
            response.verdict() == Verdict::Granted
        };
        let mut asked = SmallVec::<[_; 8]>::new();
        if !granted {
            asked.extend(self.open(part).filter_map(|item| item.resource()));
        }
        let (mut usages, mut guards) = (response.usages.iter(), response.guards.iter());
        for (_, item) in self.open_mut(part) {
            if granted {
                item.set_state(State::Granted(By::Server));
            }
            let Some(own) = item.resource() else {
                guards.next().inspect(|&guard| item.set_latency(guard.into(), By::Server));
                continue;
            };
            let Some(&usage) = usages.next() else { continue };
            item.set_usage(usage);
            item.set_recorded(own.terms.filter(|_| granted).map(|_| Count::of(own, usage.status)));
            if usage.deficit > 0 {
                // A bucket that is named twice must hold both costs.
                let same = asked.iter().filter(|other| other.id == own.id);
                let wanted: f64 = same.map(|other| f64::from(other.tokens)).sum();
                let missing = wanted - f64::from(usage.remaining(own.rate.limit));
                item.deny(By::Server, missing.max(usage.deficit.into()));
            }
        }
        // A denial charges nothing, so a later scope may still need the other items charged.
        if !granted {
            self.end(part, State::Skipped);
        }
    }

    /// Ends a part that got no response.
    pub(crate) fn fail(&mut self, part: Part, cause: Cause) {
        let cost = |item: &Item| item.resource().map_or(0, |resource| resource.tokens);
        // A client may choose a cost, and must not reach the fail policy with a large one.
        if cause == Cause::TooLarge
            && let Some((_, dearest)) = self.open_mut(part).max_by_key(|(_, item)| cost(item))
            && cost(dearest) > Resource::BLOCK_TOKENS
        {
            dearest.deny(By::Size, cost(dearest).into());
            return self.end(part, State::Skipped);
        }
        self.end(part, State::Unanswered(cause));
    }

    /// Leaves unanswered each item that no datagram under the key can carry, so that the others are
    /// still decided. It is for `fail open`: the other policies lift no limit when a request fails whole.
    pub(crate) fn leave_out_unsendable(&mut self, quotas: &KeyQuotas, max_pdu: usize) {
        // Zones that cost nothing have a datagram of their own, and a closing resource in it.
        let (room, resource_size) = match self.open(Part::Enforced).any(|item| item.has_terms()) {
            true => (max_pdu - Request::EMPTY_SIZE - Operation::SIZE, Operation::RESOURCE_SIZE),
            false => (max_pdu - Request::EMPTY_SIZE, Resource::SIZE),
        };
        let (mut for_free, mut for_others) = (room - resource_size, room);
        for (_, item) in self.open_mut(Part::Enforced) {
            let (allowed, size) = match &item.ask {
                Ask::Tokens { resource, .. } => (quotas.allows(resource), resource_size),
                Ask::Latency(guard) => {
                    (quotas.allows_buffer(guard.tracker.settings.buffer_size), guard.size())
                }
                _ => continue,
            };
            let room = if item.is_free() { &mut for_free } else { &mut for_others };
            match room.checked_sub(size) {
                _ if !allowed => item.set_state(State::Unanswered(Cause::OverQuota)),
                Some(left) => *room = left,
                None => item.set_state(State::Unanswered(Cause::TooLarge)),
            }
        }
    }

    /// Gives this state to the part's open items, and to those that were waiting for the part.
    fn end(&mut self, part: Part, state: State) {
        let part = if part == Part::Free { Part::Enforced } else { part };
        self.open_mut(part).for_each(|(_, item)| item.set_state(state));
    }

    fn is_all_free(&self, part: Part) -> bool {
        self.open(part).all(Item::is_free)
    }

    /// Why enforced items got no decision from a server in this scope. An outage comes first.
    pub(crate) fn failure(&self) -> Option<Cause> {
        let fresh = self.enforced().filter(|item| item.is_fresh());
        let mut causes = fresh.filter_map(|item| item.state().failure());
        let first = causes.next()?;
        let mut outages =
            [first].into_iter().chain(causes).filter(|cause| !cause.blames_the_request());
        outages.next().or(Some(first))
    }

    /// Who decided in this scope: the first of server, credit, lease, cache and host
    /// that decided any item. `None` if nothing was decided, or only by the fail policy.
    pub fn decided_by(&self) -> Option<By> {
        let fresh = self.items.iter().filter(|item| item.is_fresh());
        let by = fresh
            .filter_map(|item| item.state().decided_by()?.rank())
            .min()
            .map(|rank| By::ALL[rank]);
        by.filter(|_| self.failure().is_none_or(Cause::blames_the_request))
    }

    /// Skips what is open if one item refuses the request already, so that nothing is charged.
    pub(crate) fn stop_if_refused(&mut self, fail: Fail) {
        // With nothing to send, an unusable label does no harm.
        if self.open(Part::Enforced).next().is_none() {
            self.items.retain(|item| item.name != Name::Label);
        }
        if !self.goes_on(fail) {
            self.close(State::Skipped);
        }
    }

    /// Under `fail local`, opens the unanswered items again for the host to decide, and says why.
    /// Dry runs stay unanswered.
    pub(crate) fn reopen_locally(&mut self, fail: Fail) -> Option<Cause> {
        let cause = (fail == Fail::Local).then(|| self.failure())?;
        let cause = cause.filter(|&cause| fail.after(cause) == Fail::Local)?;
        let unanswered =
            self.items.iter_mut().filter(|item| item.state() == State::Unanswered(cause));
        unanswered
            .filter(|item| !item.dry_run && item.is_fresh())
            .for_each(|item| item.reopen_locally(cause));
        Some(cause)
    }

    /// Gives every open item this state.
    pub(crate) fn close(&mut self, state: State) {
        for item in self.items.iter_mut().filter(|item| item.state() == State::Open) {
            item.set_state(state);
        }
    }

    /// The items that `part` asks for.
    pub(crate) fn open(&self, part: Part) -> impl Iterator<Item = &Item> {
        let items = self.items.iter().enumerate();
        items.filter(move |(index, item)| part.holds(*index, item)).map(|(_, item)| item)
    }

    /// The same items, each with its index.
    pub(crate) fn open_mut(&mut self, part: Part) -> impl Iterator<Item = (usize, &mut Item)> {
        self.items.iter_mut().enumerate().filter(move |(index, item)| part.holds(*index, item))
    }
}

impl Part {
    fn holds(self, index: usize, item: &Item) -> bool {
        item.state() == State::Open
            && match self {
                Self::Enforced => !item.dry_run,
                Self::Free => !item.dry_run && item.is_free(),
                Self::DryRun(own) => index == own,
            }
    }
}

/// The item with the most severe outcome; among equals, the first with the longest wait.
pub(crate) fn worst<'a>(items: impl Iterator<Item = &'a Item>, fail: Fail) -> Option<&'a Item> {
    items.min_by_key(|item| Reverse((item.outcome(fail), item.state().wait_s())))
}
