//! Gives Lua plain functions on a shared value. They are called for every request, and cost half
//! of what a userdata's methods do.

use std::cell::RefCell;
use std::rc::Rc;

use mlua::{FromLuaMulti, IntoLuaMulti, Lua, Result, Table};

pub struct Exporter<'a, T> {
    pub lua: &'a Lua,
    pub table: &'a Table,
    pub value: Rc<RefCell<T>>,
}

impl<T: 'static> Exporter<'_, T> {
    pub fn define<A: FromLuaMulti, R: IntoLuaMulti>(
        &self,
        name: &str,
        function: impl Fn(&mut T, &Lua, A) -> Result<R> + 'static,
    ) -> Result<()> {
        let value = self.value.clone();
        let function = move |lua: &Lua, arguments| match value.try_borrow_mut() {
            Ok(mut value) => function(&mut value, lua, arguments),
            Err(_) => Err(mlua::Error::runtime("ratelimitly: only close() works in a finalizer")),
        };
        self.table.set(name, self.lua.create_function(function)?)
    }
}

pub fn no_such_check() -> mlua::Error {
    mlua::Error::runtime("no such check")
}
