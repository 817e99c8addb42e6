//! Keeps an included file that was a symbolic link one, as those of Debian's `sites-enabled` are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::output::File;

/// A copy whose original was reached through a link.
pub struct Link {
    pub original: PathBuf,
    /// Where its file belongs in the output, unless the link is a folder on the way to it.
    pub target: Option<PathBuf>,
}

/// Moves each such copy to its target, and leaves a link in its place. Returns a line for the user
/// about each that stays a plain file.
pub fn restore(links: BTreeMap<PathBuf, Link>, files: &mut BTreeMap<PathBuf, File>) -> Vec<String> {
    let mut lines = Vec::new();
    for (path, Link { original, target }) in &links {
        let copy = files[path].clone();
        let is_free = |target: &&PathBuf| {
            !links.contains_key(*target)
                && files.get(*target).is_none_or(|other| other.text == copy.text)
        };
        match target.as_ref().filter(is_free) {
            Some(target) => {
                let link = Some(way(path, target));
                files.insert(path.clone(), File { link, ..copy.clone() });
                files.insert(target.clone(), copy);
            }
            None => lines.push(format!(
                "{} is reached through a symbolic link, but its copy {} is a plain file",
                original.display(),
                path.display()
            )),
        }
    }
    lines
}

/// It is relative, so that the folder can be moved.
fn way(link: &Path, target: &Path) -> PathBuf {
    let folders = link.ancestors().skip(1);
    let (ups, rest) = folders
        .enumerate()
        .find_map(|(ups, folder)| Some((ups, target.strip_prefix(folder).ok()?)))
        .unwrap_or((0, target));
    PathBuf::from("../".repeat(ups)).join(rest)
}
