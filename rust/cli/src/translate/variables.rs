//! Which of nginx's variables a scope's rules depend on.

use std::collections::{BTreeSet, HashMap, HashSet};

use bstr::ByteSlice;
use ratelimitly_config::syntax::{Body, Document, everything, flatten};
use ratelimitly_config::{Config, Scope, Variable};

pub struct Variables<'a> {
    config: &'a Config,
    /// What each result of a `map`, `geo` or `split_clients` is made from.
    sources: HashMap<String, Vec<String>>,
    /// Those that a script or a database computes when they are read.
    computed: HashSet<String>,
}

impl<'a> Variables<'a> {
    pub fn new(document: &Document, config: &'a Config) -> Self {
        let mut sources = HashMap::new();
        let http = flatten(&document.directives).filter(|each| each.name() == b"http");
        let directives = http.flat_map(|http| everything(std::slice::from_ref(http)));
        let is_table = |name: &[u8]| matches!(name, b"map" | b"geo" | b"split_clients");
        for table in directives.filter(|each| is_table(each.name())) {
            let Some((result, source)) = table.arguments().split_last() else { continue };
            // A map's values may hold variables too, beside the captures of its own patterns.
            let entries = &document.files[table.file].text[table.head_end..table.span.end];
            let in_entries = names_in(entries).filter(|name| name.parse::<u8>().is_err());
            let mut names: Vec<_> =
                source.iter().flat_map(|word| names_in(word)).chain(in_entries).collect();
            // The default of a `geo`.
            names.extend(source.is_empty().then(|| "remote_addr".into()));
            sources.extend(names_in(result).map(|result| (result, names.clone())));
        }
        let mut computed = HashSet::new();
        for directive in everything(&document.directives) {
            match (directive.name(), &directive.body, directive.arguments()) {
                (b"js_set" | b"perl_set", _, [variable, ..]) => computed.extend(names_in(variable)),
                (b"geoip2", Body::Block(entries), _) => {
                    computed.extend(entries.iter().flat_map(|entry| names_in(entry.name())));
                }
                _ => {}
            }
        }
        Self { config, sources, computed }
    }

    /// The names of those that the scope's rules read, directly or through a table such as `map`.
    pub fn of(&self, scope: &Scope) -> BTreeSet<String> {
        self.behind(self.config.slots(scope))
    }

    /// The same for the variables in `slots`.
    pub fn behind(&self, slots: impl IntoIterator<Item = usize>) -> BTreeSet<String> {
        let name = |slot: usize| match &self.config.variables[slot] {
            Variable::Named(name) => name.clone(),
            Variable::Capture(number) => number.to_string(),
        };
        let mut pending: Vec<_> = slots.into_iter().map(name).collect();
        let mut names = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if !names.contains(&name) {
                pending.extend(self.sources.get(&name).into_iter().flatten().cloned());
                names.insert(name);
            }
        }
        names
    }

    /// One of those that may be made from the client's address.
    pub fn address(&self, scope: &Scope) -> Option<String> {
        const ADDRESSES: [&str; 4] =
            ["binary_remote_addr", "proxy_add_x_forwarded_for", "remote_addr", "remote_port"];
        self.of(scope).into_iter().find(|name| {
            ADDRESSES.contains(&&name[..])
                || name.starts_with("geoip_")
                || self.computed.contains(name)
        })
    }

    /// One of those that Lua could change: anything but a table's result and the facts of the connection.
    pub fn changeable(&self, scope: &Scope) -> Option<String> {
        const FIXED: [&str; 9] = [
            "remote_",
            "binary_remote_addr",
            "realip_",
            "proxy_protocol_",
            "server_",
            "ssl_",
            "geoip",
            "scheme",
            "request_uri",
        ];
        let is_fixed =
            |name: &str| name != "remote_user" && FIXED.iter().any(|start| name.starts_with(start));
        self.of(scope).into_iter().find(|name| !is_fixed(name) && !self.sources.contains_key(name))
    }
}

/// The variables in one of nginx's complex values, in lower case.
pub fn names_in(value: &[u8]) -> impl Iterator<Item = String> {
    let names = value.split_str("$").skip(1).map(|rest| {
        let rest = rest.strip_prefix(b"{").unwrap_or(rest).iter();
        let name = rest.take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_');
        name.map(|byte| char::from(byte.to_ascii_lowercase())).collect::<String>()
    });
    names.filter(|name| !name.is_empty())
}
