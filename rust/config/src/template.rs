//! nginx's complex values: text with variables, rendered for each request.

use std::fmt;

use indexmap::IndexSet;
use jiff::Timestamp;

use crate::address;
use crate::grammar::Grammar;
use crate::problem::{Problem, quoted};
use crate::value::{Field, Value};

/// Something that only nginx can evaluate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Variable {
    /// In lower case.
    Named(String),
    /// `$1` to `$9`.
    Capture(u8),
}

/// One request's variables, by their index in [`crate::Config::variables`].
pub trait Variables {
    /// Appends the variable's bytes, or nothing if it has no value.
    fn append(&mut self, slot: usize, out: &mut Vec<u8>);

    /// The request's time, which says what period a quota is in.
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }
}

impl<V: Variables> Variables for &mut V {
    fn append(&mut self, slot: usize, out: &mut Vec<u8>) {
        (**self).append(slot, out);
    }

    fn now(&self) -> Timestamp {
        (**self).now()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Template(Vec<Part>);

/// A value that is parsed at load if it can be, and otherwise for each request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dynamic<T> {
    Fixed(T),
    Rendered(Template),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Part {
    Text(Vec<u8>),
    Variable(usize),
    /// `$ratelimitly_client`, made from the `$remote_addr` in this slot.
    Client(usize),
}

impl Variable {
    /// Whether a client chooses its bytes, and so can make it too long or leave it out.
    pub(crate) fn is_the_clients(&self) -> bool {
        const PREFIXES: [&str; 3] = ["http_", "arg_", "cookie_"];
        #[rustfmt::skip]
        const NAMES: [&str; 14] = [
            "args", "query_string", "uri", "document_uri", "request_uri", "request", "request_method",
            "request_filename", "fastcgi_script_name", "fastcgi_path_info", "host", "remote_user",
            "content_type", "content_length",
        ];
        match self {
            Self::Named(name) => {
                NAMES.contains(&&name[..]) || PREFIXES.iter().any(|start| name.starts_with(start))
            }
            Self::Capture(_) => true,
        }
    }
}

/// With its `$`.
impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => write!(f, "${name}"),
            Self::Capture(number) => write!(f, "${number}"),
        }
    }
}

impl Template {
    /// The bytes, if there are no variables.
    pub fn fixed(&self) -> Option<&[u8]> {
        match &self.0[..] {
            [] => Some(&[]),
            [Part::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Variable(slot) | Part::Client(slot) => Some(*slot),
        })
    }

    /// That of the `$remote_addr` behind its `$ratelimitly_client`.
    pub fn client_slot(&self) -> Option<usize> {
        self.0
            .iter()
            .find_map(|part| if let Part::Client(slot) = part { Some(*slot) } else { None })
    }

    /// The fewest bytes this can render to.
    pub(crate) fn least_size(&self) -> usize {
        self.0.iter().map(|part| if let Part::Text(text) = part { text.len() } else { 0 }).sum()
    }

    /// Replaces the contents of `out`. Returns whether every variable had some bytes.
    pub(crate) fn render(&self, variables: &mut impl Variables, out: &mut Vec<u8>) -> bool {
        out.clear();
        let mut whole = true;
        self.append(variables, out, |_, out, start| whole &= out.len() > start);
        whole
    }

    /// After each variable, `visit` gets its slot, and `out` with where the value starts in it.
    #[inline]
    pub fn append(
        &self,
        variables: &mut impl Variables,
        out: &mut Vec<u8>,
        mut visit: impl FnMut(usize, &mut Vec<u8>, usize),
    ) {
        for part in &self.0 {
            let start = out.len();
            match part {
                Part::Text(text) => out.extend_from_slice(text),
                &(Part::Variable(slot) | Part::Client(slot)) => {
                    variables.append(slot, out);
                    if matches!(part, Part::Client(_)) {
                        address::generalize(out, start);
                    }
                    visit(slot, out, start);
                }
            }
        }
    }

    pub(crate) fn read(field: &Field, known: &mut IndexSet<Variable>) -> Result<Self, Problem> {
        let text = field.text()?;
        Self::parse(text, known).map_err(|why| field.problem(format!("{} {why}", quoted(text))))
    }

    /// Like [`Self::read`], refusing fixed text of more than `limit` bytes.
    pub(crate) fn read_within(
        field: &Field,
        limit: usize,
        known: &mut IndexSet<Variable>,
    ) -> Result<Self, Problem> {
        let template = Self::read(field, known)?;
        match template.fixed().map(<[u8]>::len) {
            Some(size) if size > limit => {
                Err(field.problem(format!("is {size} bytes; the limit is {limit}")))
            }
            _ => Ok(template),
        }
    }

    /// It adds its variables to those that are `known`. The error reads on from the text.
    pub fn parse(mut text: &[u8], known: &mut IndexSet<Variable>) -> Result<Self, &'static str> {
        let mut slot = |variable| known.insert_full(variable).0;
        let mut parts = Vec::new();
        while !text.is_empty() {
            let (part, rest) = match text {
                [b'$', digit @ b'1'..=b'9', rest @ ..] => {
                    (Part::Variable(slot(Variable::Capture(digit - b'0'))), rest)
                }
                [b'$', rest @ ..] => match split_name(rest)? {
                    (name, rest) if name == "ratelimitly_client" => {
                        (Part::Client(slot(Variable::Named("remote_addr".into()))), rest)
                    }
                    (name, rest) => (Part::Variable(slot(Variable::Named(name))), rest),
                },
                _ => {
                    let (literal, rest) =
                        text.split_at(text.iter().take_while(|&&b| b != b'$').count());
                    (Part::Text(literal.to_vec()), rest)
                }
            };
            parts.push(part);
            text = rest;
        }
        Ok(Self(parts))
    }
}

impl<T: Clone> Dynamic<T> {
    pub fn fixed(&self) -> Option<T> {
        match self {
            Self::Fixed(value) => Some(value.clone()),
            Self::Rendered(_) => None,
        }
    }

    pub(crate) fn template(&self) -> Option<&Template> {
        match self {
            Self::Fixed(_) => None,
            Self::Rendered(template) => Some(template),
        }
    }

    pub(crate) fn read(
        field: &Field,
        grammar: Grammar<T>,
        known: &mut IndexSet<Variable>,
    ) -> Result<Self, Problem> {
        match Template::read(field, known)? {
            template if template.fixed().is_none() => Ok(Self::Rendered(template)),
            _ => field.parse(grammar).map(Self::Fixed),
        }
    }
}

impl Dynamic<u32> {
    /// With no `known` variables, it cannot be a template.
    pub(crate) fn read_number(
        field: &Field,
        known: Option<&mut IndexSet<Variable>>,
    ) -> Result<Self, Problem> {
        match (field.value, known) {
            (Value::Text(text), Some(known)) if text.contains(&b'$') => {
                Template::read(field, known).map(Self::Rendered)
            }
            _ => field.number(0..=u32::MAX).map(Self::Fixed),
        }
    }
}

/// Splits what follows a `$` into a variable's name and the rest.
fn split_name(text: &[u8]) -> Result<(String, &[u8]), &'static str> {
    let (braced, text) = text.strip_prefix(b"{").map_or((false, text), |inner| (true, inner));
    let length = text.iter().take_while(|b| b.is_ascii_alphanumeric() || **b == b'_').count();
    let (name, mut rest) = text.split_at(length);
    if braced {
        rest = rest.strip_prefix(b"}").ok_or("has a \"${\" without its \"}\"")?;
    }
    if name.is_empty() {
        return Err("has a \"$\" without a variable name");
    }
    Ok((String::from_utf8_lossy(name).to_ascii_lowercase(), rest))
}
