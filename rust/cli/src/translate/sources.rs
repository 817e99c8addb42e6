//! The input's files, the includes between them, and the edits to make in their copies.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use bstr::ByteSlice;
use ratelimitly_config::syntax::{
    Body, Directive, Document, MAX_DEPTH, MAX_INCLUDES, everything, expand,
};
use regex::bytes::Regex;
use zeroize::Zeroizing;

pub type Text = Zeroizing<Vec<u8>>;
pub type Edit = (Range<usize>, Vec<u8>);

/// The files of the document, under the same indices, and then those that data blocks include.
pub struct Sources(pub Vec<Source>);

pub struct Source {
    pub path: PathBuf,
    pub text: Text,
    pub includes: Vec<Include>,
    edits: Vec<Edit>,
    /// The uses of a variable, and what they are to become.
    renaming: Option<(Rc<Regex>, String)>,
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
        let mut sources = Self(files.collect());
        for directive in everything(&document.directives) {
            match (&directive.body, directive.arguments()) {
                (Body::Included { files, .. }, [pattern]) => {
                    let (span, files) = (pattern.span.clone(), files.clone());
                    sources.0[directive.file].includes.push(Include {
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
        let source = &mut self.0[directive.file];
        let Range { start, end } = directive.span;
        let line = source.line_start(start)..source.line_end(end);
        let alone =
            is_blank(&source.text[line.start..start]) && is_blank(&source.text[end..line.end]);
        let spaces = source.text[end..].iter().take_while(|byte| b" \t".contains(byte)).count();
        source.edits.push((if alone { line } else { start..end + spaces }, Vec::new()));
    }

    /// Puts other text in place of some of a file's.
    pub fn replace(&mut self, file: usize, span: Range<usize>, text: &[u8]) {
        let source = &mut self.0[file];
        source.edits.push((span, text.lines().collect::<Vec<_>>().join(source.newline())));
    }

    /// Renames a variable wherever nginx or Lua reads it, in the edits' text too.
    pub fn rename_variable(&mut self, old: &str, new: &str) {
        let pattern = format!(r#"(?i-u)(\$\{{?|\bvar\.|\bvar\[["']){old}\b"#);
        let uses = Rc::new(Regex::new(&pattern).expect("a variable's name is a plain word"));
        for source in &mut self.0 {
            source.renaming = Some((uses.clone(), format!("${{1}}{new}")));
        }
    }

    /// Makes `line` the first thing in a block of directives or of Lua.
    pub fn prepend(&mut self, block: &Directive, line: &[u8]) {
        let source = &mut self.0[block.file];
        let line = &line.lines().collect::<Vec<_>>().join(source.newline());
        let next_line = source.line_end(block.head_end);
        let rest = source.text[block.head_end..next_line].trim_ascii();
        let comment = rest.starts_with(b"#") && matches!(block.body, Body::Block(_));
        let (at, text) = match rest.is_empty() || comment {
            true => (next_line, source.whole_line(block, line)),
            false => (block.head_end, [b" ", &line[..]].concat()),
        };
        source.edits.push((at..at, text));
    }

    /// Makes `lines` the last things in a block.
    pub fn append(&mut self, block: &Directive, lines: &[String]) {
        let source = &mut self.0[block.file];
        let brace = block.span.end - 1;
        let line_start = source.line_start(brace);
        let at = if is_blank(&source.text[line_start..brace]) { line_start } else { brace };
        let mut text = source.newline().to_vec();
        text.extend(lines.iter().flat_map(|line| source.whole_line(block, line.as_bytes())));
        source.edits.push((at..at, text));
    }

    /// Follows the includes among the `entries` of a `map` or its like, which the tree leaves out.
    fn follow_data(
        &mut self,
        folder: &Path,
        file: usize,
        entries: Range<usize>,
        depth: usize,
    ) -> Result<()> {
        let source = &self.0[file];
        let text = &source.text[entries.clone()];
        // A table of addresses may have more entries than a document may have words.
        if !text.windows(b"include".len()).any(|word| word == b"include") {
            return Ok(());
        }
        let parsed = Document::parse(&source.path, text.to_vec().into())?;
        for entry in &parsed.directives {
            let (b"include", [pattern]) = (entry.name(), entry.arguments()) else { continue };
            let span = entries.start + pattern.span.start..entries.start + pattern.span.end;
            let place = format!("{}: include", self.0[file].place(span.start));
            let mut files = Vec::new();
            for path in expand(folder, pattern).map_err(|why| anyhow!("{place}: {why}"))? {
                let within_limits = depth < MAX_DEPTH && self.0.len() < 2 * MAX_INCLUDES;
                ensure!(within_limits, "{place}: too many includes; does a file include itself?");
                let text = std::fs::read(&path)
                    .with_context(|| format!("{place}: {} cannot be read", path.display()))?;
                let (index, whole) = (self.0.len(), 0..text.len());
                self.0.push(Source::new(&path, text.into()));
                self.follow_data(folder, index, whole, depth + 1)?;
                files.push(index);
            }
            self.0[file].includes.push(Include { pattern: pattern.to_vec(), span, files });
        }
        Ok(())
    }
}

impl Source {
    /// `file:line` of a byte.
    pub fn place(&self, at: usize) -> String {
        format!("{}:{}", self.path.display(), 1 + self.text[..at].find_iter("\n").count())
    }

    /// The text with its edits made, and `more` too.
    pub fn edited(&self, more: &[Edit]) -> Text {
        let mut edits: Vec<_> = self.edits.iter().chain(more).collect();
        edits.sort_by_key(|(span, _)| (span.start, span.end));
        let (mut text, mut done) = (Text::default(), 0);
        for (span, replacement) in edits {
            text.extend(self.text[done..span.start].iter().chain(replacement));
            done = span.end;
        }
        text.extend(&self.text[done..]);
        match &self.renaming {
            Some((uses, new)) => uses.replace_all(&text, new.as_bytes()).into_owned().into(),
            None => text,
        }
    }

    fn new(path: &Path, text: Text) -> Self {
        Self { path: path.into(), text, includes: Vec::new(), edits: Vec::new(), renaming: None }
    }

    /// `line`, indented like the contents of `block`.
    fn whole_line(&self, block: &Directive, line: &[u8]) -> Vec<u8> {
        let contents =
            self.text[block.head_end..block.span.end].lines().skip(1).find(|line| !is_blank(line));
        let indent = contents.unwrap_or_default().iter().take_while(|byte| b" \t".contains(byte));
        indent.chain(line).chain(self.newline()).copied().collect()
    }

    fn newline(&self) -> &'static [u8] {
        if self.text[..self.line_end(0)].ends_with(b"\r\n") { b"\r\n" } else { b"\n" }
    }

    fn line_start(&self, at: usize) -> usize {
        self.text[..at].rfind_byte(b'\n').map_or(0, |newline| newline + 1)
    }

    /// Just past the line's end.
    fn line_end(&self, at: usize) -> usize {
        self.text[at..].find_byte(b'\n').map_or(self.text.len(), |length| at + length + 1)
    }
}

fn is_blank(text: &[u8]) -> bool {
    text.trim_ascii().is_empty()
}
