//! All that the command prints, a line at a time.
//!
//! Paths and configurations are other people's text. Their control characters are escaped, line
//! ends included, so that they can neither drive the terminal nor forge a line.

use std::fmt::Display;
use std::io::{self, Write};

use ratelimitly_common::redact;
use serde::Serialize;

/// Writes one line to standard output.
pub fn print(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escape(&line.to_string()))
}

/// Writes one line of JSON to standard output. What [`escape`] would change gets JSON's own escapes.
pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    let spell = |character| match is_unsafe(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.into(),
    };
    print(serde_json::to_string(value)?.chars().map(spell).collect::<String>())
}

/// Writes one line to standard error, with any key hidden. A log that nobody reads any more, or on
/// a full disk, is no reason to stop.
pub fn eprint(line: impl Display) {
    eprint_whole(redact(&line.to_string()));
}

/// The same for a line with a bucket's ID, which can look like part of a key.
pub fn eprint_whole(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape(&line.to_string()));
}

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_ascii_control() {
            escaped.extend((character as u8).escape_ascii().map(char::from));
        } else if is_unsafe(character) {
            escaped.extend(character.escape_unicode());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

fn is_unsafe(character: char) -> bool {
    // These end a line, or reverse the text after them.
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_control_characters_are_escaped() {
        assert_eq!(escape("\x1b[2J\x07\r\n\t\x7f"), r"\x1b[2J\x07\r\n\t\x7f");
        assert_eq!(escape("\u{9b}2J\u{202e}"), r"\u{9b}2J\u{202e}");
        let plain = r#"café/限 "a\x1b" 'b'"#;
        assert_eq!(escape(plain), plain);
    }
}
