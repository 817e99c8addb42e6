//! Variables that nginx gives to its modules but hides from Lua. Rules read them through a `map`.

use ratelimitly_config::{Config, Variable};
use regex::bytes::Regex;

const HIDDEN: [&str; 5] = [
    "fastcgi_path_info",
    "fastcgi_script_name",
    "proxy_add_x_forwarded_for",
    "proxy_host",
    "proxy_port",
];

/// The lines for `http` that declare a visible twin of each that `config` reads.
pub fn maps(config: &Config) -> impl Iterator<Item = String> {
    let is_read = |name: &&str| {
        config.variables.iter().any(|each| matches!(each, Variable::Named(read) if read == name))
    };
    let map = |name| format!(r#"map "" $lua_{name} {{ volatile; default ${name}; }}"#);
    HIDDEN.into_iter().filter(is_read).map(map)
}

/// The text of `ratelimitly.conf`, reading the twins.
pub fn rename(settings: &[u8]) -> Vec<u8> {
    let uses = Regex::new(&format!(r"(?i-u)(\$\{{?)({})\b", HIDDEN.join("|")));
    uses.expect("the names are plain words").replace_all(settings, b"${1}lua_${2}").into()
}
