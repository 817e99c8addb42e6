//! A rendered request, and how it is split into datagrams.

use std::cmp::Reverse;

use ratelimitly_common::Cause;
use ratelimitly_proto::{ApiKey, Request, Resource, Response, Verdict};
use smallvec::SmallVec;

use crate::fallback::Fail;
use crate::item::{Ask, By, Figures, Item, Name, State};

/// Reused from request to request, so that filling it allocates nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// A zone that a scope names twice is here twice.
    pub items: Vec<Item>,
    pub label: Vec<u8>,
}

/// The open items that share a datagram, and so are granted or denied together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Enforced,
    /// The enforced zones that cost nothing. Reading a bucket takes a datagram that is denied, so
    /// these are asked for first, and the other enforced items only if all of them pass.
    Looks,
    /// The trial zone at this index. Alone, its denial keeps no other zone from being charged.
    Trial(usize),
}

impl Plan {
    pub fn clear(&mut self) {
        self.items.clear();
        self.label.clear();
    }

    /// Whether a worker may decide any of it by itself.
    pub fn has_modes(&self) -> bool {
        self.items.iter().any(|item| !item.mode.is_off())
    }

    /// The items that make the outcome.
    pub fn enforced(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().filter(|item| !item.trial)
    }

    /// The parts that can be asked for now.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        let is_open = |&part: &Part| self.open(part).next().is_some();
        let enforced = [Part::Looks, Part::Enforced].into_iter().find(is_open);
        let trials = self.items.iter().enumerate();
        let trials = trials.filter(|(_, item)| item.trial && item.state == State::Open);
        enforced.into_iter().chain(trials.map(|(index, _)| Part::Trial(index)))
    }

    /// Replaces the contents of `request` with what `part` asks for.
    pub fn fill(&self, part: Part, request: &mut Request) {
        request.clear();
        request.label.extend_from_slice(&self.label);
        for item in self.open(part) {
            match item.ask {
                Ask::Tokens { resource, .. } => {
                    let tokens = resource.tokens.max(1);
                    request.blocks.resources.push(Resource { tokens, ..resource });
                }
                Ask::Latency(guard) => request.blocks.guards.push(guard),
                Ask::Nothing { .. } => {}
            }
        }
        if self.only_looks(part) {
            request.blocks.resources.push(Resource::never_granted());
        }
    }

    /// Takes the response to what [`Self::fill`] wrote, with its blocks in the request's order.
    pub fn answer(&mut self, part: Part, response: &Response) {
        let granted = if self.only_looks(part) {
            self.open(part).zip(&response.usages).all(|(_, usage)| usage.deficit == 0)
        } else {
            response.verdict() == Verdict::Granted
        };
        let (mut usages, mut guards) = (response.usages.iter(), response.guards.iter());
        for (_, item) in self.open_mut(part) {
            item.figures = match item.ask {
                Ask::Tokens { .. } => usages.next().copied().map(Figures::Bucket),
                _ => guards.next().copied().map(Figures::Tracker),
            };
        }
        if granted {
            self.open_mut(part).for_each(|(_, item)| item.state = State::Granted(By::Server));
        } else {
            self.blame(part);
        }
    }

    pub fn fail(&mut self, part: Part, cause: Cause) {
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

    /// Leaves unanswered each item that no datagram under this key can carry, so that the others are
    /// still decided. It is for `fail open`: the other policies lift no limit when a request fails whole.
    pub fn leave_out_unsendable(&mut self, key: &ApiKey) {
        // Zones that cost nothing have a datagram of their own, and a closing resource in it.
        let room = key.auth.max_pdu() - Request::EMPTY_SIZE;
        let (mut for_looks, mut for_others) = (room - Resource::SIZE, room);
        for (_, item) in self.open_mut(Part::Enforced) {
            let (allowed, size) = match &item.ask {
                Ask::Tokens { resource, .. } => {
                    (key.quotas.allows_window(resource.rate.window_ms), Resource::SIZE)
                }
                Ask::Latency(guard) => {
                    (key.quotas.allows_buffer(guard.tracker.settings.buffer_size), guard.size())
                }
                Ask::Nothing { .. } => continue,
            };
            let room = if item.is_look() { &mut for_looks } else { &mut for_others };
            match room.checked_sub(size) {
                _ if !allowed => item.state = State::Unanswered(Cause::OverQuota),
                Some(left) => *room = left,
                None => item.state = State::Unanswered(Cause::TooLarge),
            }
        }
    }

    /// Gives this state to the part's open items, and to those that were waiting for the part.
    fn end(&mut self, part: Part, state: State) {
        let part = if part == Part::Looks { Part::Enforced } else { part };
        self.open_mut(part).for_each(|(_, item)| item.state = state);
    }

    /// Denies the items whose figures are at fault. A denial charges nothing, so the others are
    /// skipped, and a later scope may still need them charged.
    fn blame(&mut self, part: Part) {
        let asked: SmallVec<[_; 8]> = self.open(part).filter_map(Item::resource).collect();
        for (_, item) in self.open_mut(part) {
            match (item.figures, item.resource()) {
                (Some(Figures::Bucket(usage)), Some(own)) if usage.deficit > 0 => {
                    // A bucket that is named twice must hold both costs.
                    let same = asked.iter().filter(|other| other.id == own.id);
                    let wanted: f64 = same.map(|other| f64::from(other.tokens)).sum();
                    let missing = wanted - f64::from(own.rate.limit.saturating_sub(usage.used));
                    item.deny(By::Server, missing.max(usage.deficit.into()));
                }
                (Some(Figures::Tracker(guard)), _) if !guard.passes() => {
                    item.state = State::Denied { by: By::Server, wait_s: 0 };
                }
                _ => {}
            }
        }
        self.end(part, State::Skipped);
    }

    fn only_looks(&self, part: Part) -> bool {
        self.open(part).all(Item::is_look)
    }

    /// Ends the wait for whatever is still open.
    pub fn give_up(&mut self) {
        self.close(State::Unanswered(Cause::Timeout));
    }

    /// Why enforced items got no decision from a server in this scope. An outage comes first.
    pub fn failure(&self) -> Option<Cause> {
        let fresh = self.enforced().filter(|item| !item.recalled);
        fresh.filter_map(|item| item.state.failure()).min_by_key(|cause| cause.blames_the_request())
    }

    /// Who decided in this scope: the servers if they were needed, or else the account that took
    /// the most liberty. `None` if nothing was decided, or only by the fail policy.
    pub fn decided_by(&self) -> Option<By> {
        let decided = |by| {
            self.items.iter().any(|item| !item.recalled && item.state.decided_by() == Some(by))
        };
        let by = By::ALL.into_iter().find(|&by| decided(by));
        by.filter(|_| self.failure().is_none_or(Cause::blames_the_request))
    }

    /// Skips what is open if one item refuses the request already, so that nothing is charged.
    pub fn stop_if_refused(&mut self, fail: Fail) {
        // With nothing to send, an unusable label does no harm.
        if self.open(Part::Enforced).next().is_none() {
            self.items.retain(|item| item.name != Name::Label);
        }
        if self.enforced().any(|item| item.outcome(fail).refusal().is_some()) {
            self.close(State::Skipped);
        }
    }

    /// Gives every open item this state.
    pub fn close(&mut self, state: State) {
        for item in self.items.iter_mut().filter(|item| item.state == State::Open) {
            item.state = state;
        }
    }

    /// The items that `part` asks for.
    pub fn open(&self, part: Part) -> impl Iterator<Item = &Item> {
        let items = self.items.iter().enumerate();
        items.filter(move |(index, item)| part.holds(*index, item)).map(|(_, item)| item)
    }

    /// The same items, each with its index.
    pub fn open_mut(&mut self, part: Part) -> impl Iterator<Item = (usize, &mut Item)> {
        self.items.iter_mut().enumerate().filter(move |(index, item)| part.holds(*index, item))
    }
}

impl Part {
    fn holds(self, index: usize, item: &Item) -> bool {
        item.state == State::Open
            && match self {
                Self::Enforced => !item.trial,
                Self::Looks => !item.trial && item.is_look(),
                Self::Trial(own) => index == own,
            }
    }
}

/// The item with the most severe outcome; among equals, the first with the longest wait.
pub(crate) fn worst<'a>(items: impl Iterator<Item = &'a Item>, fail: Fail) -> Option<&'a Item> {
    items.min_by_key(|item| Reverse((item.outcome(fail), item.state.wait_s())))
}
