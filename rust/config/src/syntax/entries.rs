//! The entries of a `map` and its like. There may be millions, so the tree does not keep them.

use std::collections::HashSet;

use super::lexer::{Lexer, Token};
use super::{Directive, Document, MAX_BYTES, Word, expand, read_text};

impl Document {
    /// Shows `visit` the words of each entry of `block`, and of the files that it includes. One that
    /// cannot be read is passed over: it may hold secrets, and be for nginx's master alone.
    pub fn visit_entries(&self, block: &Directive, mut visit: impl FnMut(&[Word])) {
        let own = &self.files[block.file].text[block.head_end..block.span.end];
        let (mut patterns, mut seen) = (scan(own, &mut visit), HashSet::new());
        while let Some(pattern) = patterns.pop() {
            for path in expand(self.folder(block), &pattern).unwrap_or_default() {
                if seen.insert(path.clone())
                    && let Ok(text) = read_text(&path, MAX_BYTES)
                {
                    patterns.extend(scan(&text, &mut visit));
                }
            }
        }
    }
}

/// Returns the patterns of the includes.
fn scan(text: &[u8], visit: &mut impl FnMut(&[Word])) -> Vec<Word> {
    let (mut lexer, mut words, mut patterns) = (Lexer::new(text), Vec::<Word>::new(), Vec::new());
    loop {
        match lexer.next() {
            Ok(Token::Word(word)) => words.push(word),
            Ok(Token::Semicolon) => {
                match &words[..] {
                    [name, _] if **name == *b"include" => patterns.extend(words.pop()),
                    entry => visit(entry),
                }
                words.clear();
            }
            _ => return patterns,
        }
    }
}
