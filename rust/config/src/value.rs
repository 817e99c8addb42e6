//! The untyped tree that both spellings are lowered to, and typed access that knows its place.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use zeroize::Zeroizing;

use crate::problem::{Problem, quoted, suggestion};
use crate::{grammar, instead};

/// A setting before it is checked. Any text may be a key, so all of it is zeroized.
pub enum Value {
    Bool(bool),
    Number(f64),
    Text(Zeroizing<Vec<u8>>),
    List(Vec<Value>),
    Map(Vec<(Vec<u8>, Value)>),
}

impl Value {
    pub(crate) fn text(bytes: &[u8]) -> Self {
        Self::Text(Zeroizing::new(bytes.to_vec()))
    }
}

/// A value and the way to it, for messages.
#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    place: Place<'a>,
    pub in_file: bool,
}

#[derive(Clone, Copy)]
enum Place<'a> {
    Root(&'a str),
    Key(&'a Field<'a>, &'a [u8]),
    Index(&'a Field<'a>, usize),
}

impl<'a> Field<'a> {
    pub fn table(value: &'a Value) -> Self {
        Self { value, place: Place::Root(""), in_file: false }
    }

    pub fn directive(value: &'a Value, place: &'a str) -> Self {
        Self { value, place: Place::Root(place), in_file: true }
    }

    pub fn problem(&self, message: impl Display) -> Problem {
        Problem::new(self, message)
    }

    pub fn misuse(&self, message: impl Display) -> Problem {
        let mut problem = self.problem(message);
        problem.misuse = true;
        problem
    }

    pub fn text(&self) -> Result<&'a [u8], Problem> {
        match self.value {
            Value::Text(text) => Ok(text),
            _ => Err(self.misuse("must be a string")),
        }
    }

    pub fn nonempty(&self) -> Result<&'a [u8], Problem> {
        Some(self.text()?)
            .filter(|text| !text.is_empty())
            .ok_or_else(|| self.problem("must not be empty"))
    }

    /// Reads text with a grammar, whose error says what was expected.
    pub fn parse<T>(&self, grammar: grammar::Grammar<T>) -> Result<T, Problem> {
        let text = self.text()?;
        grammar(text)
            .map_err(|expected| self.problem(format!("{} is not {expected}", quoted(text))))
    }

    pub fn duration(&self) -> Result<u32, Problem> {
        self.refuse_bare_number()?;
        self.parse(grammar::duration)
    }

    pub fn refuse_bare_number(&self) -> Result<(), Problem> {
        match self.value {
            Value::Number(n) => {
                Err(self.misuse(format!("needs a unit: write \"{n}ms\" or \"{n}s\"")))
            }
            _ => Ok(()),
        }
    }

    pub fn number<T>(&self, range: RangeInclusive<T>) -> Result<T, Problem>
    where
        T: TryFrom<u64> + PartialOrd + Display,
    {
        let number = match self.value {
            Value::Number(n) => Some(*n as u64).filter(|&whole| whole as f64 == *n),
            Value::Text(text) => grammar::decimal(text),
            _ => return Err(self.misuse("must be a number")),
        };
        number.and_then(|n| T::try_from(n).ok()).filter(|n| range.contains(n)).ok_or_else(|| {
            self.problem(format!(
                "must be a whole number from {} to {}",
                range.start(),
                range.end()
            ))
        })
    }

    pub fn flag(&self) -> Result<bool, Problem> {
        match self.value {
            Value::Bool(flag) => Ok(*flag),
            _ if self.in_file => self.choice(&[("on", true), ("off", false)]),
            _ => Err(self.misuse("must be true or false")),
        }
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Problem> {
        let text = self.text()?;
        choices.iter().find(|(name, _)| name.as_bytes() == text).map(|choice| choice.1).ok_or_else(
            || {
                let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
                self.problem(format!("{} is not one of: {}", quoted(text), names.join(", ")))
            },
        )
    }

    pub fn items(&'a self) -> Result<impl Iterator<Item = Field<'a>>, Problem> {
        let items = match self.value {
            Value::List(items) => &items[..],
            Value::Map(entries) if entries.is_empty() => &[],
            _ => return Err(self.misuse("must be a list")),
        };
        Ok(items.iter().enumerate().map(|(i, value)| self.child(value, Place::Index(self, i))))
    }

    pub fn entries(&'a self) -> Result<impl Iterator<Item = (&'a [u8], Field<'a>)>, Problem> {
        let entries = match self.value {
            Value::Map(entries) => &entries[..],
            Value::List(items) if items.is_empty() => &[],
            _ => return Err(self.misuse("must be a table with named fields")),
        };
        Ok(entries.iter().map(|(key, value)| (&key[..], self.child(value, Place::Key(self, key)))))
    }

    /// Refuses a record that has keys other than `known`.
    pub fn only(&'a self, known: &[&str]) -> Result<(), Problem> {
        match self.entries()?.find(|(key, _)| !known.iter().any(|known| known.as_bytes() == *key)) {
            None => Ok(()),
            Some((key, _)) => {
                let hint = match (instead::of_name(key), suggestion(key, known)) {
                    (Some(advice), _) => format!("; {advice}"),
                    (None, hint) if hint.is_empty() => {
                        format!("; the settings here are: {}", known.join(", "))
                    }
                    (None, hint) => hint,
                };
                Err(self.misuse(format!("unknown setting {}{hint}", quoted(key))))
            }
        }
    }

    pub fn get(&'a self, key: &str) -> Option<Field<'a>> {
        self.entries().ok()?.find(|(name, _)| *name == key.as_bytes()).map(|(_, field)| field)
    }

    pub fn require(&'a self, key: &str) -> Result<Field<'a>, Problem> {
        self.get(key).ok_or_else(|| self.misuse(format!("\"{key}\" is missing")))
    }

    /// Reads the optional member `key` with `read`.
    pub fn optional<T>(
        &'a self,
        key: &str,
        read: impl FnOnce(&Field) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        self.get(key).as_ref().map(read).transpose()
    }

    fn child(&self, value: &'a Value, place: Place<'a>) -> Self {
        Self { value, place, in_file: self.in_file }
    }
}

/// `zones.per_ip.rate` in a table; `file:3: ratelimitly_zone per_ip: rate` in a file.
impl Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.place {
            Place::Root("") => f.write_str("the table"),
            Place::Root(place) => f.write_str(place),
            Place::Key(Field { place: Place::Root(""), .. }, key) => key.escape_ascii().fmt(f),
            Place::Key(parent, key) if self.in_file => {
                write!(f, "{parent}: {}", key.escape_ascii())
            }
            Place::Key(parent, key) => write!(f, "{parent}.{}", key.escape_ascii()),
            Place::Index(parent, _) if self.in_file => parent.fmt(f),
            Place::Index(parent, index) => write!(f, "{parent}[{}]", index + 1),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a boolean, number, string or table")
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Bool(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Number(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::text(text.as_bytes()))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Value, E> {
        Ok(Value::text(bytes))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| seq.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key()? {
            let Value::Text(key) = key else {
                return Err(A::Error::custom(
                    "must have only names as keys, or be a list without holes",
                ));
            };
            entries.push((key.to_vec(), map.next_value()?));
        }
        // A Lua table has no order; sorting makes numbering and the first error repeatable.
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Value::Map(entries))
    }
}
