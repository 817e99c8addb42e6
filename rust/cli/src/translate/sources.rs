//! The input's files, the includes between them, and the edits to make in their copies.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bstr::ByteSlice;
use ratelimitly_config::syntax::{
    Body, Directive, Document, MAX_DEPTH, MAX_INCLUDES, everything, expand,
};
use regex::bytes::Regex;
use zeroize::Zeroizing;

pub type Text = Zeroizing<Vec<u8>>;
pub type Edit = (Range<usize>, Vec<u8>);

pub struct Sources {
    /// The files of the document, under the same indices, and then those that data blocks include.
    pub files: Vec<Source>,
    replacements: Vec<(Regex, String)>,
}

pub struct Source {
    pub path: PathBuf,
    pub text: Text,
    pub includes: Vec<Include>,
    edits: Vec<Edit>,
    /// As its first line ends.
    newline: &'static [u8],
}

pub struct Include {
    pub pattern: Vec<u8>,
    /// Of the pattern, with its quotes.
    pub span: Range<usize>,
    pub files: Vec<usize>,
}

impl Sources {
    pub fn read(document: &Document) -> Result<Self> {
        let files = document.files.iter().map(|file| Source::new(&file.path, file.text.clone()));
        let mut sources = Self { files: files.collect(), replacements: Vec::new() };
        for directive in everything(&document.directives) {
            match (&directive.body, directive.arguments()) {
                (Body::Included { files, .. }, [pattern]) => {
                    let (span, files) = (pattern.span.clone(), files.clone());
                    sources.files[directive.file].includes.push(Include {
                        pattern: pattern.to_vec(),
                        span,
                        files,
                    });
                }
                (Body::Opaque, _) if matches!(directive.name(), b"map" | b"geo" | b"types") => {
                    let entries = directive.head_end..directive.span.end - 1;
                    sources.follow_data(document.folder(directive), directive.file, entries, 0)?;
                }
                _ => {}
            }
        }
        Ok(sources)
    }

    /// Takes a directive out, and its line too if nothing else is on it.
    pub fn remove(&mut self, directive: &Directive) {
        let source = &mut self.files[directive.file];
        let Range { start, end } = directive.span;
        let line = source.line_start(start).zip(source.line_end(end));
        let spaces = source.text[end..].iter().take_while(|byte| b" \t".contains(byte)).count();
        source
            .edits
            .push((line.map_or(start..end + spaces, |(start, end)| start..end), Vec::new()));
    }

    /// Puts other text in place of some of a file's.
    pub fn replace(&mut self, file: usize, span: Range<usize>, text: &[u8]) {
        let source = &mut self.files[file];
        source.edits.push((span, text.lines().collect::<Vec<_>>().join(source.newline)));
    }

    /// Replaces what `pattern` matches in every file, and in the edits' text too.
    pub fn replace_everywhere(&mut self, pattern: Regex, replacement: String) {
        self.replacements.push((pattern, replacement));
    }

    /// Makes `line` the first thing in a block of directives or of Lua.
    pub fn prepend(&mut self, block: &Directive, line: &[u8]) {
        let source = &mut self.files[block.file];
        let line = &line.lines().collect::<Vec<_>>().join(source.newline);
        let rest = &source.text[block.head_end..];
        let mut words = rest.iter().skip_while(|&&byte| is_space(byte));
        let next_line = match words.next() {
            Some(b'#') if matches!(block.body, Body::Block(_)) => {
                rest.find_byte(b'\n').map(|length| block.head_end + length + 1)
            }
            _ => source.line_end(block.head_end),
        };
        let (at, text) = match next_line {
            Some(at) => (at, source.whole_line(block, line)),
            None => (block.head_end, [b" ", &line[..]].concat()),
        };
        source.edits.push((at..at, text));
    }

    /// Makes `lines` the last things in a block.
    pub fn append(&mut self, block: &Directive, lines: &[String]) {
        let source = &mut self.files[block.file];
        let brace = block.span.end - 1;
        let at = source.line_start(brace).unwrap_or(brace);
        let mut text = source.newline.to_vec();
        text.extend(lines.iter().flat_map(|line| source.whole_line(block, line.as_bytes())));
        source.edits.push((at..at, text));
    }

    /// A file's text with its edits made, and `more` too.
    pub fn edited(&self, file: usize, more: &[Edit]) -> Text {
        let source = &self.files[file];
        let mut edits: Vec<_> = source.edits.iter().chain(more).collect();
        edits.sort_by_key(|(span, _)| (span.start, span.end));
        let (mut text, mut done) = (Text::default(), 0);
        for (span, replacement) in edits {
            text.extend(source.text[done..span.start].iter().chain(replacement));
            done = span.end;
        }
        text.extend(&source.text[done..]);
        self.replacements.iter().fold(text, |text, (pattern, replacement)| {
            pattern.replace_all(&text, replacement.as_bytes()).into_owned().into()
        })
    }

    /// Follows the includes among the `entries` of a `map` or its like, which the tree leaves out.
    fn follow_data(
        &mut self,
        folder: &Path,
        file: usize,
        entries: Range<usize>,
        depth: usize,
    ) -> Result<()> {
        let source = &self.files[file];
        let text = &source.text[entries.clone()];
        // A table of addresses may have more entries than a document may have words.
        if !text.windows(b"include".len()).any(|word| word == b"include") {
            return Ok(());
        }
        let parsed = Document::parse(&source.path, text.to_vec().into())?;
        for entry in &parsed.directives {
            let (b"include", [pattern]) = (entry.name(), entry.arguments()) else { continue };
            let span = entries.start + pattern.span.start..entries.start + pattern.span.end;
            let place = format!("{}: include", self.files[file].place(span.start));
            let mut files = Vec::new();
            for path in expand(folder, pattern).map_err(|why| anyhow!("{place}: {why}"))? {
                let within_limits = depth < MAX_DEPTH && self.files.len() < 2 * MAX_INCLUDES;
                ensure!(within_limits, "{place}: too many includes; does a file include itself?");
                let text = std::fs::read(&path)
                    .with_context(|| format!("{place}: {} cannot be read", path.display()))?;
                let (index, whole) = (self.files.len(), 0..text.len());
                self.files.push(Source::new(&path, text.into()));
                self.follow_data(folder, index, whole, depth + 1)?;
                files.push(index);
            }
            self.files[file].includes.push(Include { pattern: pattern.to_vec(), span, files });
        }
        Ok(())
    }
}

impl Source {
    /// `file:line` of a byte.
    pub fn place(&self, at: usize) -> String {
        format!("{}:{}", self.path.display(), 1 + self.text[..at].find_iter("\n").count())
    }

    fn new(path: &Path, text: Text) -> Self {
        let is_crlf =
            text.lines_with_terminator().next().is_some_and(|line| line.ends_with(b"\r\n"));
        let newline: &[u8] = if is_crlf { b"\r\n" } else { b"\n" };
        Self { path: path.into(), newline, text, includes: Vec::new(), edits: Vec::new() }
    }

    /// `line`, indented like the contents of `block`.
    fn whole_line(&self, block: &Directive, line: &[u8]) -> Vec<u8> {
        let contents =
            self.text[block.head_end..block.span.end].lines().skip(1).find(|line| !is_blank(line));
        let indent = contents.unwrap_or_default().iter().take_while(|byte| b" \t".contains(byte));
        indent.chain(line).chain(self.newline).copied().collect()
    }

    /// The start of the line, if only white space comes before `at` on it.
    fn line_start(&self, at: usize) -> Option<usize> {
        match self.text[..at].iter().rposition(|&byte| !is_space(byte)) {
            Some(last) => (self.text[last] == b'\n').then_some(last + 1),
            None => Some(0),
        }
    }

    /// Just past the line's end, if only white space follows `at` on it.
    fn line_end(&self, at: usize) -> Option<usize> {
        match self.text[at..].iter().position(|&byte| !is_space(byte)) {
            Some(length) => (self.text[at + length] == b'\n').then_some(at + length + 1),
            None => Some(self.text.len()),
        }
    }
}

fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() && byte != b'\n'
}

fn is_blank(text: &[u8]) -> bool {
    text.trim_ascii().is_empty()
}
