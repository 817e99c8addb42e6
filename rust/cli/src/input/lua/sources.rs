//! The code of each handler, and of the modules and files that it loads by a literal name.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use ratelimitly_config::syntax::lua::{self, Token::*};
use ratelimitly_config::syntax::{Directive, Document, MAX_BYTES, everything, read_text};

use super::tokens::{Tokens, arguments, first_text, required};
use crate::handler::Code;

/// Modules that never call this project for their user, with all that is below them.
#[rustfmt::skip]
const LIBRARIES: [&str; 15] = [
    "bit", "coroutine", "debug", "ffi", "io", "jit", "math", "os", "package", "string", "table",
    "cjson", "ngx", "prometheus", "resty",
];

pub struct Sources<'a> {
    pub all: Vec<Source>,
    /// Each handler that could be read, with its index in `all`.
    pub handlers: Vec<(&'a Directive, usize)>,
    loaded: HashMap<Load, Option<usize>>,
}

pub enum Source {
    Handler(Code),
    File(PathBuf, Vec<u8>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Load {
    Module(Vec<u8>),
    File(Vec<u8>),
}

impl<'a> Sources<'a> {
    pub fn read(document: &'a Document, prefix: &Path) -> Self {
        let mut sources = Self { all: Vec::new(), handlers: Vec::new(), loaded: HashMap::new() };
        let mut patterns = Vec::new();
        for directive in everything(&document.directives) {
            if let Some(code) = Code::of(document, directive, Some(prefix)) {
                sources.handlers.push((directive, sources.all.len()));
                sources.all.push(Source::Handler(code));
            } else if let (b"lua_package_path", [path]) = (directive.name(), directive.arguments())
            {
                patterns.extend(path.split_str(";").filter(|pattern| !pattern.is_empty()));
            }
        }
        let mut next = 0;
        while let Some(source) = sources.all.get(next) {
            let tokens: Vec<_> = lua::tokens(source.text()).map(|(_, token)| token).collect();
            let loads: Vec<_> =
                (0..tokens.len()).filter_map(|at| Load::at(&tokens[at..])).collect();
            for load in loads {
                sources.loaded.entry(load).or_insert_with_key(|load| {
                    let read = |path: PathBuf| {
                        let text = read_text(&path, MAX_BYTES).ok()?.to_vec();
                        Some(Source::File(path, text))
                    };
                    sources.all.push(load.paths(&patterns, prefix).into_iter().find_map(read)?);
                    Some(sources.all.len() - 1)
                });
            }
            next += 1;
        }
        sources
    }

    /// Its index in `all`, if it was found.
    pub fn find(&self, load: &Load) -> Option<usize> {
        *self.loaded.get(load)?
    }
}

impl Source {
    pub fn text(&self) -> &[u8] {
        match self {
            Self::Handler(code) => &code.text,
            Self::File(_, text) => text,
        }
    }

    /// `file:line` of a byte.
    pub fn place(&self, at: usize) -> String {
        match self {
            Self::Handler(code) => code.place(at),
            Self::File(path, text) => {
                format!("{}:{}", path.display(), 1 + text[..at].find_iter("\n").count())
            }
        }
    }
}

impl Load {
    /// What the call at the start of `tokens` loads, unless that is one of this project's modules.
    pub fn at(tokens: Tokens) -> Option<Self> {
        if let [Word(b"dofile" | b"loadfile"), rest @ ..] = tokens {
            return first_text(arguments(rest)?.0).map(Self::File);
        }
        match required(tokens)? {
            (name, rest) if name == b"resty.ratelimitly.file" => {
                first_text(arguments(rest)?.0).map(Self::File)
            }
            (name, _) if name.contains_str("ratelimitly") && is_library(&name) => None,
            (name, _) => Some(Self::Module(name)),
        }
    }

    /// Its name, unless it is a library.
    pub fn users_own(&self) -> Option<&[u8]> {
        match self {
            Self::Module(name) if is_library(name) => None,
            Self::Module(name) | Self::File(name) => Some(name),
        }
    }

    /// Where it may be. `patterns` are those of `lua_package_path`.
    fn paths(&self, patterns: &[&[u8]], prefix: &Path) -> Vec<PathBuf> {
        let path = |bytes: &[u8]| prefix.join(OsStr::from_bytes(bytes));
        match self {
            Self::File(name) => vec![path(name)],
            Self::Module(name) => {
                let fill = |pattern: &&[u8]| {
                    let starts = ["$prefix", "${prefix}"].map(str::as_bytes);
                    let below = starts.iter().find_map(|start| pattern.strip_prefix(*start));
                    let below = below.map(|rest| rest.trim_start_with(|each| each == '/'));
                    path(&below.unwrap_or(pattern).replace("?", name.replace(".", "/")))
                };
                patterns.iter().map(fill).collect()
            }
        }
    }
}

fn is_library(module: &[u8]) -> bool {
    LIBRARIES.iter().any(|name| module.split_str(".").next() == Some(name.as_bytes()))
}
