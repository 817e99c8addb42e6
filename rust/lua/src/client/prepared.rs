//! A request that is read once and then checked for many buckets, as the gateway plugins' are.
//! Reading a request's tables and making a decision's costs ten times what deciding from a lease does.

use std::rc::Rc;

use mlua::{Lua, LuaString, Result, Table, Value};
use ratelimitly_config::Problem;
use ratelimitly_decision::{Ask, Plan, Ticket};
use ratelimitly_proto::Resource;

use super::{ClientHandle, answers, step};

pub(super) struct Prepared {
    client: ClientHandle,
    plan: Plan,
    names: Rc<[String]>,
}

impl Prepared {
    pub fn new(client: ClientHandle, request: Value) -> std::result::Result<Self, Problem> {
        let mut plan = Plan::default();
        let names = client.read_plan(request, &mut plan)?;
        Ok(Self { client, plan, names })
    }

    /// Returns the table that Lua knows it as.
    pub fn export(self, lua: &Lua) -> Result<Table> {
        let decision = answers::blank_decision(lua, &self.plan, &self.names)?;
        let begin = move |_: &Lua, (ticket, buckets, usable): (_, Table, _)| {
            self.begin(ticket, &buckets, usable)
        };
        table!(lua, { decision: decision, begin: lua.create_function(begin)? })
    }

    /// `buckets` take the place of those that the request was read with.
    fn begin(&self, ticket: Ticket, buckets: &Table, usable: bool) -> Result<&'static str> {
        let inquiry = self.client.worker.inquiry(ticket)?;
        self.fill(&mut inquiry.borrow_mut().plan, buckets)?;
        Ok(step(self.client.check(&inquiry, self.names.clone(), usable)))
    }

    fn fill(&self, plan: &mut Plan, buckets: &Table) -> Result<()> {
        plan.items.clone_from(&self.plan.items);
        plan.label.clone_from(&self.plan.label);
        for (index, item) in plan.items.iter_mut().enumerate() {
            if let Ask::Tokens { resource, .. } = &mut item.ask {
                let bucket: LuaString = buckets.raw_get(index + 1)?;
                *resource = Resource::new(&bucket.as_bytes(), resource.rate, resource.tokens);
            }
        }
        Ok(())
    }
}
