//! Follows `include` directives, within the stated limits.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{
    Body, Directive, Document, MAX_BYTES, MAX_DEPTH, MAX_INCLUDES, SourceFile, parser, read_text,
};
use crate::problem::Problem;

pub(super) fn follow(document: &mut Document) -> Result<(), Problem> {
    let mut directives = std::mem::take(&mut document.directives);
    let bytes = document.files[0].text.len();
    Follower { document, bytes, includes: 0 }.walk(&mut directives, 0)?;
    document.directives = directives;
    Ok(())
}

struct Follower<'a> {
    document: &'a mut Document,
    bytes: usize,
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
            let mut inner = parser::parse(&source, file, depth)?;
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
    let pattern = Path::new(OsStr::from_bytes(pattern));
    if !pattern.as_os_str().as_bytes().iter().any(|byte| b"*?[".contains(byte)) {
        return Ok(vec![folder.join(pattern)]);
    }
    // glob(3) has no `**`, which the crate would follow through a whole tree.
    let mut pattern = pattern.to_string_lossy().into_owned();
    while pattern.contains("**") {
        pattern = pattern.replace("**", "*");
    }
    let pattern = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths =
        glob::glob_with(&pattern.to_string_lossy(), options).map_err(|error| error.to_string())?;
    paths.take(MAX_INCLUDES + 1).collect::<Result<_, _>>().map_err(|error| error.to_string())
}
