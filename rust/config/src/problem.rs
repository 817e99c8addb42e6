//! Errors and warnings: what was wrong and where, and never a key.

use std::fmt::Display;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Problem {
    text: String,
    /// The shape is wrong (a type, an unknown or missing name) rather than a value.
    pub misuse: bool,
}

impl Problem {
    pub fn new(place: impl Display, message: impl Display) -> Self {
        Self { text: redact(&format!("{place}: {message}")), misuse: false }
    }
}

/// Hides whatever could be a key or part of one.
///
/// A slip such as a missing `;` can put a key wherever a message quotes its input, and the key
/// may itself be mistyped or broken in two, so this goes by looks.
pub fn redact(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(start) = rest.find(|c: char| c.is_ascii_alphanumeric()) {
        out += &rest[..start];
        rest = &rest[start..];
        let mut end = rest.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(rest.len());
        let word = rest[..end].to_ascii_lowercase();
        let after_rl =
            out.as_bytes().last_chunk::<3>().is_some_and(|end| end.eq_ignore_ascii_case(b"rl-"));
        let prefixed = after_rl && (word.starts_with("aes1") || word.starts_with("cookie1"));
        if prefixed {
            // A stray character does not end the key: the quotation or the place around it does.
            let closes = |&at: &usize| {
                matches!(rest.as_bytes()[at..], [b'"' | b'\'' | b'\n', ..] | [b':', b' ', ..])
                    && rest.as_bytes()[at - 1] != b'\\'
            };
            end = (end..rest.len()).find(closes).unwrap_or(rest.len());
        }
        out += if prefixed || looks_random(&word) { "<hidden>" } else { &rest[..end] };
        rest = &rest[end..];
    }
    out + rest
}

/// Whether a word in lower case is more like a piece of a key than like a name or a number.
fn looks_random(word: &str) -> bool {
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    let mixed = digits > 0 && word.len() - digits > 2;
    let bech32 = !word.contains(['1', 'b', 'i', 'o']);
    match word.len() {
        // A key's last 12 characters hold its quotas and checksum, and nothing of its secret.
        0..13 => false,
        13..24 => mixed && bech32,
        24..33 => bech32,
        _ => mixed || bech32,
    }
}

/// Users' bytes for a message: quoted, escaped and cut short.
pub(crate) fn quoted(bytes: &[u8]) -> String {
    const SHOWN: usize = 80;
    // Redacted before the cut, which could otherwise leave a piece too short to recognise.
    let mut text = redact(&bytes.escape_ascii().to_string());
    if text.len() > SHOWN {
        text.replace_range(SHOWN.., "...");
    }
    format!("\"{text}\"")
}

/// Ends a message about an unknown name with the nearest right one, if any is near.
pub(crate) fn suggestion<T: AsRef<[u8]>>(
    name: &[u8],
    known: impl IntoIterator<Item = T>,
) -> String {
    let text = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(64)]).into_owned();
    let name = text(name);
    known
        .into_iter()
        .map(|known| (strsim::jaro_winkler(&name, &text(known.as_ref())), known))
        .filter(|(similarity, _)| *similarity > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or_else(String::new, |(_, known)| {
            format!("; did you mean {}?", quoted(known.as_ref()))
        })
}
