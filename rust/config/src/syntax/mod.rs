//! nginx's configuration syntax: a tree of directives, with includes followed.

mod entries;
mod includes;
mod lexer;
pub mod lua;
mod parser;

use std::fs::File;
use std::io::Read;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::problem::Problem;
pub use includes::expand;

/// Bytes in a file and all that it includes, counting a file each time it is included.
pub const MAX_BYTES: usize = 16 << 20;
/// Bytes in one word. nginx has the same limit.
pub const MAX_WORD: usize = 4096;
/// Words and variables in a file and all that it includes, outside Lua code and the entries of a
/// `map` and its like. It bounds memory: the shortest of them takes some 200 bytes.
pub const MAX_WORDS: usize = 500_000;
/// Blocks and includes inside each other.
pub const MAX_DEPTH: usize = 64;
/// Includes followed, counting a file each time it is included.
pub const MAX_INCLUDES: usize = 10_000;

pub struct Document {
    pub dialect: Dialect,
    pub directives: Vec<Directive>,
    /// The main file first, then one entry for each time a file is included.
    pub files: Vec<SourceFile>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Our directives and `scope` blocks alone.
    Directives,
    /// A whole `nginx.conf`, known by its `http` or `events` block.
    Nginx,
}

pub struct SourceFile {
    pub path: PathBuf,
    /// Without a byte-order mark.
    pub text: Zeroizing<Vec<u8>>,
}

pub struct Directive {
    /// The name, then the arguments. Never empty.
    pub words: Vec<Word>,
    pub body: Body,
    /// An index into [`Document::files`].
    pub file: usize,
    pub line: usize,
    /// From the first word through the `;` or the closing `}`.
    pub span: Range<usize>,
    /// Just past the `;` or the opening `{`.
    pub head_end: usize,
}

pub enum Body {
    None,
    Block(Vec<Directive>),
    /// A block that holds no directives: Lua code, or the entries of a `map` and its like.
    Opaque,
    /// An `include`, with the directives of its files in order.
    Included {
        files: Vec<usize>,
        directives: Vec<Directive>,
    },
}

/// One token, with its quotes removed and its escapes resolved.
pub struct Word {
    bytes: Zeroizing<Vec<u8>>,
    pub quoted: bool,
    /// In the file, quotes included.
    pub span: Range<usize>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let mut words = 0;
        let mut document = Self::parse_counting(path, read_text(path, MAX_BYTES)?, &mut words)?;
        includes::follow(&mut document, words)?;
        Ok(document)
    }

    /// Like [`Self::read`], for the file that `configure` names.
    pub fn read_directives(path: &Path) -> Result<Self, Problem> {
        match Self::read(path)? {
            document if document.dialect == Dialect::Directives => Ok(document),
            _ => Err(Problem::new(
                path.display(),
                "this is a whole nginx.conf; `ratelimitly translate` makes a directive file of it",
            )),
        }
    }

    /// Parses the text of one file, and leaves its includes unread.
    pub fn parse(path: &Path, text: Zeroizing<Vec<u8>>) -> Result<Self, Problem> {
        Self::parse_counting(path, text, &mut 0)
    }

    fn parse_counting(
        path: &Path,
        text: Zeroizing<Vec<u8>>,
        words: &mut usize,
    ) -> Result<Self, Problem> {
        let file = SourceFile { path: path.into(), text };
        let directives = parser::parse(&file, 0, 0, words)?;
        let whole =
            directives.iter().any(|directive| matches!(directive.name(), b"http" | b"events"));
        let dialect = if whole { Dialect::Nginx } else { Dialect::Directives };
        Ok(Self { dialect, directives, files: vec![file] })
    }

    /// `file:line`
    pub fn place(&self, directive: &Directive) -> String {
        format!("{}:{}", self.files[directive.file].path.display(), directive.line)
    }

    /// Where a relative path in `directive` starts: at its own file's folder, or in an
    /// `nginx.conf`, as nginx has it, at the main file's.
    pub fn folder(&self, directive: &Directive) -> &Path {
        let file = if self.dialect == Dialect::Nginx { 0 } else { directive.file };
        self.files[file].path.parent().unwrap_or(Path::new(""))
    }
}

impl Directive {
    pub fn name(&self) -> &[u8] {
        &self.words[0]
    }

    pub fn arguments(&self) -> &[Word] {
        &self.words[1..]
    }

    /// Whether its first argument is `value`, in any case, as nginx has it.
    pub fn says(&self, value: &str) -> bool {
        self.arguments().first().is_some_and(|word| word.eq_ignore_ascii_case(value.as_bytes()))
    }
}

impl Deref for Word {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The directives of one block, with each `include` replaced by what it brought in.
pub fn flatten(directives: &[Directive]) -> Box<dyn Iterator<Item = &Directive> + '_> {
    Box::new(directives.iter().flat_map(|directive| match &directive.body {
        Body::Included { directives, .. } => flatten(directives),
        _ => Box::new(std::iter::once(directive)),
    }))
}

/// Every directive at any depth, `include`s among them.
pub fn everything(directives: &[Directive]) -> Box<dyn Iterator<Item = &Directive> + '_> {
    Box::new(directives.iter().flat_map(|directive| {
        let inner = match &directive.body {
            Body::Block(inner) | Body::Included { directives: inner, .. } => &inner[..],
            _ => &[],
        };
        std::iter::once(directive).chain(everything(inner))
    }))
}

/// Reads a file of at most `limit` bytes and drops a UTF-8 byte-order mark.
pub fn read_text(path: &Path, limit: usize) -> Result<Zeroizing<Vec<u8>>, Problem> {
    let read = || {
        let file = File::open(path)?;
        // Sized up front: growing would leave copies of a key in freed memory.
        let size = usize::try_from(file.metadata()?.len()).map_or(limit, |size| size.min(limit));
        let mut text = Zeroizing::new(Vec::with_capacity(size + 1));
        file.take(limit as u64 + 1).read_to_end(&mut text).map(|_| text)
    };
    let problem = |message: String| Problem::new(path.display(), message);
    let mut text = read().map_err(|error| problem(format!("cannot be read: {error}")))?;
    match text[..] {
        _ if text.len() > limit => {
            return Err(problem(format!("is over the limit of {limit} bytes")));
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            return Err(problem("is UTF-16; save it as UTF-8".into()));
        }
        [0xef, 0xbb, 0xbf, ..] => drop(text.drain(..3)),
        _ => {}
    }
    // With bare CRs for line ends, the first comment would swallow the whole file.
    if !text.contains(&b'\n') {
        text.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    }
    Ok(text)
}
