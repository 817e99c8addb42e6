//! The variables that the `http` block of an `nginx.conf` declares, and what they are made from.

use std::collections::{BTreeSet, HashMap};

use bstr::ByteSlice;
use indexmap::IndexSet;
use ratelimitly_config::syntax::{Directive, Document, Word, everything, flatten};
use ratelimitly_config::{Variable, is_ours};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Capture, Hir, HirKind, Look};

/// A client cannot make a bucket too long with a capture of at most this many bytes.
const SHORT: usize = 256;

type Sources = HashMap<Variable, IndexSet<Variable>>;

/// Every name that another module's directive has. nginx refuses to start on a name that nothing
/// declares, so any mention will do, and this covers modules that we have never heard of.
#[derive(Default)]
pub struct Declared(pub BTreeSet<String>);

#[derive(Default)]
struct Reader {
    declared: Declared,
    sources: Sources,
}

/// A regular expression. Its tree is absent if PCRE's syntax is more than this parser knows.
struct Pattern<'a>(&'a [u8], Option<Hir>);

impl Declared {
    pub fn read(document: &Document) -> (Self, Sources) {
        let mut reader = Reader::default();
        for http in flatten(&document.directives).filter(|each| each.name() == b"http") {
            for directive in everything(std::slice::from_ref(http)) {
                reader.directive(document, directive);
            }
        }
        (reader.declared, reader.sources)
    }
}

/// The variables in one of nginx's complex values.
pub fn variables_in(value: &[u8]) -> impl Iterator<Item = Variable> {
    value.split_str("$").skip(1).filter_map(|rest| match rest {
        [digit @ b'1'..=b'9', ..] => Some(Variable::Capture(digit - b'0')),
        _ => leading_name(rest.strip_prefix(b"{").unwrap_or(rest)),
    })
}

impl Reader {
    fn directive(&mut self, document: &Document, directive: &Directive) {
        let name = directive.name();
        let mentions = match name {
            _ if is_ours(name) => return,
            _ if name.starts_with(b"set_by_lua") => {
                &directive.words[..directive.words.len().min(2)]
            }
            _ if name.contains_str("_by_lua") && !name.ends_with(b"_file") => return,
            _ if name.starts_with(b"lua_") || name == b"perl" => return,
            // The name of a directive in a block such as `geoip2` is a variable too.
            _ => &directive.words[..],
        };
        self.declare(mentions.iter().flat_map(|word| variables_in(word)));

        let named = |name: &str| [Variable::Named(name.into())];
        let subject: Vec<_> = match (name, directive.arguments()) {
            (b"set", [result, value]) => return self.derive(result, variables_in(value).collect()),
            (b"map", [source, result]) => {
                return document
                    .visit_entries(directive, |entry| self.entry(source, result, entry));
            }
            (b"if", condition) => {
                condition.iter().take(2).flat_map(|word| variables_in(word)).collect()
            }
            (b"location" | b"rewrite", _) => named("uri").into(),
            (b"server_name", _) => named("host").into(),
            _ => Vec::new(),
        };
        for word in directive.arguments().iter().filter(|word| word.contains_str("(?")) {
            self.captures(&Pattern::new(word), &subject);
        }
    }

    fn entry(&mut self, source: &[u8], result: &[u8], entry: &[Word]) {
        let [key, value] = entry else { return };
        if !value.contains(&b'$') && !key.contains_str("(?") {
            return;
        }
        let subject: Vec<_> = variables_in(source).collect();
        let pattern = key.starts_with(b"~").then(|| Pattern::new(key));
        if let Some(pattern) = &pattern {
            self.captures(pattern, &subject);
        }
        self.declare(variables_in(value));

        let is_short = match &pattern {
            Some(pattern) => pattern.is_short(),
            None => **key != *b"default" && !key.contains(&b'*'),
        };
        let mut sources = Vec::new();
        for variable in variables_in(value) {
            match (&variable, &pattern) {
                (Variable::Capture(number), Some(pattern)) => {
                    if !pattern.has_short(|group| group.index == u32::from(*number)) {
                        sources.extend(subject.iter().cloned());
                    }
                }
                _ if is_short && subject.contains(&variable) => {}
                _ => sources.push(variable),
            }
        }
        self.derive(result, sources);
    }

    /// Takes the named captures of a pattern that is matched against `subject`.
    fn captures(&mut self, pattern: &Pattern, subject: &[Variable]) {
        let names = pattern.0.split_str("(?").skip(1).filter_map(|rest| {
            ["<", "P<", "'"]
                .iter()
                .find_map(|start| leading_name(rest.strip_prefix(start.as_bytes())?))
        });
        for variable in names {
            let is_it = |group: &Capture| {
                group.name.as_ref().and_then(|name| leading_name(name.as_bytes())).as_ref()
                    == Some(&variable)
            };
            if !pattern.has_short(is_it) {
                self.sources.entry(variable.clone()).or_default().extend(subject.iter().cloned());
            }
            self.declare([variable]);
        }
    }

    fn declare(&mut self, variables: impl IntoIterator<Item = Variable>) {
        for variable in variables {
            if let Variable::Named(name) = variable {
                self.declared.0.insert(name);
            }
        }
    }

    fn derive(&mut self, result: &[u8], sources: Vec<Variable>) {
        if let Some(result) = variables_in(result).next() {
            self.sources.entry(result).or_default().extend(sources);
        }
    }
}

impl<'a> Pattern<'a> {
    fn new(word: &'a [u8]) -> Self {
        let text = word.strip_prefix(b"~*").or(word.strip_prefix(b"~")).unwrap_or(word);
        // The last word of an `if` may hold the parenthesis that ends the condition.
        let parse = |text: &[u8]| {
            ParserBuilder::new().unicode(false).utf8(false).build().parse(&text.to_str_lossy()).ok()
        };
        Self(text, parse(text).or_else(|| parse(text.strip_suffix(b")")?)))
    }

    /// Whether all that it matches is short.
    fn is_short(&self) -> bool {
        self.1.as_ref().is_some_and(|tree| {
            let properties = tree.properties();
            properties.look_set_prefix().contains(Look::Start)
                && properties.look_set_suffix().contains(Look::End)
                && is_short(tree)
        })
    }

    /// Whether the group that `wanted` picks captures only what is short.
    fn has_short(&self, wanted: impl Fn(&Capture) -> bool) -> bool {
        let mut pending: Vec<_> = self.1.iter().collect();
        while let Some(tree) = pending.pop() {
            match tree.kind() {
                HirKind::Capture(group) if wanted(group) => return is_short(tree),
                kind => pending.extend(kind.subs()),
            }
        }
        false
    }
}

fn is_short(tree: &Hir) -> bool {
    tree.properties().maximum_len().is_some_and(|length| length <= SHORT)
}

fn leading_name(text: &[u8]) -> Option<Variable> {
    let end = text.iter().position(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_');
    let name = &text[..end.unwrap_or(text.len())];
    (!name.is_empty()).then(|| Variable::Named(name.to_str_lossy().to_ascii_lowercase()))
}
