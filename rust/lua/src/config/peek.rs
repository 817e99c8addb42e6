//! Reading a scope's buckets without charging them.

use mlua::{Lua, Result, Table};
use ratelimitly_decision::{Plan, Ticket};

use super::{ConfigHandle, nth, renderer};
use crate::describe;
use crate::desk::Next;
use crate::inquiry::Purpose;

impl ConfigHandle {
    /// Returns whether the request must wait, or what rendered unusable.
    pub(super) fn peek(
        &mut self,
        ticket: Ticket,
        scope: usize,
    ) -> Result<std::result::Result<bool, String>> {
        let (shared, scope) = (self.worker.inquiry(ticket)?, nth(&self.config.scopes, scope)?);
        let mut renderer = renderer(&self.config, &self.values, &mut self.scratch);
        if let Err(unusable) = renderer.looks(scope, &mut shared.borrow_mut().plan) {
            return Ok(Err(unusable.to_string()));
        }
        let next = self.worker.desk.borrow_mut().ask(self.channel.as_ref(), &shared, Purpose::Peek);
        Ok(Ok(next == Next::Wait))
    }

    /// What `peek` returns.
    pub(super) fn peeked(&self, lua: &Lua, plan: &Plan) -> Result<Table> {
        describe::list(lua, &plan.items, |item| {
            let rate = item.shown_rate();
            table!(lua, {
                zone: self.config.name_of(item.name).to_owned(),
                limit: rate.map(|rate| rate.limit),
                remaining: item.remaining(),
                window: rate.map(|rate| rate.window_ms / 1000),
            })
        })
    }
}
