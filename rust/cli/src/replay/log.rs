//! One log, a request at a time.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Cursor, IsTerminal, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bstr::ByteSlice;
use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;
use regex::bytes::Regex;
use smallvec::SmallVec;

use super::format::{Fields, Format};
use super::time::{self, Time, Times};
use super::values::{Source, Wanted};
use crate::Usage;

/// The format is guessed from so many bytes.
const HEAD: u64 = 64 << 10;
/// The rest of a longer line is passed over.
const LONGEST_LINE: u64 = 1 << 20;
pub const SAMPLES: usize = 5;
const UNREADABLE: [(&[u8], &str); 5] = [
    (b"\xff\xfe", "is in UTF-16; convert it with iconv"),
    (b"\xfe\xff", "is in UTF-16; convert it with iconv"),
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd; pipe it through zstdcat"),
    (b"\xfd7zXZ", "is compressed with xz; pipe it through xzcat"),
    (b"BZh", "is compressed with bzip2; pipe it through bzcat"),
];

pub struct Request {
    /// When it began.
    pub time: Time,
    pub lasts_ms: u32,
    /// 0 if the log does not tell.
    pub status: u16,
    /// By `--match`. The others only keep their place in a second.
    pub is_picked: bool,
    /// Which of the logs has it.
    pub log: u32,
    /// For each wanted slot, four bytes of length and the value.
    pub values: SmallVec<[u8; 48]>,
}

pub struct Log {
    pub name: String,
    pub format: Format,
    pub parsed: u64,
    pub unmatched: u64,
    pub skipped: u64,
    /// The first lines that were skipped.
    pub samples: Vec<Skipped>,
    reader: Box<dyn BufRead + Send>,
    /// Or what the log lacks, which matters only once a line has parsed.
    sources: Result<Sources, String>,
    number: u64,
    times: Times,
    line: Vec<u8>,
    fields: Fields,
    value: Vec<u8>,
}

pub struct Skipped {
    pub number: u64,
    pub why: String,
    pub line: Vec<u8>,
}

struct Sources {
    time: Source,
    /// The field.
    address: Option<usize>,
    duration: Option<Source>,
    status: Option<Source>,
    path: Option<(Source, Regex)>,
    values: Vec<Source>,
}

/// Refuses a log that would be counted twice, or that the page would be written over.
pub fn check_paths(logs: &[PathBuf], page: Option<&Path>) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let mut seen = HashSet::new();
    for path in logs {
        let is_input = path == Path::new("-");
        ensure!(!is_input || !io::stdin().is_terminal(), Usage("give a LOG, or pipe one in"));
        let file = if is_input { Some((0, 0)) } else { identity(path) };
        ensure!(file.is_none_or(|file| seen.insert(file)), "{} is given twice", path.display());
    }
    let is_a_log = page.and_then(identity).is_some_and(|file| seen.contains(&file));
    ensure!(!is_a_log, Usage("--html names one of the logs"));
    Ok(())
}

impl Log {
    pub fn open(
        path: &Path,
        format: Option<&Format>,
        wanted: &Wanted,
        progress: &ProgressBar,
    ) -> Result<Self> {
        let name = if path == Path::new("-") {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        let (head, rest) = open(path, progress).with_context(|| name.clone())?;
        let lines =
            || head.lines_with_terminator().map(<[u8]>::trim_ascii).filter(|it| !it.is_empty());
        let format = format.cloned().unwrap_or_else(|| Format::guess(lines()));
        Ok(Self {
            sources: Sources::find(&format, wanted),
            reader: Box::new(BufReader::with_capacity(
                HEAD as usize,
                Cursor::new(head).chain(rest),
            )),
            name,
            format,
            parsed: 0,
            unmatched: 0,
            skipped: 0,
            samples: Vec::new(),
            number: 0,
            times: Times::default(),
            line: Vec::new(),
            fields: Fields::new(),
            value: Vec::new(),
        })
    }

    /// It gets the index that is given as its `log`.
    pub fn next_request(&mut self, log: u32) -> Result<Option<Request>> {
        while self
            .read_line()
            .with_context(|| format!("{}, after line {}", self.name, self.number))?
        {
            if self.line.trim_ascii().is_empty() {
                continue;
            }
            let split = self.format.split(&mut self.line, &mut self.fields);
            if let (Ok(()), Err(lack)) = (&split, &self.sources) {
                bail!("{}, read as {}, {lack}", self.name, self.format.title);
            }
            match split.and_then(|()| self.request(log)) {
                Ok(request) => return Ok(Some(request)),
                Err(why) => self.skip(why),
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        let length = (&mut self.reader).take(LONGEST_LINE).read_until(b'\n', &mut self.line)?;
        if self.line.pop_if(|last| *last == b'\n').is_none() {
            self.reader.skip_until(b'\n')?;
        }
        self.line.pop_if(|last| *last == b'\r');
        self.number += 1;
        Ok(length > 0)
    }

    fn request(&mut self, log: u32) -> Result<Request, String> {
        let Self { line, fields, value, .. } = self;
        let sources = self.sources.as_ref().map_err(String::clone)?;
        let read = |source: &Source, value: &mut Vec<u8>| {
            value.clear();
            source.append(line, fields, value);
        };
        read(&sources.time, value);
        let end = self.times.parse(value).ok_or("its time is not one that nginx writes")?;
        // It is mostly the first field, and so would take in what a collector puts before each line.
        let address = sources.address.map(|field| &line[fields[field].clone()]);
        if address.is_some_and(|address| address.is_empty() || address.contains(&b' ')) {
            return Err("its $remote_addr is not an address".into());
        }
        self.parsed += 1;
        let is_picked = sources.path.as_ref().is_none_or(|(path, pattern)| {
            read(path, value);
            pattern.is_match(value)
        });
        self.unmatched += u64::from(!is_picked);
        let lasts_ms = sources.duration.as_ref().and_then(|duration| {
            read(duration, value);
            u32::try_from(time::milliseconds(value)?).ok()
        });
        let status = sources.status.as_ref().and_then(|status| {
            read(status, value);
            value.to_str().ok()?.parse().ok()
        });
        let mut values = SmallVec::new();
        for source in &sources.values {
            read(source, value);
            values.extend_from_slice(&(value.len() as u32).to_le_bytes());
            values.extend_from_slice(value);
        }
        let (lasts_ms, status) = (lasts_ms.unwrap_or(0), status.unwrap_or(0));
        let unix_ms = match end.is_whole {
            true => (end.unix_ms + 500 - u64::from(lasts_ms)) / 1000 * 1000,
            false => end.unix_ms - u64::from(lasts_ms),
        };
        Ok(Request { time: Time { unix_ms, ..end }, lasts_ms, status, is_picked, log, values })
    }

    fn skip(&mut self, why: String) {
        self.skipped += 1;
        if self.samples.len() < SAMPLES {
            self.samples.push(Skipped { number: self.number, why, line: self.line.clone() });
        }
    }
}

impl Request {
    pub fn end_ms(&self) -> u64 {
        self.time.unix_ms + u64::from(self.lasts_ms)
    }

    /// That of the wanted slot with this index.
    pub fn value(&self, index: usize) -> &[u8] {
        let mut rest = &self.values[..];
        let mut values = std::iter::from_fn(|| {
            let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
            rest.split_off(..length as usize)
        });
        values.nth(index).unwrap_or_default()
    }
}

impl Sources {
    fn find(format: &Format, wanted: &Wanted) -> Result<Self, String> {
        let source = |name| wanted.source(name, &format.names);
        let advice = |name| {
            format!("has no ${name}; give --format if the log has it, or else --var {name}=VALUE")
        };
        let path = wanted.paths.map(|pattern| source("uri").map(|path| (path, pattern.clone())));
        Ok(Self {
            time: (time::NAMES.into_iter().find_map(|name| source(name).ok()))
                .ok_or("has none of $msec, $time_iso8601 and $time_local; name its time with --var 'msec=$FIELD'")?,
            address: format.names.iter().position(|name| name == "remote_addr"),
            duration: source("request_time").ok(),
            status: source("status").ok(),
            path: path.transpose().map_err(advice)?,
            values: wanted.sources(&format.names).map_err(advice)?,
        })
    }
}

/// The first of a log's text, without a byte-order mark, and the rest.
fn open(path: &Path, progress: &ProgressBar) -> Result<(Vec<u8>, Box<dyn Read + Send>)> {
    let mut rest: Box<dyn Read + Send> = match path == Path::new("-") {
        true => Box::new(progress.wrap_read(io::stdin())),
        false => Box::new(progress.wrap_read(File::open(path)?)),
    };
    let mut head = Vec::new();
    (&mut rest).take(HEAD).read_to_end(&mut head)?;
    if head.starts_with(b"\x1f\x8b") {
        rest = Box::new(MultiGzDecoder::new(Cursor::new(std::mem::take(&mut head)).chain(rest)));
        (&mut rest).take(HEAD).read_to_end(&mut head)?;
    }
    if let Some((_, why)) = UNREADABLE.iter().find(|(start, _)| head.starts_with(start)) {
        return Err(anyhow!("it {why}"));
    }
    ensure!(
        head.contains(&b'\n') || !head.trim_ascii().contains(&b'\r'),
        "its lines end in CR alone; pipe it through tr '\\r' '\\n'"
    );
    Ok((head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head).into(), rest))
}
