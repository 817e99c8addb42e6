//! The Lua of a `*_by_lua`, `*_by_lua_block` or `*_by_lua_file` directive.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;
use ratelimitly_config::syntax::{Directive, Document, MAX_BYTES, read_text};

#[derive(Clone, Copy)]
pub enum Handler<'a> {
    Code(&'a [u8]),
    File(&'a [u8]),
}

/// A handler's code, and where it stands.
pub struct Code {
    pub text: Vec<u8>,
    file: String,
    first_line: usize,
}

impl<'a> Handler<'a> {
    pub fn of(document: &'a Document, directive: &'a Directive) -> Option<Self> {
        // `set_by_lua` has its variable first.
        let argument =
            || directive.arguments().get(usize::from(directive.name().starts_with(b"set_")));
        match directive.name().rsplit_once_str("_by_lua")?.1 {
            b"_block" => {
                let text = &document.files[directive.file].text;
                text.get(directive.head_end..directive.span.end - 1).map(Self::Code)
            }
            b"_file" => argument().map(|path| Self::File(path)),
            b"" => argument().map(|code| Self::Code(code)),
            _ => None,
        }
    }
}

impl Code {
    /// `None` if it is no handler, or its file cannot be read. A relative path needs nginx's `prefix`.
    pub fn of(document: &Document, directive: &Directive, prefix: Option<&Path>) -> Option<Self> {
        match Handler::of(document, directive)? {
            Handler::Code(code) => {
                let file = document.files[directive.file].path.display().to_string();
                Some(Self { text: code.to_vec(), file, first_line: directive.line })
            }
            Handler::File(path) => {
                let path = Path::new(OsStr::from_bytes(path));
                let path = if path.is_absolute() { path.into() } else { prefix?.join(path) };
                let text = read_text(&path, MAX_BYTES).ok()?.to_vec();
                Some(Self { text, file: path.display().to_string(), first_line: 1 })
            }
        }
    }

    /// `file:line` of a byte.
    pub fn place(&self, at: usize) -> String {
        format!("{}:{}", self.file, self.first_line + self.text[..at].find_iter("\n").count())
    }
}
