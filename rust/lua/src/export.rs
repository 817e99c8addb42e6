//! Gives Lua plain functions on a shared value. They are called for every request, and cost half
//! of what a userdata's methods do.

use std::rc::Rc;

use mlua::{FromLuaMulti, IntoLuaMulti, Lua, Result, Table};

pub struct Exporter<'a, T> {
    pub lua: &'a Lua,
    pub table: &'a Table,
    pub value: Rc<T>,
}

impl<T: 'static> Exporter<'_, T> {
    pub fn define<A: FromLuaMulti, R: IntoLuaMulti>(
        &self,
        name: &str,
        function: impl Fn(&T, &Lua, A) -> Result<R> + 'static,
    ) -> Result<()> {
        let value = self.value.clone();
        let function = move |lua: &Lua, arguments| function(&value, lua, arguments);
        self.table.set(name, self.lua.create_function(function)?)
    }
}
