//! The directive spelling: a file of our own, or a whole rl-nginx `nginx.conf`.

use std::collections::HashSet;
use std::path::Path;

use bstr::ByteSlice;

use crate::assumptions::Assumptions;
use crate::definitions::Definitions;
use crate::draft::Draft;
use crate::instead;
use crate::model::Config;
use crate::problem::{Problem, quoted, suggestion};
use crate::resolvers::Resolvers;
use crate::scopes::ScopeDraft;
use crate::syntax::{Body, Dialect, Directive, Document, Word, flatten};
use crate::table::Define;
use crate::value::{Field, Value};

/// Whether a directive's name belongs to this module rather than to another.
pub fn is_ours(name: &[u8]) -> bool {
    name == b"ratelimitly" || name.starts_with(b"ratelimitly_")
}

impl Config {
    /// Reads a directive file, as `configure` does.
    pub fn from_file(path: &Path) -> Result<Self, Problem> {
        Self::from_document(&Document::read_directives(path)?)
    }

    pub fn from_document(document: &Document) -> Result<Self, Problem> {
        Self::from_document_assuming(document, &Assumptions::default())
    }

    pub fn from_document_assuming(
        document: &Document,
        assumed: &Assumptions,
    ) -> Result<Self, Problem> {
        let mut reader = Reader { document, draft: Draft::new(assumed) };
        let context = match document.dialect {
            Dialect::Directives => Context::Top,
            Dialect::Nginx => Context::Main,
        };
        reader.block(&document.directives, context, None)?;
        reader.draft.finish()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Context {
    /// Outside `http`.
    Main,
    /// `http`, or the top of a directive file.
    Top,
    /// `server`, `location` or `scope`.
    Scope,
    /// Any other block.
    Foreign,
}

const DEFINITIONS: [(&str, Define); 4] = [
    ("zone", Definitions::zone),
    ("tracker", Definitions::tracker),
    ("guard", Definitions::guard),
    ("group", Definitions::group),
];
/// The directives of a scope, without their prefix; `rule` stands for `ratelimitly` itself.
const SCOPE_ONLY: [&str; 3] = ["rule", "label", "report"];
/// Settings whose later occurrence wins; any other may occur once in a block.
const REPEATABLE: [&str; 2] = ["fail", "label"];

struct Reader<'a> {
    document: &'a Document,
    draft: Draft,
}

impl Reader<'_> {
    fn block(
        &mut self,
        directives: &[Directive],
        context: Context,
        scope: Option<usize>,
    ) -> Result<(), Problem> {
        let nginx = self.document.dialect == Dialect::Nginx;
        let mut seen = HashSet::new();
        for directive in flatten(directives) {
            match (directive.name(), &directive.body, context) {
                (name, ..) if is_ours(name) => self.ours(directive, context, scope, &mut seen)?,
                (b"resolver", Body::None, Context::Top) => {
                    self.once("resolver", directive, &mut seen)?;
                    let (value, place) = (list(directive.arguments()), self.place(directive));
                    let resolvers = Resolvers::read(&Field::directive(&value, &place))?;
                    self.draft.connection.nginx_resolvers = Some(resolvers);
                }
                (b"scope", Body::Block(inner), _) if !nginx => {
                    let child = self.scope(self.one_argument(directive)?, directive, scope)?;
                    self.block(inner, Context::Scope, Some(child))?;
                }
                (b"scope", ..) if !nginx => {
                    return Err(self.problem(directive, "needs a name and a { } block"));
                }
                (b"server" | b"location", Body::Block(_), _) if !nginx => {
                    let message = "belongs in a whole nginx.conf; a directive file has \"scope NAME { }\" in its place";
                    return Err(self.problem(directive, message));
                }
                // No other module would answer to our name in capitals or behind an invisible character.
                (name, ..) if !nginx || name.to_ascii_lowercase().contains_str("ratelimitly") => {
                    return Err(self.unknown(directive));
                }
                (b"http", Body::Block(inner), Context::Main) => {
                    self.block(inner, Context::Top, None)?
                }
                (b"server", Body::Block(inner), Context::Top)
                | (b"location", Body::Block(inner), Context::Scope) => {
                    // A block with nothing of its own is its parent's scope.
                    let mut scope = scope;
                    if flatten(inner).any(|directive| is_ours(directive.name())) {
                        let number = self.draft.scopes.0.len().to_string();
                        scope = Some(self.scope(number.as_bytes(), directive, scope)?);
                    }
                    self.block(inner, Context::Scope, scope)?;
                }
                (_, Body::Block(inner), _) => self.block(inner, Context::Foreign, None)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn scope(
        &mut self,
        name: &[u8],
        block: &Directive,
        parent: Option<usize>,
    ) -> Result<usize, Problem> {
        let place = self.named_place(block);
        let scope = self.draft.scope(name, &Field::directive(&Value::Bool(true), &place))?;
        self.draft.scope_mut(scope).parent = parent;
        Ok(scope)
    }

    fn ours(
        &mut self,
        directive: &Directive,
        context: Context,
        scope: Option<usize>,
        seen: &mut HashSet<&'static str>,
    ) -> Result<(), Problem> {
        let name = setting_name(directive.name()).ok_or_else(|| self.unknown(directive))?;
        self.check_context(name, directive, context)?;
        if !matches!(directive.body, Body::None) {
            return Err(self.problem(directive, "takes no block; end it with \";\""));
        }
        let arguments = directive.arguments();
        let Some((first, rest)) = arguments.split_first() else {
            return Err(self.problem(directive, "needs at least one argument"));
        };
        if let Some((_, define)) = DEFINITIONS.iter().find(|(kind, _)| *kind == name) {
            let place = self.named_place(directive);
            if first.contains(&b'=') {
                return Err(self.problem(directive, "needs a name first, without \"=\""));
            }
            let value =
                if name == "group" { group(rest) } else { named(name, rest).map(Value::Map) };
            let value = value.map_err(|why| Problem::new(&place, why))?;
            return define(&mut self.draft.defined, first, &Field::directive(&value, &place));
        }
        if let ("rule", Some(scope)) = (name, scope) {
            return self.rule(directive, scope, seen);
        }

        if !REPEATABLE.contains(&name) {
            self.once(name, directive, seen)?;
        }
        let value = match name {
            "dns_resolver" => Ok(list(arguments)),
            "server" if arguments.len() > 1 => Ok(list(arguments)),
            "status" => named(name, arguments).map(Value::Map),
            "policy" => named(name, rest).and_then(|named| with(named, "kind", Value::text(first))),
            _ => Ok(Value::text(self.one_argument(directive)?)),
        };
        let place = self.place(directive);
        let value = value.map_err(|why| Problem::new(&place, why))?;
        self.draft.set(
            scope,
            name,
            &Field::directive(&value, &place),
            self.document.folder(directive),
        )
    }

    fn rule(
        &mut self,
        directive: &Directive,
        scope: usize,
        seen: &mut HashSet<&'static str>,
    ) -> Result<(), Problem> {
        let arguments = directive.arguments();
        let off = self.document.dialect == Dialect::Directives
            && matches!(arguments, [word] if **word == *b"off");
        seen.insert(if off { "off" } else { "rule" });
        if seen.contains("off") && seen.contains("rule") {
            return Err(self.problem(directive, "\"off\" cannot share a scope with rules"));
        }
        if off {
            self.draft.scope_mut(scope).rules.get_or_insert_default();
            return Ok(());
        }
        let guards =
            arguments.iter().filter_map(|word| word.strip_prefix(b"guard=")).map(Value::text);
        let place = self.place(directive);
        let value = named("rule", arguments.iter().filter(|word| !word.starts_with(b"guard=")))
            .and_then(|named| with(named, "guard", Value::List(guards.collect())))
            .map_err(|why| Problem::new(&place, why))?;
        self.draft.add_rule(scope, &Field::directive(&value, &place))
    }

    fn check_context(
        &self,
        name: &str,
        directive: &Directive,
        context: Context,
    ) -> Result<(), Problem> {
        let (top, scope) = match self.document.dialect {
            Dialect::Directives => ("at the top level", "in a scope"),
            Dialect::Nginx => ("in http", "in a server or location"),
        };
        let (allowed, belongs) = if SCOPE_ONLY.contains(&name) {
            (context == Context::Scope, scope.into())
        } else if ScopeDraft::OPTIONS.contains(&name) {
            (matches!(context, Context::Top | Context::Scope), format!("{top} or {scope}"))
        } else {
            (context == Context::Top, top.into())
        };
        match allowed {
            true => Ok(()),
            false => {
                Err(self.problem(directive, &format!("is not allowed here; it belongs {belongs}")))
            }
        }
    }

    fn once(
        &self,
        name: &'static str,
        directive: &Directive,
        seen: &mut HashSet<&str>,
    ) -> Result<(), Problem> {
        seen.insert(name)
            .then_some(())
            .ok_or_else(|| self.problem(directive, "is a duplicate; it may occur once"))
    }

    fn one_argument<'d>(&self, directive: &'d Directive) -> Result<&'d [u8], Problem> {
        match directive.arguments() {
            [argument] => Ok(argument),
            _ => Err(self
                .problem(directive, "takes exactly one argument; is a \";\" or a quote missing?")),
        }
    }

    fn unknown(&self, directive: &Directive) -> Problem {
        let known = setting_names()
            .map(directive_name)
            .chain(["scope", "include", "resolver"].map(String::from));
        let hint = match instead::of_name(directive.name()) {
            Some(advice) => format!("; {advice}"),
            None => suggestion(directive.name(), known),
        };
        let message = format!("unknown directive {}{hint}", quoted(directive.name()));
        Problem::new(self.document.place(directive), message)
    }

    fn problem(&self, directive: &Directive, message: &str) -> Problem {
        Problem::new(self.place(directive), message)
    }

    /// `file:3: ratelimitly_fail`
    fn place(&self, directive: &Directive) -> String {
        format!("{}: {}", self.document.place(directive), directive.name().escape_ascii())
    }

    /// `file:3: ratelimitly_zone "per_ip"`
    fn named_place(&self, directive: &Directive) -> String {
        match directive.arguments().first() {
            Some(name) => format!("{} {}", self.place(directive), quoted(name)),
            None => self.place(directive),
        }
    }
}

fn setting_names() -> impl Iterator<Item = &'static str> {
    Draft::settings().chain(DEFINITIONS.map(|(kind, _)| kind)).chain(SCOPE_ONLY)
}

fn directive_name(setting: &str) -> String {
    if setting == "rule" { "ratelimitly".into() } else { format!("ratelimitly_{setting}") }
}

fn setting_name(directive: &[u8]) -> Option<&'static str> {
    match directive.strip_prefix(b"ratelimitly_") {
        None => Some("rule"),
        Some(b"resolver") => Some("dns_resolver"),
        Some(b"rule") => None,
        Some(name) => setting_names().find(|setting| setting.as_bytes() == name),
    }
}

type Named = Vec<(Vec<u8>, Value)>;

fn list(words: &[Word]) -> Value {
    Value::List(words.iter().map(|word| Value::text(word)).collect())
}

fn group(words: &[Word]) -> Result<Value, String> {
    let zone = |word: &Word| {
        word.strip_prefix(b"zone=")
            .map(Value::text)
            .ok_or_else(|| format!("{} is not zone=NAME", quoted(word)))
    };
    words.iter().map(zone).collect::<Result<_, _>>().map(Value::List)
}

/// Reads the `name=value` arguments of a setting, each name at most once.
fn named<'w>(setting: &str, words: impl IntoIterator<Item = &'w Word>) -> Result<Named, String> {
    let mut names = HashSet::new();
    let entry = |word: &'w Word| {
        let (name, value) = word.split_once_str("=").ok_or_else(|| {
            let advice = instead::of_bare_word(setting, word);
            let advice = advice.as_deref().unwrap_or("is a \";\" or a quote missing?");
            format!("{} is not NAME=VALUE; {advice}", quoted(word))
        })?;
        if !word.quoted && matches!(value, [b'"' | b'\'', ..]) {
            let name = name.escape_ascii();
            return Err(format!(
                "quotes must enclose the whole argument: write \"{name}=...\", not {name}=\"...\""
            ));
        }
        if !names.insert(name) {
            return Err(format!("{} is a duplicate; it may occur once", quoted(name)));
        }
        Ok((name.to_vec(), Value::text(value)))
    };
    words.into_iter().map(entry).collect()
}

/// Adds a member that only the table spelling writes by name.
fn with(mut named: Named, name: &str, value: Value) -> Result<Value, String> {
    if named.iter().any(|(written, _)| written == name.as_bytes()) {
        return Err(format!("unknown argument \"{name}\""));
    }
    named.push((name.into(), value));
    Ok(Value::Map(named))
}
