//! Whether a handler's code can end the handler with the request going on, as `ngx.exit(ngx.OK)` does.

use ratelimitly_config::syntax::lua::{self, Token, Token::*};

/// Libraries that are known to end no handler while the request goes on, with all that is below them.
#[rustfmt::skip]
const HARMLESS_MODULES: [&str; 16] = [
    "bit", "cjson", "ffi", "ngx", "string", "table", "resty.core", "resty.http", "resty.lock",
    "resty.lrucache", "resty.md5", "resty.memcached", "resty.mysql", "resty.redis", "resty.sha256",
    "resty.string",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Never,
    /// It runs code that cannot be seen from here.
    Perhaps,
    Yes,
}

pub fn exit_of(code: &[u8]) -> Exit {
    let tokens: Vec<_> = lua::tokens(code).map(|(_, token)| token).collect();
    let exits = (0..tokens.len()).map(|start| match &tokens[start..] {
        [Word(b"exit"), Sign(b'('), Word(b"ngx"), Sign(b'.'), Word(status), Sign(b')'), ..]
        | [Word(b"exit"), Sign(b'('), Word(status), Sign(b')'), ..] => exit_with(status),
        [Word(b"exit"), ..] => Exit::Perhaps,
        _ => Exit::Never,
    });
    exits.fold(unseen(&tokens), Exit::max)
}

/// Whether it may send the request on to another location.
pub fn may_redirect(code: &[u8]) -> bool {
    let tokens: Vec<_> = lua::tokens(code).map(|(_, token)| token).collect();
    tokens.iter().any(|token| matches!(token, Word(b"exec" | b"set_uri")))
        || unseen(&tokens) != Exit::Never
}

/// What may come of the code that it runs from elsewhere.
fn unseen(tokens: &[Token]) -> Exit {
    let loaded = (0..tokens.len()).map(|start| match &tokens[start..] {
        [Word(b"require"), Sign(b'('), module, ..] | [Word(b"require"), module, ..] => {
            loads(*module)
        }
        [Word(b"dofile" | b"loadfile" | b"loadstring" | b"load"), ..] => Exit::Perhaps,
        _ => Exit::Never,
    });
    loaded.fold(globals(tokens), Exit::max)
}

fn exit_with(status: &[u8]) -> Exit {
    match status {
        b"OK" | b"DECLINED" | b"0" => Exit::Yes,
        b"ERROR" | [b'1'..=b'9', ..] => Exit::Never,
        _ if status.starts_with(b"HTTP_") => Exit::Never,
        _ => Exit::Perhaps,
    }
}

fn loads(module: Token) -> Exit {
    let is_harmless = |name: Vec<u8>| {
        let mut rests =
            HARMLESS_MODULES.iter().filter_map(|start| name.strip_prefix(start.as_bytes()));
        rests.any(|rest| matches!(rest, [] | [b'.', ..]))
    };
    if module.text().is_some_and(is_harmless) { Exit::Never } else { Exit::Perhaps }
}

/// A call through a name that the code does not declare leads to code from elsewhere, such as `init_by_lua`.
fn globals(tokens: &[Token]) -> Exit {
    #[rustfmt::skip]
    const KNOWN: [&str; 28] = [
        "ngx", "string", "table", "math", "os", "io", "require", "assert", "error", "ipairs", "pairs",
        "next", "select", "tonumber", "tostring", "type", "unpack", "print",
        "and", "or", "not", "if", "elseif", "while", "until", "return", "in", "function",
    ];
    let is_declared = |name| {
        tokens.windows(2).any(|pair| {
            matches!(pair[0], Word(b"local" | b"function" | b"for")) && pair[1] == Word(name)
        })
    };
    let is_stranger = |start: usize| {
        let Word(name) = tokens[start] else { return false };
        let is_field = start > 0 && matches!(tokens[start - 1], Sign(b'.' | b':'));
        is_called(&tokens[start + 1..])
            && !is_field
            && !KNOWN.iter().any(|known| known.as_bytes() == name)
            && !is_declared(name)
    };
    if (0..tokens.len()).any(is_stranger) { Exit::Perhaps } else { Exit::Never }
}

/// Whether the name before `rest`, or a field of it, may be called.
fn is_called(mut rest: &[Token]) -> bool {
    while let [Sign(b'.' | b':'), Word(_), further @ ..] = rest {
        rest = further;
    }
    matches!(rest, [Sign(b'(' | b'{' | b'[') | Text(_), ..])
}
