//! Writes the output folder: all of it or none, and never over a file.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::sources::Text;
use crate::terminal;

#[derive(Clone)]
pub struct File {
    pub text: Text,
    pub mode: u32,
    /// It is to be a symbolic link to this file, which has its text.
    pub link: Option<PathBuf>,
}

/// The files and folders made so far, which are removed again unless kept.
pub struct Output(Vec<PathBuf>);

impl Output {
    pub fn write(folder: &Path, files: &BTreeMap<PathBuf, File>) -> Result<Self> {
        let mut output = Self(Vec::new());
        let entries = output.make_folder(folder).and_then(|()| folder.read_dir());
        let mut entries =
            entries.with_context(|| format!("{}: cannot be used as a folder", folder.display()))?;
        ensure!(
            entries.next().is_none(),
            "{}: is not empty; give --out a new or empty folder",
            folder.display()
        );
        for (path, file) in files {
            let path = folder.join(path);
            output
                .make_file(&path, file)
                .with_context(|| format!("{}: cannot be written", path.display()))?;
        }
        Ok(output)
    }

    pub fn keep(mut self) {
        self.0.clear();
    }

    fn make_file(&mut self, path: &Path, file: &File) -> io::Result<()> {
        path.parent().map_or(Ok(()), |parent| self.make_folder(parent))?;
        if let Some(target) = &file.link {
            return symlink(target, path).map(|()| self.0.push(path.into()));
        }
        let mut opened =
            OpenOptions::new().write(true).create_new(true).mode(file.mode).open(path)?;
        self.0.push(path.into());
        opened.write_all(&file.text)
    }

    fn make_folder(&mut self, folder: &Path) -> io::Result<()> {
        for folder in folder.ancestors().collect::<Vec<_>>().into_iter().rev() {
            if !folder.exists() {
                fs::create_dir(folder)?;
                self.0.push(folder.into());
            }
        }
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        for path in self.0.iter().rev() {
            if let Err(error) = fs::remove_file(path).or_else(|_| fs::remove_dir(path)) {
                terminal::eprint(format_args!(
                    "warning: {}: is left behind: {error}",
                    path.display()
                ));
            }
        }
    }
}
