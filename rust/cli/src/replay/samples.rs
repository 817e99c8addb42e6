//! Showing a line that did not parse. Nothing tells which part of it is a credential.

use std::sync::LazyLock;

use ratelimitly_config::quoted;
use regex::bytes::{Captures, Regex, RegexBuilder};

use super::log::{Log, Skipped};

/// What introduces a value, with that value; or else any word.
static PARTS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"(="?|": *"|(?i:bearer|basic) )[^&;"\s]+|(?:[\w+\x80-\xff]|\b-\b)+"#)
});
/// A word of a language, a number as short as those of a time or an address, or a name in JSON.
static PLAIN: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?:[A-Z]?[a-z]{1,11}|[A-Z]{1,7}|\+?\d{1,4}|[a-z]{1,11}(?:_[a-z]{1,11})+)$")
});

pub fn describe(log: &Log, Skipped { number, why, line }: &Skipped, show: bool) -> String {
    let line = if show { quoted(line) } else { quoted(&masked(line)) };
    format!("{}:{number}: {why}: {line}", log.name)
}

/// It keeps the shape of the text: its punctuation, and its plain words but for those that are values.
pub fn masked(text: &[u8]) -> Vec<u8> {
    let mask = |part: &Captures| match part.get(1) {
        None if PLAIN.is_match(&part[0]) => part[0].into(),
        before => [before.map_or(&b""[..], |it| it.as_bytes()), b"***"].concat(),
    };
    PARTS.replace_all(text, mask).into()
}

fn pattern(text: &str) -> Regex {
    RegexBuilder::new(text).unicode(false).build().expect("it is fixed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_values_are_masked_and_the_shape_is_left() {
        for (line, shown) in [
            (
                "1.2.3.4 - a1b2c3d4e5f6 [31/Jan/2027:23:59:00 +0000] \"GET",
                "1.2.3.4 - *** [31/Jan/2027:23:59:00 +0000] \"GET",
            ),
            (r#"{"x_api_key":"secret","n":1"#, r#"{"x_api_key":"***","n":1"#),
            ("wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", "***/***/***"),
            ("/reset/Zx81kQ0pLm3a?pin=1234&a=b", "/reset/***?pin=***&a=***"),
            ("Bearer open 123e4567-e89b-1234-abcd-426614174000", "Bearer *** ***"),
        ] {
            assert_eq!(str::from_utf8(&masked(line.as_bytes())), Ok(shown));
        }
    }
}
