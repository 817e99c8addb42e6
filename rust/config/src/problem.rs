//! Errors and warnings: what was wrong and where, and never a key.

use std::fmt::Display;

use percent_encoding::{CONTROLS, percent_encode};
use ratelimitly_common::{Cause, redact};

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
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

impl From<Cause> for Problem {
    fn from(cause: Cause) -> Self {
        Self { text: cause.name().into(), misuse: false }
    }
}

/// Users' bytes for a message: quoted, escaped and cut short.
pub fn quoted(bytes: &[u8]) -> String {
    const SHOWN: usize = 80;
    // Redacted before the cut, which could otherwise leave a piece too short to recognise.
    let mut text = redact(&bytes.escape_ascii().to_string());
    if text.len() > SHOWN {
        text.replace_range(SHOWN.., "...");
    }
    format!("\"{text}\"")
}

/// A zone's or guard's name for a header or a variable, which may hold only printable ASCII.
pub fn printable(name: &[u8]) -> String {
    percent_encode(name, CONTROLS).to_string()
}

/// Ends a message about an unknown name with the nearest right one, if any is near.
pub fn suggestion<T: AsRef<[u8]>>(name: &[u8], known: impl IntoIterator<Item = T>) -> String {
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
