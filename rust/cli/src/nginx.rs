//! Finding the host memory of a running nginx.
//!
//! Each of its processes holds a descriptor of that memory. The kernel lets only root and the process's
//! own user open it through `/proc`, so there is no socket to guard and no file to leave behind.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use procfs::process::{FDTarget, Process, all_processes};
use ratelimitly_config::syntax::{Dialect, Document, flatten};
use ratelimitly_host::Memory;

use crate::input::{Input, Origin};

const FORBIDDEN: &str = "only root or nginx's own user can reach its counts";

/// What a configuration tells of where its nginx is.
pub enum Nginx {
    PidFile(PathBuf),
    DirectiveFile(PathBuf),
}

impl Nginx {
    /// With a `pid` directive, the limits need not load: someone may be in the middle of editing them.
    pub fn of(input: &Input) -> Result<Self> {
        let document = Document::read(&input.file)?;
        let pid = flatten(&document.directives).find(|it| it.name() == b"pid");
        if let Some(path) = pid.and_then(|pid| pid.arguments().first()) {
            return Ok(Self::PidFile(input.prefix().join(OsStr::from_bytes(path))));
        } else if document.dialect == Dialect::Directives {
            return Ok(Self::DirectiveFile(input.file.clone()));
        }
        Ok(match input.load(true)?.origin {
            Origin::File(directives) => Self::DirectiveFile(directives.files[0].path.clone()),
            _ => Self::PidFile(input.prefix().join("logs/nginx.pid")),
        })
    }

    /// Root goes on as the workers' user, because a worker can write anything into that memory.
    pub fn memory(&self) -> Result<Memory> {
        let (master, memory) = match self {
            Self::PidFile(path) => by_pid_file(path)?,
            Self::DirectiveFile(file) => by_directive_file(file)?,
        };
        let user = family(master)?.first().and_then(|newest| newest.status().ok());
        if let Some(user) = user.filter(|user| Uid::effective().is_root() && user.euid != 0) {
            setgroups(&[])
                .and(setgid(Gid::from(user.egid)))
                .and(setuid(Uid::from(user.euid)))
                .context("cannot become nginx's user")?;
        }
        Ok(memory)
    }
}

/// For `work` that takes that memory's lock. Stopped with it, as by Ctrl-Z, this would hold up every worker.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> Result<T> {
    let signals = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let result = work();
    signals.thread_set_mask()?;
    Ok(result)
}

fn by_pid_file(path: &Path) -> Result<(i32, Memory)> {
    let pid = fs::read(path).with_context(|| {
        format!(
            "the counts are in a running nginx, but {} cannot be read; is --prefix right",
            path.display()
        )
    })?;
    let pid = pid.trim_ascii().to_str().ok().and_then(|pid| pid.parse().ok());
    let pid = pid.with_context(|| format!("{} holds no process ID", path.display()))?;
    match memory_of(pid)? {
        Some(memory) => Ok((pid, memory)),
        None => bail!(
            "process {pid} of {} is not a running nginx that has loaded this package in init_by_lua, \
             or in APISIX through lua_module_hook",
            path.display()
        ),
    }
}

/// Where `nginx.conf` names no pid file, its place depends on how nginx was built.
fn by_directive_file(file: &Path) -> Result<(i32, Memory)> {
    let is_master =
        |it: &Process| it.cmdline().is_ok_and(|words| words.join(" ").starts_with("nginx: master"));
    let (mut found, mut failure) = (Vec::new(), None);
    for master in all_processes()?.flatten().filter(is_master) {
        match memory_of(master.pid) {
            Ok(memory) => {
                found.extend(memory.filter(|it| it.has_source(file)).map(|it| (master.pid, it)))
            }
            Err(error) => failure = Some(error),
        }
    }
    let none = format!(
        "the counts are in a running nginx, and none was found that has loaded {}",
        file.display()
    );
    match (found.pop(), found.is_empty(), failure) {
        (Some(only), true, _) => Ok(only),
        (Some(_), false, _) => bail!(
            "several nginx have loaded {}; give the nginx.conf of one, with a pid directive",
            file.display()
        ),
        (None, _, Some(failure)) => Err(failure.context(none)),
        (None, _, None) => bail!(none),
    }
}

/// After a reload that changed its size, an old worker still has the old memory. So the newest process tells.
fn memory_of(master: i32) -> Result<Option<Memory>> {
    let family = family(master)?;
    let Some((pid, descriptors)) =
        family.iter().find_map(|process| Some((process.pid, descriptors(process)?)))
    else {
        return if family.is_empty() { Ok(None) } else { bail!(FORBIDDEN) };
    };
    let open = |descriptor| {
        Memory::open(
            File::options().read(true).write(true).open(format!("/proc/{pid}/fd/{descriptor}"))?,
        )
    };
    let memories = descriptors.into_iter().map(open).collect::<io::Result<Vec<_>>>();
    Ok(memories
        .context("nginx's host memory cannot be opened")?
        .into_iter()
        .max_by_key(Memory::rank))
}

/// Those of host memory. `None` if this user may not look.
fn descriptors(process: &Process) -> Option<Vec<i32>> {
    // Root without the right to trace may list them, but not see what they are.
    process.exe().ok()?;
    let is_ours = |name: &str| name.trim_end_matches(" (deleted)") == Memory::NAME;
    let all = process.fd().ok()?.flatten();
    Some(
        all.filter(|it| matches!(&it.target, FDTarget::MemFD(name) if is_ours(name)))
            .map(|it| it.fd)
            .collect(),
    )
}

/// The master and its children, the newest first.
fn family(master: i32) -> Result<Vec<Process>> {
    let with_stats = all_processes()?.flatten().filter_map(|it| Some((it.stat().ok()?, it)));
    let mut family: Vec<_> = with_stats
        .filter(|(stat, _)| [stat.pid, stat.ppid].contains(&master) && stat.state != 'Z')
        .collect();
    family.sort_unstable_by_key(|(stat, _)| (stat.pid == master, Reverse(stat.starttime)));
    Ok(family.into_iter().map(|(_, process)| process).collect())
}
