//! Splits text into the tokens that nginx would see.

use zeroize::Zeroizing;

use super::{MAX_WORD, Word, lua};

pub(super) enum Token {
    Word(Word),
    Semicolon,
    Open,
    Close,
    End,
}

pub(super) struct Lexer<'a> {
    text: &'a [u8],
    pub position: usize,
    /// The line on which the latest token starts.
    pub line: usize,
    counted_to: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, position: 0, line: 1, counted_to: 0 }
    }

    pub fn next(&mut self) -> Result<Token, String> {
        self.skip_blanks();
        self.line +=
            self.text[self.counted_to..self.position].iter().filter(|&&b| b == b'\n').count();
        self.counted_to = self.position;

        let token = match self.peek() {
            None => return Ok(Token::End),
            Some(b';') => Token::Semicolon,
            Some(b'{') => Token::Open,
            Some(b'}') => Token::Close,
            Some(quote @ (b'"' | b'\'')) => return self.quoted_word(quote).map(Token::Word),
            Some(_) => return self.bare_word().map(Token::Word),
        };
        self.position += 1;
        Ok(token)
    }

    /// Moves past the `}` that ends the Lua code whose `{` was the latest token.
    pub fn skip_lua(&mut self) -> Result<(), String> {
        let length = lua::block_length(&self.text[self.position..]);
        self.position += length.ok_or("this block of Lua code is never closed")?;
        Ok(())
    }

    fn peek(&self) -> Option<u8> {
        self.text.get(self.position).copied()
    }

    /// A `#` starts a comment only where a token could start.
    fn skip_blanks(&mut self) {
        let mut in_comment = false;
        while let Some(byte) = self.peek() {
            in_comment = byte == b'#' || (in_comment && byte != b'\n');
            if !in_comment && !is_blank(byte) {
                break;
            }
            self.position += 1;
        }
    }

    /// Quotes, `#` and `}` are plain bytes inside a word, and so is the `{` of `${`.
    fn bare_word(&mut self) -> Result<Word, String> {
        let start = self.position;
        let mut after_dollar = false;
        while let Some(byte) = self.peek() {
            if is_blank(byte) || byte == b';' || (byte == b'{' && !after_dollar) {
                break;
            }
            after_dollar = byte == b'$' || byte == b'{';
            self.step(byte);
        }
        self.word(start, false)
    }

    fn quoted_word(&mut self, quote: u8) -> Result<Word, String> {
        let start = self.position;
        self.position += 1;
        loop {
            let byte = self.peek().ok_or("this quote is never closed")?;
            self.step(byte);
            if byte == quote {
                break;
            }
        }
        match self.peek() {
            Some(byte) if !is_blank(byte) && !b";{)".contains(&byte) => {
                Err(format!("unexpected \"{}\" after a closing quote", byte.escape_ascii()))
            }
            _ => self.word(start, true),
        }
    }

    /// A backslash takes the next byte with it.
    fn step(&mut self, byte: u8) {
        self.position = self.text.len().min(self.position + if byte == b'\\' { 2 } else { 1 });
    }

    fn word(&self, start: usize, quoted: bool) -> Result<Word, String> {
        let quote = usize::from(quoted);
        let mut raw = &self.text[start + quote..self.position - quote];
        if raw.len() > MAX_WORD {
            return Err(format!(
                "this word is over the limit of {MAX_WORD} bytes; is a quote missing?"
            ));
        }
        let mut bytes = Zeroizing::new(Vec::with_capacity(raw.len()));
        loop {
            let (byte, rest) = match raw {
                [b'\\', byte @ (b'"' | b'\'' | b'\\'), rest @ ..] => (*byte, rest),
                [b'\\', b't', rest @ ..] => (b'\t', rest),
                [b'\\', b'r', rest @ ..] => (b'\r', rest),
                [b'\\', b'n', rest @ ..] => (b'\n', rest),
                [byte, rest @ ..] => (*byte, rest),
                [] => return Ok(Word { bytes, quoted, span: start..self.position }),
            };
            bytes.push(byte);
            raw = rest;
        }
    }
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}
