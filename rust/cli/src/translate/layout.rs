//! Where each copy goes in the output folder, and what its `include` must then say.
//!
//! A file keeps its path below the folder of `nginx.conf`; one from elsewhere goes below
//! `external/`. If that path is taken by other text, as when one file needs different scopes in
//! different places, it goes below `copy-2/`, `copy-3/` and so on.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Component, Path, PathBuf};

use anyhow::{Result, ensure};
use ratelimitly_config::syntax::expand;

use super::links::{self, Link};
use super::output::File;
use super::sources::{Include, Sources, Text};
use super::{KEY, MAIN, SETTINGS, SNIPPET, secrets};

pub struct Layout<'a> {
    /// By their path in the output folder.
    pub files: BTreeMap<PathBuf, File>,
    /// Lines for the user.
    pub summary: Vec<String>,
    sources: &'a Sources,
    /// The folders of the old and the new `nginx.conf`.
    folder: PathBuf,
    out: &'a Path,
    /// Every include, with the file that it is in and its pattern in the output.
    includes: Vec<(usize, &'a Include, PathBuf)>,
    /// The folder that has the copies of an include, by their paths and texts.
    roots: HashMap<Vec<(PathBuf, Vec<u8>)>, PathBuf>,
    /// The last number of a folder that a pattern's copies have been tried in.
    numbers: HashMap<PathBuf, usize>,
    /// By their path in the output folder.
    links: BTreeMap<PathBuf, Link>,
}

impl<'a> Layout<'a> {
    pub fn new(sources: &'a Sources, out: &'a Path) -> Result<Self> {
        let mut folder = path::absolute(&sources.files[0].path)?;
        folder.pop();
        let mut layout = Self {
            files: BTreeMap::new(),
            summary: Vec::new(),
            sources,
            folder,
            out,
            includes: Vec::new(),
            roots: HashMap::new(),
            numbers: HashMap::new(),
            links: BTreeMap::new(),
        };
        let main = layout.copy(0)?;
        layout.files.insert(MAIN.into(), main);
        layout.summary = links::restore(mem::take(&mut layout.links), &mut layout.files);
        Ok(layout)
    }

    pub fn add(&mut self, name: &str, text: Text, mode: u32) {
        self.files.insert(name.into(), File { text, mode, link: None });
    }

    /// Once the files are written, checks that no pattern, old or new, has come to match more.
    pub fn verify_includes(&self) -> Result<()> {
        for (file, include, pattern) in &self.includes {
            let place = || self.sources.files[*file].place(include.span.start);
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
        let source = &self.sources.files[file];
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
            text: secrets::hide(&self.sources.edited(file, &edits)),
            link: None,
            mode: mode_of_a_copy(&source.path)?,
        })
    }

    /// Places the files of an include, and returns the pattern that now finds them.
    fn place(&mut self, include: &Include, pattern: &Path) -> Result<PathBuf> {
        let (mut copies, mut changed) = (Vec::new(), false);
        for &file in &include.files {
            let (source, copy) = (&self.sources.files[file], self.copy(file)?);
            changed |= copy.text != source.text;
            copies.push((self.relocate(&path::absolute(&source.path)?), copy));
        }
        if pattern.is_absolute() && !changed {
            return Ok(pattern.into());
        }
        let pattern = self.relocate(&self.folder.join(pattern));
        let contents =
            copies.iter().map(|(path, copy)| (path.clone(), copy.text.to_vec())).collect();
        if let Some(root) = self.roots.get(&contents) {
            return Ok(root.join(pattern));
        }
        let root = self.free_root(&pattern, &copies);
        for ((path, copy), &file) in copies.into_iter().zip(&include.files) {
            let link = self.link(&self.sources.files[file].path, &root)?;
            self.links.extend(link.map(|link| (root.join(&path), link)));
            self.files.insert(root.join(path), copy);
        }
        self.roots.insert(contents, root.clone());
        Ok(root.join(pattern))
    }

    /// The next folder in which none of the `copies` meets other text.
    fn free_root(&mut self, pattern: &Path, copies: &[(PathBuf, File)]) -> PathBuf {
        let number = self.numbers.entry(pattern.into()).or_insert(1);
        loop {
            let root =
                PathBuf::from(if *number > 1 { format!("copy-{number}") } else { String::new() });
            let fits = |(path, copy): &(PathBuf, File)| {
                let path = root.join(path);
                !is_reserved(&path)
                    && self.files.get(&path).is_none_or(|other| other.text == copy.text)
            };
            if copies.iter().all(fits) {
                return root;
            }
            *number += 1;
        }
    }

    /// `None` if no link lies on the way to `original` from the folder of `nginx.conf`.
    fn link(&self, original: &Path, root: &Path) -> Result<Option<Link>> {
        let path = path::absolute(original)?;
        let mut way = path.ancestors().take_while(|part| !self.folder.starts_with(part));
        if !way.any(Path::is_symlink) {
            return Ok(None);
        }
        let real = path.canonicalize()?;
        let target = root.join(match real.strip_prefix(self.folder.canonicalize()?) {
            Ok(inside) => inside.into(),
            Err(_) => self.relocate(&real),
        });
        let target = (path.is_symlink() && !is_reserved(&target)).then_some(target);
        Ok(Some(Link { original: original.into(), target }))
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

fn is_reserved(path: &Path) -> bool {
    [MAIN, SETTINGS, SNIPPET, KEY].iter().any(|name| path.starts_with(name))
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
