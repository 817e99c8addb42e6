//! Reading a scope's buckets without charging them.

use mlua::{Lua, Result, Table};
use ratelimitly_decision::Ticket;

use super::{ConfigHandle, nth, renderer};
use crate::describe;
use crate::desk::Next;

impl ConfigHandle {
    /// Returns whether the request must wait, or what rendered unusable.
    pub(super) fn peek(
        &mut self,
        ticket: Ticket,
        scope: usize,
    ) -> Result<std::result::Result<bool, String>> {
        let (shared, scope) = (self.worker.inquiry(ticket)?, nth(&self.config.scopes, scope)?);
        {
            let inquiry = &mut *shared.borrow_mut();
            let mut renderer = renderer(&self.config, &self.values, &mut self.scratch);
            if let Err(unusable) = renderer.looks(scope, &mut inquiry.plan) {
                return Ok(Err(unusable.to_string()));
            }
            inquiry.peeks = true;
        }
        Ok(Ok(self.worker.desk.borrow_mut().ask(self.channel.as_ref(), &shared) == Next::Wait))
    }

    /// What `peek` returns.
    pub(super) fn peeked(
        &self,
        lua: &Lua,
        ticket: Ticket,
    ) -> Result<std::result::Result<Table, &'static str>> {
        let shared = self.worker.inquiry(ticket)?;
        let plan = &mut shared.borrow_mut().plan;
        plan.give_up();
        if let Some(cause) = plan.failure() {
            return Ok(Err(cause.name()));
        }
        let zones = describe::list(lua, &plan.items, |item| {
            let rate = item.resource().map(|resource| resource.rate);
            table!(lua, {
                zone: self.config.name_of(item.name).to_owned(),
                limit: rate.map(|rate| rate.limit),
                remaining: item.remaining(),
                window: rate.map(|rate| rate.window_ms / 1000),
            })
        });
        zones.map(Ok)
    }
}
