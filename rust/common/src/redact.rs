//! Keeps keys out of messages.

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
