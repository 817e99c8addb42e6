//! Splitting a line of a log into its fields.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use bstr::{BString, ByteSlice};
use indexmap::IndexSet;
use ratelimitly_config::syntax::{Body, Directive, Document, flatten};
use ratelimitly_config::{Template, Variables, quoted};
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

const COMBINED: &str = r#"$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent""#;
const TIME_LOCAL: usize = "28/Sep/1970:12:00:00 +0600".len();

#[derive(Clone)]
pub struct Format {
    /// What a message calls it.
    pub title: String,
    /// Those of its fields, without their `$`.
    pub names: Vec<String>,
    /// The text before each field, and after the last. `None` for JSON.
    texts: Option<Vec<BString>>,
}

/// Where each field is in a line. One that it lacks is empty.
pub type Fields = Vec<Range<usize>>;

impl Format {
    /// `text` is a name in `document`, the text of a format, or its whole directive.
    pub fn find(text: &str, document: &Document) -> Result<Self> {
        let title = quoted(text.as_bytes());
        let written = match text.trim() {
            "combined" => return Ok(Self::combined()),
            text if text.starts_with("log_format") || text.starts_with('\'') => {
                let head = if text.starts_with('\'') { "log_format given " } else { "" };
                let directive = format!("{head}{};", text.trim_end_matches(';')).into_bytes();
                text_of(&Document::parse(Path::new("its text"), directive.into())?.directives[0])
            }
            name if !name.contains('$') => {
                let http = flatten(&document.directives).filter_map(|it| match &it.body {
                    Body::Block(inner) if it.name() == b"http" => Some(flatten(inner)),
                    _ => None,
                });
                let is_it = |it: &&Directive| {
                    it.name() == b"log_format"
                        && it.arguments().first().is_some_and(|first| **first == *name.as_bytes())
                };
                let missing =
                    format!("{title} has no variable, and FILE has no log_format of that name");
                text_of(http.flatten().find(is_it).context(missing)?)
            }
            _ => text.into(),
        };
        Self::parse(title, &written)
    }

    /// JSON if most of these lines start as an object does, with all their keys; or else `combined`.
    pub fn guess<'a>(lines: impl Iterator<Item = &'a [u8]>) -> Self {
        let (objects, others): (Vec<_>, Vec<_>) = lines.partition(|line| line.starts_with(b"{"));
        let mut names = IndexSet::new();
        for line in &objects {
            let _ = members(&line.to_str_lossy(), |key, _| _ = names.insert(key.to_lowercase()));
        }
        match objects.len() > others.len() {
            true => Self { title: "JSON lines".into(), names: Vec::from_iter(names), texts: None },
            false => Self::combined(),
        }
    }

    /// Finds the `fields` of a line that ends where the format does, or has more after it. Otherwise
    /// it says where it stopped.
    pub fn split(&self, line: &mut Vec<u8>, fields: &mut Fields) -> Result<(), String> {
        let Some(texts) = &self.texts else { return self.split_json(line, fields) };
        if !line.starts_with(&texts[0]) {
            return Err(format!("it does not start with {}", quoted(&texts[0])));
        }
        let mut start = texts[0].len();
        fields.clear();
        for (name, text) in self.names.iter().zip(&texts[1..]) {
            let length = field_length(name, &line[start..], text).ok_or_else(|| {
                format!("no {} follows ${name}, which starts at column {}", quoted(text), start + 1)
            })?;
            fields.push(start..start + length);
            start += length + text.len();
        }
        Ok(())
    }

    fn split_json(&self, line: &mut Vec<u8>, fields: &mut Fields) -> Result<(), String> {
        // nginx writes a client's bytes as they came.
        if let Cow::Owned(text) = line.to_str_lossy() {
            *line = text.into();
        }
        let text = line.to_str().unwrap_or_default();
        fields.clear();
        fields.resize(self.names.len(), 0..0);
        members(text, |key, value| {
            if let Some(index) = self.names.iter().position(|name| name.eq_ignore_ascii_case(key)) {
                let start = value.as_ptr().addr() - text.as_ptr().addr();
                fields[index] = start..start + value.len();
            }
        })
        .map_err(|error| format!("it stops being a JSON object at column {}", error.column()))
    }

    fn combined() -> Self {
        Self::parse("combined".into(), COMBINED.as_bytes()).expect("it is nginx's own")
    }

    fn parse(title: String, written: &[u8]) -> Result<Self> {
        let (mut variables, mut plain) = (IndexSet::new(), Vec::new());
        let template =
            Template::parse(written, &mut variables).map_err(|why| anyhow!("it {why}"))?;
        let (mut names, mut texts) = (Vec::<String>::new(), Vec::new());
        template.append(&mut Nothing, &mut plain, |slot, text, _| match names.last_mut() {
            // Nothing tells where one of two neighbours ends, so they are one field of no use.
            Some(last) if text.is_empty() => *last += &variables[slot].to_string(),
            _ => {
                names.push(variables[slot].to_string()[1..].into());
                texts.push(std::mem::take(text).into());
            }
        });
        ensure!(!names.is_empty(), "it has no variable");
        texts.push(plain.into());
        Ok(Self { title, names, texts: Some(texts) })
    }
}

struct Nothing;

impl Variables for Nothing {
    fn append(&mut self, _: usize, _: &mut Vec<u8>) {}
}

/// Appends a field's value. It undoes both kinds of nginx's escapes, and takes `-` for nothing.
pub fn unescape(mut field: &[u8], out: &mut Vec<u8>) {
    if field == b"-" {
        return;
    }
    while let Some((plain, rest)) = field.split_once_str("\\") {
        out.extend(plain);
        let number = |digits| u32::from_str_radix(rest.get(1..=digits)?.to_str().ok()?, 16).ok();
        let (byte, length) = match (rest.first(), number(2), number(4).and_then(char::from_u32)) {
            (Some(b'x'), Some(byte), _) => (byte as u8, 3),
            (Some(b'u'), _, Some(character)) => {
                out.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
                field = &rest[5..];
                continue;
            }
            (Some(&letter), ..) => match br#""\/bfnrt"#.find_byte(letter) {
                Some(index) => (b"\"\\/\x08\x0c\n\r\t"[index], 1),
                None => (b'\\', 0),
            },
            (None, ..) => (b'\\', 0),
        };
        out.push(byte);
        field = &rest[length..];
    }
    out.extend(field);
}

/// Of the field at the start of `rest`, which `text` follows. The last may have no text, and takes all.
fn field_length(name: &str, rest: &[u8], text: &[u8]) -> Option<usize> {
    let Some(&first) = text.first() else { return Some(rest.len()) };
    let mut at = match name {
        "time_local" => TIME_LOCAL,
        "request" if first == b' ' => rest.find(" HTTP/").map_or(0, |space| space + 1),
        _ => 0,
    };
    loop {
        at += rest.get(at..)?.find_byte(first)?;
        let (before, after) = rest.split_at(at);
        let is_escaped =
            first == b'"' && before.iter().rev().take_while(|&&it| it == b'\\').count() % 2 == 1;
        // As in `0.012, 0.034 : 0.056`.
        let is_in_list = first == b' '
            && (name.starts_with("upstream_") || name.ends_with("forwarded_for"))
            && (before.ends_with(b",") || before.ends_with(b" :") || after.starts_with(b" : "));
        if after.starts_with(text) && !is_escaped && !is_in_list {
            return Some(at);
        }
        at += 1;
    }
}

fn text_of(log_format: &Directive) -> Vec<u8> {
    let parts = log_format.arguments().iter().skip(1).skip_while(|it| it.starts_with(b"escape="));
    parts.flat_map(|part| part.iter().copied()).collect()
}

/// Gives `visit` each key of a JSON object, with its value as that is written.
fn members<'a>(text: &'a str, visit: impl FnMut(&str, &'a str)) -> serde_json::Result<()> {
    struct Members<F>(F);

    impl<'a, F: FnMut(&str, &'a str)> Visitor<'a> for Members<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
            while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
                self.0(unquoted(key), unquoted(value));
            }
            Ok(())
        }
    }

    serde_json::Deserializer::from_str(text).deserialize_map(Members(visit))
}

fn unquoted(value: &RawValue) -> &str {
    let text = value.get();
    match text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) => inner,
        None if text == "null" => &text[..0],
        None => text,
    }
}
