//! A rendered request, and how it is split into datagrams.

use std::cmp::Reverse;

use ratelimitly_common::Cause;
use ratelimitly_proto::{Request, Response, Verdict};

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

    /// The parts that still need an answer.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        let enforced = self.open(Part::Enforced).next().map(|_| Part::Enforced);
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
                Ask::Tokens { resource, .. } => request.blocks.resources.push(resource),
                Ask::Latency(guard) => request.blocks.guards.push(guard),
                Ask::Nothing { .. } => {}
            }
        }
    }

    /// Takes the response to what [`Self::fill`] wrote, with its blocks in the request's order.
    pub fn answer(&mut self, part: Part, response: &Response) {
        // A denial charges nothing, so a later scope may still need the other items charged.
        let not_at_fault = match response.verdict() {
            Verdict::Granted => State::Granted(By::Server),
            Verdict::Limited | Verdict::Shed => State::Skipped,
        };
        let (mut usages, mut guards) = (response.usages.iter(), response.guards.iter());
        for (_, item) in self.open_mut(part) {
            item.state = not_at_fault;
            if let Ask::Tokens { resource, .. } = item.ask
                && let Some(&usage) = usages.next()
            {
                item.figures = Some(Figures::Bucket(usage));
                if usage.deficit > 0 {
                    item.state = State::denied_for_a_window(By::Server, resource.rate);
                }
            } else if let Ask::Latency(_) = item.ask
                && let Some(&guard) = guards.next()
            {
                item.figures = Some(Figures::Tracker(guard));
                if !guard.passes() {
                    item.state = State::Denied { by: By::Server, wait_s: 0 };
                }
            }
        }
    }

    pub fn fail(&mut self, part: Part, cause: Cause) {
        self.open_mut(part).for_each(|(_, item)| item.state = State::Unanswered(cause));
    }

    /// Ends the wait for whatever is still open.
    pub fn give_up(&mut self) {
        self.close(State::Unanswered(Cause::Timeout));
    }

    /// Why the enforced items got no decision from a server in this scope.
    pub fn failure(&self) -> Option<Cause> {
        self.enforced().filter(|item| !item.recalled).find_map(|item| item.state.failure())
    }

    /// Who decided in this scope: the servers if they were needed, or else the account that took
    /// the most liberty. `None` if nothing was decided, or only by the fail policy.
    pub fn decided_by(&self) -> Option<By> {
        let decided = |by| {
            self.items.iter().any(|item| !item.recalled && item.state.decided_by() == Some(by))
        };
        let by = By::ALL.into_iter().find(|&by| decided(by));
        by.filter(|_| self.failure().is_none())
    }

    /// Skips what is open if one item has settled the request already: it is unusable, or refuses.
    pub(crate) fn stop_if_settled(&mut self, fail: Fail) {
        // With nothing to send, an unusable label does no harm.
        if self.open(Part::Enforced).next().is_none() {
            self.items.retain(|item| item.name != Name::Label);
        }
        let settles = |item: &Item| {
            matches!(item.state, State::Unusable { .. }) || item.outcome(fail).refusal().is_some()
        };
        if self.enforced().any(settles) {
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
                Self::Trial(own) => index == own,
            }
    }
}

/// The item with the most severe outcome; among equals, the first with the longest wait.
pub(crate) fn worst<'a>(items: impl Iterator<Item = &'a Item>, fail: Fail) -> Option<&'a Item> {
    items.min_by_key(|item| Reverse((item.outcome(fail).severity(), item.state.wait_s())))
}
