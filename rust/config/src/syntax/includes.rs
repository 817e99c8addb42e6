//! Follows `include` directives, within the stated limits.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use glob::{MatchOptions, Pattern};

use super::{
    Body, Directive, Document, MAX_BYTES, MAX_DEPTH, MAX_INCLUDES, SourceFile, parser, read_text,
};
use crate::problem::Problem;

pub(super) fn follow(document: &mut Document, words: usize) -> Result<(), Problem> {
    let mut directives = std::mem::take(&mut document.directives);
    let bytes = document.files[0].text.len();
    Follower { document, bytes, words, includes: 0 }.walk(&mut directives, 0)?;
    document.directives = directives;
    Ok(())
}

struct Follower<'a> {
    document: &'a mut Document,
    bytes: usize,
    words: usize,
    includes: usize,
}

impl Follower<'_> {
    fn walk(&mut self, directives: &mut [Directive], depth: usize) -> Result<(), Problem> {
        for directive in directives {
            if let Body::Block(inner) = &mut directive.body {
                self.walk(inner, depth + 1)?;
            } else if directive.name() == b"include" {
                directive.body = self.include(directive, depth + 1)?;
            }
        }
        Ok(())
    }

    fn include(&mut self, include: &Directive, depth: usize) -> Result<Body, Problem> {
        let place = format!("{}: include", self.document.place(include));
        let problem = |message: String| Problem::new(&place, message);
        let [pattern] = include.arguments() else {
            return Err(problem("takes exactly one argument".into()));
        };
        if depth > MAX_DEPTH {
            return Err(problem(format!(
                "includes nest more than {MAX_DEPTH} deep; does a file include itself?"
            )));
        }
        let paths = expand(self.document.folder(include), pattern).map_err(problem)?;
        self.includes += paths.len().max(1);
        if self.includes > MAX_INCLUDES {
            return Err(problem(format!("there are more than {MAX_INCLUDES} includes")));
        }

        let (mut files, mut directives) = (Vec::new(), Vec::new());
        for path in paths {
            let text = read_text(&path, MAX_BYTES).map_err(|error| problem(error.to_string()))?;
            self.bytes += text.len();
            if self.bytes > MAX_BYTES {
                return Err(problem(format!(
                    "the files together are over the limit of {MAX_BYTES} bytes"
                )));
            }
            let (source, file) = (SourceFile { path, text }, self.document.files.len());
            let mut inner = parser::parse(&source, file, depth, &mut self.words)?;
            self.document.files.push(source);
            self.walk(&mut inner, depth)?;
            files.push(file);
            directives.append(&mut inner);
        }
        Ok(Body::Included { files, directives })
    }
}

/// The files that `pattern` names, in order. As in nginx, a glob may match none, and `*` passes
/// over hidden files.
pub fn expand(folder: &Path, pattern: &[u8]) -> Result<Vec<PathBuf>, String> {
    let is_glob = |bytes: &[u8]| bytes.find_byteset(b"*?[").is_some();
    let path = Path::new(OsStr::from_bytes(pattern));
    if !is_glob(pattern) {
        return Ok(vec![folder.join(path)]);
    }
    // The crate's own walk passes over names that are not UTF-8 and over hidden folders that are
    // spelled out, so only its matching is used.
    let mut paths = vec![folder.to_path_buf()];
    for part in path {
        if is_glob(part.as_bytes()) {
            paths = matches(&paths, &part.to_string_lossy())?;
        } else {
            paths.iter_mut().for_each(|path| path.push(part));
        }
    }
    paths.retain(|path| !path.symlink_metadata().is_err_and(|error| is_absent(&error)));
    paths.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

/// The entries of `folders` whose names match `pattern`.
fn matches(folders: &[PathBuf], pattern: &str) -> Result<Vec<PathBuf>, String> {
    // Unlike the crate, glob(3) has `[^a]` and has no `**`.
    let mut pattern: Vec<_> = pattern.replace("[^", "[!").chars().collect();
    pattern.dedup_by(|a, b| (*a, *b) == ('*', '*'));
    let pattern = Pattern::new(&String::from_iter(pattern)).map_err(|error| error.to_string())?;
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };

    let mut found = Vec::new();
    for folder in folders {
        let unreadable = |error| format!("{}: cannot be read: {error}", folder.display());
        let entries = match Path::new(".").join(folder).read_dir() {
            Err(error) if is_absent(&error) => continue,
            entries => entries.map_err(unreadable)?,
        };
        for entry in entries {
            let name = entry.map_err(unreadable)?.file_name();
            if pattern.matches_with(&name.to_string_lossy(), options) {
                found.push(folder.join(name));
            }
            if found.len() > MAX_INCLUDES {
                return Err(format!("the pattern matches more than {MAX_INCLUDES} names"));
            }
        }
    }
    Ok(found)
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
