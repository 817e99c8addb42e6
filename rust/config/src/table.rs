//! The table spelling.

use std::path::Path;

use crate::assumptions::Assumptions;
use crate::definitions::Definitions;
use crate::draft::Draft;
use crate::model::Config;
use crate::problem::Problem;
use crate::scopes::ScopeDraft;
use crate::value::{Field, Value};

pub(crate) type Define = fn(&mut Definitions, &[u8], &Field) -> Result<(), Problem>;

/// In an order that defines each thing before what may refer to it.
const SECTIONS: [(&str, Define); 4] = [
    ("zones", Definitions::zone),
    ("trackers", Definitions::tracker),
    ("guards", Definitions::guard),
    ("groups", Definitions::group),
];

impl Config {
    /// Reads a table. A relative path in it starts at `folder`.
    pub fn from_table(table: &Value, folder: &Path) -> Result<Self, Problem> {
        Self::from_table_assuming(table, folder, &Assumptions::default())
    }

    pub fn from_table_assuming(
        table: &Value,
        folder: &Path,
        assumed: &Assumptions,
    ) -> Result<Self, Problem> {
        let table = Field::table(table);
        let sections = SECTIONS.iter().map(|section| section.0);
        table.only(&Draft::settings().chain(sections).chain(["scopes"]).collect::<Vec<_>>())?;

        let mut draft = Draft::new(assumed);
        for name in Draft::settings() {
            table.optional(name, |field| draft.set(None, name, field, folder))?;
        }
        for (section, define) in SECTIONS {
            table.optional(section, |definitions| {
                definitions
                    .entries()?
                    .try_for_each(|(name, field)| define(&mut draft.defined, name, &field))
            })?;
        }
        if let Some(scopes) = table.get("scopes") {
            // All are declared first, so that `inherits` may name any.
            for (name, field) in scopes.entries()? {
                draft.scope(name, &field)?;
            }
            for (index, (_, field)) in scopes.entries()?.enumerate() {
                read_scope(&mut draft, index, &field, folder)?;
            }
        }
        draft.finish()
    }
}

fn read_scope(
    draft: &mut Draft,
    scope: usize,
    field: &Field,
    folder: &Path,
) -> Result<(), Problem> {
    let settings = [&["label", "report"][..], &ScopeDraft::OPTIONS].concat();
    field.only(&[&["rules", "inherits"], &settings[..]].concat())?;
    for name in settings {
        field.optional(name, |setting| draft.set(Some(scope), name, setting, folder))?;
    }
    draft.scope_mut(scope).parent =
        field.optional("inherits", |parent| draft.scopes.find("scope", parent))?;
    if let Some(rules) = field.get("rules") {
        draft.scope_mut(scope).rules.get_or_insert_default();
        rules.items()?.try_for_each(|rule| draft.add_rule(scope, &rule))?;
    }
    Ok(())
}
