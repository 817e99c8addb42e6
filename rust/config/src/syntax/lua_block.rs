//! Finds the end of a `*_by_lua_block`, whose strings and comments may hold braces.

use bstr::ByteSlice;

/// The length of `code` through the `}` that matches a `{` just before it.
pub(super) fn length(code: &[u8]) -> Option<usize> {
    let (mut position, mut depth) = (0, 1usize);
    while depth > 0 {
        let rest = code.get(position..)?;
        match rest.first()? {
            b'{' => depth += 1,
            b'}' => depth -= 1,
            _ => {}
        }
        position += match rest {
            [b'-', b'-', comment @ ..] => match long_bracket_level(comment) {
                Some(level) => 2 + long_bracket(comment, level)?,
                None => rest.find_byte(b'\n')?,
            },
            [quote @ (b'"' | b'\''), ..] => short_string(rest, *quote)?,
            _ => long_bracket_level(rest).map_or(Some(1), |level| long_bracket(rest, level))?,
        };
    }
    Some(position)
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
