//! The configuration's templates as they are written, each with its place.

use bstr::ByteSlice;
use ratelimitly_config::syntax::{Document, everything};
use ratelimitly_config::{Value, Variable, is_ours, quoted};

use crate::input::{Loaded, Origin, variables_in};

/// The settings that may be templates.
const SETTINGS: [&str; 12] = [
    "bucket",
    "key",
    "rate",
    "quota",
    "period_start",
    "local_rate",
    "cost",
    "final_cost",
    "service",
    "threshold",
    "fair",
    "label",
];

pub struct Template {
    pub place: String,
    pub variables: Vec<Variable>,
    /// The zone, if it is a `bucket` or a `key`.
    pub names_buckets_of: Option<Vec<u8>>,
}

pub fn of(loaded: &Loaded) -> Vec<Template> {
    let mut templates = Vec::new();
    // `owner` is the name of a zone, a tracker, a guard or a scope.
    let mut add = |place: String, owner: &[u8], setting: &[u8], text: &[u8]| {
        if SETTINGS.iter().any(|name| name.as_bytes() == setting) {
            let names_buckets_of = matches!(setting, b"bucket" | b"key").then(|| owner.into());
            templates.push(Template {
                place,
                variables: variables_in(text).collect(),
                names_buckets_of,
            });
        }
    };
    match &loaded.origin {
        Origin::Input => in_directives(&loaded.document, &mut add),
        Origin::File(document) => in_directives(document, &mut add),
        Origin::Table(call) => {
            let call = &loaded.lua.calls[*call];
            for (section, definitions) in call.settings.iter().flatten().flat_map(entries) {
                for (owner, definition) in entries(definitions) {
                    for (setting, value) in entries(definition) {
                        let Value::Text(text) = value else { continue };
                        let path = bstr::join(".", [section, owner, setting]);
                        add(
                            format!("{}: configure: {}", call.place, path.escape_ascii()),
                            owner,
                            setting,
                            text,
                        );
                    }
                }
            }
        }
    }
    templates
}

fn in_directives(document: &Document, add: &mut impl FnMut(String, &[u8], &[u8], &[u8])) {
    for directive in everything(&document.directives).filter(|each| is_ours(each.name())) {
        let Some((first, rest)) = directive.arguments().split_first() else { continue };
        let place = format!("{}: {}", document.place(directive), directive.name().escape_ascii());
        if directive.name() == b"ratelimitly_label" {
            add(place, b"", b"label", first);
            continue;
        }
        for (setting, text) in rest.iter().filter_map(|word| word.split_once_str("=")) {
            add(
                format!("{place} {}: {}", quoted(first), setting.escape_ascii()),
                first,
                setting,
                text,
            );
        }
    }
}

fn entries(table: &Value) -> impl Iterator<Item = (&[u8], &Value)> {
    let entries = if let Value::Map(entries) = table { &entries[..] } else { &[] };
    entries.iter().map(|(name, value)| (&name[..], value))
}
