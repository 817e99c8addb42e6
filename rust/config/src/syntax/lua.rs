//! As much of Lua's syntax as it takes to find the end of a `*_by_lua_block`, and the calls in it.

use bstr::ByteSlice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// A name, a keyword or a number.
    Word(&'a [u8]),
    /// With its quotes or brackets.
    Text(&'a [u8]),
    Sign(u8),
}

/// The tokens of `code`, each with where it starts. They end early at a string or a comment that does not.
pub fn tokens(code: &[u8]) -> impl Iterator<Item = (usize, Token<'_>)> {
    let mut position = 0;
    std::iter::from_fn(move || {
        loop {
            let start = position;
            let (length, token) = next(&code[start..])?;
            position += length;
            if let Some(token) = token {
                return Some((start, token));
            }
        }
    })
}

/// The length of `code` through the `}` that matches a `{` just before it.
pub(super) fn block_length(code: &[u8]) -> Option<usize> {
    let mut depth = 1usize;
    tokens(code).find_map(|(start, token)| {
        match token {
            Token::Sign(b'{') => depth += 1,
            Token::Sign(b'}') => depth -= 1,
            _ => {}
        }
        (depth == 0).then_some(start + 1)
    })
}

/// Spells bytes as a string of Lua.
pub fn spell(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b' '..=b'~' if !b"\"\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03}"),
    };
    format!("\"{}\"", bytes.iter().map(escape).collect::<String>())
}

impl Token<'_> {
    /// The bytes of a string, unless it has an escape other than a number, a quote or a backslash.
    pub fn text(self) -> Option<Vec<u8>> {
        let Self::Text(spelled) = self else { return None };
        if let Some(level) = long_bracket_level(spelled) {
            return Some(spelled[level + 2..spelled.len() - level - 2].to_vec());
        }
        let (mut rest, mut bytes) = (&spelled[1..spelled.len() - 1], Vec::new());
        while let Some((plain, escape)) = rest.split_once_str("\\") {
            let digits = escape.iter().take(3).take_while(|byte| byte.is_ascii_digit()).count();
            bytes.extend(plain);
            bytes.push(match escape[0] {
                itself @ (b'"' | b'\'' | b'\\') => itself,
                _ => escape[..digits].to_str().ok()?.parse().ok()?,
            });
            rest = &escape[digits.max(1)..];
        }
        Some([&bytes, rest].concat())
    }
}

/// The length of what `code` starts with, and its token unless it is white space or a comment.
fn next(code: &[u8]) -> Option<(usize, Option<Token<'_>>)> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let text = |length| (length, Some(Token::Text(&code[..length])));
    Some(match code {
        [] => return None,
        [b'-', b'-', comment @ ..] => match long_bracket_level(comment) {
            Some(level) => (2 + long_bracket(comment, level)?, None),
            None => (code.find_byte(b'\n')?, None),
        },
        [quote @ (b'"' | b'\''), ..] => text(short_string(code, *quote)?),
        [byte, ..] if byte.is_ascii_whitespace() => (1, None),
        [byte, ..] if is_word(byte) => {
            let length = code.iter().take_while(|byte| is_word(byte)).count();
            (length, Some(Token::Word(&code[..length])))
        }
        [sign, ..] => match long_bracket_level(code) {
            Some(level) => text(long_bracket(code, level)?),
            None => (1, Some(Token::Sign(*sign))),
        },
    })
}

/// The number of `=` in the `[==[` that `code` starts with, if it does.
fn long_bracket_level(code: &[u8]) -> Option<usize> {
    let inner = code.strip_prefix(b"[")?;
    let level = inner.iter().take_while(|&&b| b == b'=').count();
    (inner.get(level) == Some(&b'[')).then_some(level)
}

fn long_bracket(code: &[u8], level: usize) -> Option<usize> {
    let closer = format!("]{}]", "=".repeat(level));
    Some(code.find(&closer)? + closer.len())
}

fn short_string(code: &[u8], quote: u8) -> Option<usize> {
    let mut position = 1;
    loop {
        match *code.get(position)? {
            b'\\' => position += 2,
            byte if byte == quote => return Some(position + 1),
            _ => position += 1,
        }
    }
}
