//! Builds one file's tree of directives from its tokens.

use super::lexer::{Lexer, Token};
use super::{Body, Directive, MAX_DEPTH, MAX_WORDS, SourceFile, Word};
use crate::problem::{Problem, quoted};

/// Blocks whose entries look like directives but are data.
const DATA_BLOCKS: [&[u8]; 5] = [b"map", b"geo", b"types", b"split_clients", b"charset_map"];

/// `file` is the index that `source` has in its document, and `depth` the nesting around it.
/// `words` counts those that the whole document holds.
pub(super) fn parse(
    source: &SourceFile,
    file: usize,
    depth: usize,
    words: &mut usize,
) -> Result<Vec<Directive>, Problem> {
    Parser { lexer: Lexer::new(&source.text), source, file, words }.block(None, depth, false)
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    source: &'a SourceFile,
    file: usize,
    words: &'a mut usize,
}

impl Parser<'_> {
    /// Reads to the end of the file, or of the block that was `opened` on a line.
    /// The entries of a `data` block, of which there may be millions, are not kept.
    fn block(
        &mut self,
        opened: Option<usize>,
        depth: usize,
        data: bool,
    ) -> Result<Vec<Directive>, Problem> {
        let mut directives = Vec::new();
        loop {
            let held = *self.words;
            let unexpected = match (self.next()?, opened) {
                (Token::Word(name), _) => {
                    let directive = self.directive(name, depth)?;
                    if data {
                        *self.words = held;
                    } else {
                        directives.push(directive);
                    }
                    continue;
                }
                (Token::Close, Some(_)) | (Token::End, None) => return Ok(directives),
                (Token::End, Some(line)) => {
                    return Err(self.problem(line, "this block is never closed with \"}\""));
                }
                (Token::Close, None) => '}',
                (Token::Open, _) => '{',
                (Token::Semicolon, _) => ';',
            };
            return Err(self.problem(self.lexer.line, &format!("unexpected \"{unexpected}\"")));
        }
    }

    fn directive(&mut self, name: Word, depth: usize) -> Result<Directive, Problem> {
        let (line, start) = (self.lexer.line, name.span.start);
        let mut words = vec![name];
        let opens = loop {
            match self.next()? {
                Token::Word(word) => words.push(word),
                Token::Semicolon => break false,
                Token::Open => break true,
                Token::Close | Token::End => {
                    let message =
                        format!("the directive {} does not end with \";\"", quoted(&words[0]));
                    return Err(self.problem(line, &message));
                }
            }
        };
        let head_end = self.lexer.position;
        let body = if opens { self.body(&words[0], line, depth)? } else { Body::None };
        Ok(Directive {
            words,
            body,
            file: self.file,
            line,
            span: start..self.lexer.position,
            head_end,
        })
    }

    fn body(&mut self, name: &[u8], line: usize, depth: usize) -> Result<Body, Problem> {
        if name.ends_with(b"_by_lua_block") {
            self.lexer.skip_lua().map_err(|message| self.problem(line, &message))?;
            return Ok(Body::Opaque);
        }
        if depth >= MAX_DEPTH {
            return Err(
                self.problem(line, &format!("blocks and includes nest more than {MAX_DEPTH} deep"))
            );
        }
        let data = DATA_BLOCKS.contains(&name);
        let inner = self.block(Some(line), depth + 1, data)?;
        Ok(if data { Body::Opaque } else { Body::Block(inner) })
    }

    fn next(&mut self) -> Result<Token, Problem> {
        let token = self.lexer.next().map_err(|message| self.problem(self.lexer.line, &message))?;
        if let Token::Word(word) = &token {
            *self.words += 1 + word.iter().filter(|&&byte| byte == b'$').count();
        }
        if *self.words > MAX_WORDS {
            return Err(self.problem(
                self.lexer.line,
                &format!("there are more than {MAX_WORDS} words and variables"),
            ));
        }
        Ok(token)
    }

    fn problem(&self, line: usize, message: &str) -> Problem {
        Problem::new(format_args!("{}:{line}", self.source.path.display()), message)
    }
}
