//! Settling a request's bills, once its final costs are known.

use mlua::{Lua, Result, Table};
use ratelimitly_decision::Creditor;

use super::{ConfigHandle, nth, renderer};
use crate::describe;

impl ConfigHandle {
    /// The variables that [`Self::settle`] reads, or `None` if there is no bill.
    pub(super) fn billed_slots(&self, status: u16) -> Result<Option<Vec<usize>>> {
        let mut slots = Vec::new();
        for bill in self.ledger.bills().iter().filter(|_| !self.ledger.is_refused(status)) {
            slots.extend(nth(&self.config.zones, bill.zone + 1)?.final_cost_slots());
        }
        Ok((!self.ledger.bills().is_empty()).then(|| describe::from_one(slots)))
    }

    /// Owes the servers what is theirs, and returns what is left for Lua to do.
    pub(super) fn settle(&mut self, lua: &Lua, status: u16) -> Result<Table> {
        let (charges, unusable) = (lua.create_table()?, lua.create_table()?);
        for bill in self.ledger.bills() {
            let zone = nth(&self.config.zones, bill.zone + 1)?;
            let final_cost = if self.ledger.is_refused(status) {
                Ok(0)
            } else {
                renderer(&self.config, &self.values, &mut self.scratch).final_cost(zone)
            };
            if let Err(why) = &final_cost {
                let (zone, text) = (zone.name.to_string(), why.to_string());
                unusable.raw_push(table!(lua, { zone: zone, text: text })?)?;
            }

            let excess = bill.excess(final_cost.unwrap_or(0));
            match (bill.creditor, &self.channel) {
                (Creditor::Host, _) => {
                    let charge = describe::charge(lua, excess.id, excess.rate, excess.tokens)?;
                    charge.raw_set("releases", bill.cost_nothing())?;
                    charges.raw_push(charge)?;
                }
                (Creditor::Servers { deposit }, Some(channel)) => {
                    self.worker.desk.borrow_mut().owe(channel, excess, zone.mode);
                    if let Some(deposit) = deposit {
                        channel.accounts.borrow_mut().release(deposit);
                    }
                }
                (Creditor::Servers { .. }, None) => {}
            }
        }
        self.ledger.clear_bills();
        table!(lua, { ledger: self.write_ledger(lua)?, charges: charges, unusable: unusable })
    }
}
