//! What the command takes for granted when it loads a configuration outside nginx.

use std::collections::HashMap;

use indexmap::IndexSet;
use ratelimitly_proto::{ApiKey, Auth};

use crate::template::Variable;

/// The default is how `configure` loads.
#[derive(Clone, Default)]
pub struct Assumptions {
    /// The key's file or variable is not read, and the key is taken to allow anything.
    pub no_key: bool,
    /// Whatever the store is, it is taken to keep quotas, bans and refunds.
    pub any_store: bool,
    /// For a variable that `nginx.conf` declares: those whose bytes it may hold, at any length.
    pub sources: HashMap<Variable, IndexSet<Variable>>,
}

impl Assumptions {
    /// Under `no_key`, what takes the key's place.
    pub(crate) fn key(&self) -> Option<ApiKey> {
        let spelled = self.no_key.then(|| ApiKey::spell_local(Auth::Aes, 0, &[0; 32]))?;
        let mut key = ApiKey::parse(spelled.as_bytes()).ok()?;
        (key.quotas.buffer_size, key.quotas.horizon_ms) = (u32::MAX, None);
        Some(key)
    }

    /// `$tenant (from $http_x_tenant)`
    pub(crate) fn describe(&self, variable: &Variable) -> String {
        match self.client_source(variable).filter(|&source| source != variable) {
            Some(source) => format!("{variable} (from {source})"),
            None => variable.to_string(),
        }
    }

    /// The variable through which a client chooses the bytes of `variable`, which may be itself.
    pub(crate) fn client_source<'a>(&'a self, variable: &'a Variable) -> Option<&'a Variable> {
        let (mut found, mut next) = (IndexSet::from([variable]), 0);
        loop {
            let variable = *found.get_index(next)?;
            if variable.is_the_clients() {
                return Some(variable);
            }
            found.extend(self.sources.get(variable).into_iter().flatten());
            next += 1;
        }
    }
}
