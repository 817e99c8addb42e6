//! A variable that Lua cannot find renders empty, and nginx has no chance to say so at load.

use ratelimitly_config::{Variable, suggestion};

use super::builtin::{HIDDEN, NAMES, PREFIXES};
use super::findings::{Findings, Level};
use super::templates::Template;
use crate::input::Declared;

pub fn examine(declared: &Declared, templates: &[Template], findings: &mut Findings) {
    for template in templates {
        for variable in &template.variables {
            let Variable::Named(name) = variable else { continue };
            let known = || {
                let declared = declared.0.iter().map(String::as_str);
                NAMES.iter().copied().chain(["ratelimitly_client"]).chain(declared)
            };
            let message = if HIDDEN.contains(&&name[..]) {
                format!(
                    "nginx hides {variable} from Lua, so it renders empty; copy it with set or map, and use the copy"
                )
            } else if PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                || known().any(|known| known == name)
            {
                continue;
            } else {
                let candidates = known().map(String::from).chain(with_other_prefixes(name));
                let hint = suggestion(name.as_bytes(), candidates).replacen('"', "\"$", 1);
                format!(
                    "neither nginx nor this configuration declares {variable}, so it renders empty{hint}"
                )
            };
            findings.add(Level::Warning, &template.place, message);
        }
    }
}

/// `http_x_key` for `htpp_x_key`.
fn with_other_prefixes(name: &str) -> impl Iterator<Item = String> {
    let (first, rest) = name.split_once('_').unwrap_or_default();
    let is_like = move |prefix: &&&str| {
        prefix.get(..1) == first.get(..1) && prefix.len().abs_diff(first.len() + 1) < 2
    };
    PREFIXES.iter().filter(is_like).map(move |prefix| format!("{prefix}{rest}"))
}
