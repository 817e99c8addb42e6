//! Where each copy goes in the output folder, and what its `include` must then say.
//!
//! A file keeps its path below the folder of `nginx.conf`; one from elsewhere goes below
//! `external/`. If that path is taken by other text, as when one file needs different scopes in
//! different places, it goes below `copy-2/`, `copy-3/` and so on.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Component, Path, PathBuf};

use anyhow::{Result, ensure};
use ratelimitly_config::syntax::expand;

use super::sources::{Include, Sources, Text};
use super::{KEY, MAIN, SETTINGS, SNIPPET, secrets};

pub struct Layout<'a> {
    /// By their path in the output folder.
    pub files: BTreeMap<PathBuf, File>,
    sources: &'a Sources,
    /// The folders of the old and the new `nginx.conf`.
    folder: PathBuf,
    out: &'a Path,
    /// Every include, with the file that it is in and its pattern in the output.
    includes: Vec<(usize, &'a Include, PathBuf)>,
}

pub struct File {
    pub text: Text,
    pub mode: u32,
}

impl<'a> Layout<'a> {
    pub fn new(sources: &'a Sources, out: &'a Path) -> Result<Self> {
        let mut folder = path::absolute(&sources.0[0].path)?;
        folder.pop();
        let mut layout =
            Self { files: BTreeMap::new(), sources, folder, out, includes: Vec::new() };
        let main = layout.copy(0)?;
        layout.files.insert(MAIN.into(), main);
        Ok(layout)
    }

    pub fn add(&mut self, name: &str, text: Text, mode: u32) {
        self.files.insert(name.into(), File { text, mode });
    }

    /// Once the files are written, checks that no pattern, old or new, has come to match more.
    pub fn verify_includes(&self) -> Result<()> {
        for (file, include, pattern) in &self.includes {
            let place = || self.sources.0[*file].place(include.span.start);
            let same = |folder, pattern| {
                expand(folder, pattern).is_ok_and(|paths| paths.len() == include.files.len())
            };
            ensure!(
                same(&self.folder, &include.pattern),
                "{}: include: would take in the output, and so change the input; choose another --out",
                place()
            );
            ensure!(
                same(self.out, pattern.as_os_str().as_bytes()),
                "{}: include: would match other files in the new folder; make the pattern narrower",
                place()
            );
        }
        Ok(())
    }

    /// The new form of a file. Those that it includes are placed on the way.
    fn copy(&mut self, file: usize) -> Result<File> {
        let source = &self.sources.0[file];
        let mut edits = Vec::new();
        for include in &source.includes {
            let old = Path::new(OsStr::from_bytes(&include.pattern));
            let new = self.place(include, old)?;
            if !new.components().eq(old.components().filter(|part| *part != Component::CurDir)) {
                edits.push((include.span.clone(), word(new.as_os_str().as_bytes())));
            }
            self.includes.push((file, include, new));
        }
        // Its owner may have closed it to others for the sake of some other secret.
        Ok(File {
            text: secrets::hide(&source.edited(&edits)),
            mode: mode_of_a_copy(&source.path)?,
        })
    }

    /// Places the files of an include, and returns the pattern that now finds them.
    fn place(&mut self, include: &Include, pattern: &Path) -> Result<PathBuf> {
        let (mut copies, mut changed) = (Vec::new(), false);
        for &file in &include.files {
            let (source, copy) = (&self.sources.0[file], self.copy(file)?);
            changed |= copy.text != source.text;
            copies.push((self.relocate(&path::absolute(&source.path)?), copy));
        }
        if pattern.is_absolute() && !changed {
            return Ok(pattern.into());
        }
        let (mut root, mut number) = (PathBuf::new(), 1);
        while !copies.iter().all(|(path, copy)| self.fits(&root.join(path), copy)) {
            number += 1;
            root = format!("copy-{number}").into();
        }
        self.files.extend(copies.into_iter().map(|(path, copy)| (root.join(path), copy)));
        Ok(root.join(self.relocate(&self.folder.join(pattern))))
    }

    fn fits(&self, path: &Path, copy: &File) -> bool {
        let reserved = [MAIN, SETTINGS, SNIPPET, KEY].iter().any(|name| path.starts_with(name));
        !reserved && self.files.get(path).is_none_or(|other| other.text == copy.text)
    }

    /// The place in the output of an absolute path. It never leads out of the folder.
    fn relocate(&self, path: &Path) -> PathBuf {
        let path = below_root(path);
        match path.strip_prefix(below_root(&self.folder)) {
            Ok(inside) => inside.into(),
            Err(_) => Path::new("external").join(path),
        }
    }
}

/// An absolute path without its leading `/` and with each `..` worked out.
fn below_root(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
    }
    plain
}

/// Spells bytes as one word of nginx's syntax.
pub fn word(bytes: &[u8]) -> Vec<u8> {
    if bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-*".contains(byte)) {
        return bytes.into();
    }
    let mut word = vec![b'"'];
    for &byte in bytes {
        word.extend(b"\"\\".contains(&byte).then_some(b'\\'));
        word.push(byte);
    }
    word.push(b'"');
    word
}

/// A mode that lets nobody read a copy who could not read the file, through it or its folders.
pub fn mode_of_a_copy(path: &Path) -> Result<u32> {
    let mode = |path: &Path| path.metadata().map(|metadata| metadata.permissions().mode());
    let mut allowed = mode(path)? & 0o666;
    for folder in path.canonicalize()?.ancestors().skip(1) {
        if mode(folder)? & 0o011 != 0o011 {
            allowed = 0;
        }
    }
    Ok(allowed | 0o600)
}
