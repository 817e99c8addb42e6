//! The mapping: a header, then the atomic words, then the bytes that the lock guards.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{slice, thread};

use crate::mutex::RobustMutex;
use crate::seat::{SEATS, SeatState};
use crate::transaction::{Journal, Transaction};

/// The `version` of a region that some process is laying out.
const BEGUN: u64 = u64::MAX;
/// A process that has not finished by then has died.
const LAYOUT_PATIENCE_MS: u32 = 2000;

pub struct Region {
    header: NonNull<Header>,
    size: usize,
    words: usize,
    /// Present if it is our own mapping, to be unmapped. Other programs reach it through this descriptor.
    file: Option<File>,
}

/// All zeros is a valid one, but for its mutexes.
#[repr(C, align(64))]
pub(crate) struct Header {
    version: AtomicU64,
    pub lock: RobustMutex,
    pub journal: Journal,
    pub seats: [SeatState; SEATS],
}

// SAFETY: all of the memory is atomic, or is reached only under a mutex.
unsafe impl Send for Region {}
// SAFETY: likewise.
unsafe impl Sync for Region {}

impl Region {
    pub const NAME: &str = "ratelimitly";
    /// The bytes of a region that are neither words nor guarded bytes.
    pub const OVERHEAD: usize = size_of::<Header>();

    /// Maps `size` bytes of zeros, so many of whose `words` are atomic. Processes that are forked
    /// later share it, and it ends with the last of them. Its pages become resident as they are used.
    pub fn new(size: usize, words: usize, version: u32) -> io::Result<Self> {
        let (name, flags) =
            (CString::new(Self::NAME)?, libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
        // SAFETY: the name ends in a NUL. The oldest glibc that we run on has no function for this call.
        let file = match unsafe { libc::syscall(libc::SYS_memfd_create, name.as_ptr(), flags) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            descriptor => unsafe { File::from_raw_fd(descriptor as _) },
        };
        file.set_len(size as u64)?;
        // SAFETY: it touches no memory.
        unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) };
        Self::open(file, size, words, version)
    }

    /// Maps the file of a region that [`Self::new`] has made, in any process.
    pub fn open(file: File, size: usize, words: usize, version: u32) -> io::Result<Self> {
        // SAFETY: it touches no memory.
        let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
        if seals == -1 || seals & libc::F_SEAL_SHRINK == 0 || file.metadata()?.len() < size as u64 {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "it could shrink while it is mapped",
            ));
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping touches no memory that is in use.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), size, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        match NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED) {
            Some(header) => Self { header, size, words, file: Some(file) }.lay_out(version),
            None => Err(io::Error::last_os_error()),
        }
    }

    /// Like [`Self::new`], in the `size` bytes that come before `end`. They must be the unused end of
    /// an anonymous shared mapping that outlives the region, and the first process to come lays them out.
    pub fn adopt(end: usize, size: usize, words: usize, version: u32) -> io::Result<Self> {
        let start = end.saturating_sub(size);
        let holds_it = |line: &str| {
            let (first, rest) = line.split_once('-')?;
            let (last, rest) = rest.split_once(' ')?;
            let range =
                usize::from_str_radix(first, 16).ok()?..=usize::from_str_radix(last, 16).ok()?;
            Some(range.contains(&start) && range.contains(&end) && rest.starts_with("rw-s"))
        };
        // No Rust object can lie in a shared mapping, so a wrong address corrupts none.
        let maps = fs::read("/proc/self/maps")?;
        let is_shared =
            String::from_utf8_lossy(&maps).lines().any(|line| holds_it(line) == Some(true));
        let header = NonNull::new(ptr::with_exposed_provenance_mut::<Header>(start));
        match header.filter(|header| is_shared && header.is_aligned()) {
            Some(header) => Self { header, size, words, file: None }.lay_out(version),
            None => Err(io::Error::new(ErrorKind::InvalidInput, "it is not shared memory")),
        }
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: `lay_out` saw that they lie within the mapping, and they are only used as atomics.
        unsafe { slice::from_raw_parts(self.header.add(1).cast().as_ptr(), self.words) }
    }

    /// How many bytes the lock guards.
    pub fn guarded_size(&self) -> usize {
        self.size - Self::OVERHEAD - self.words * size_of::<u64>()
    }

    /// Waits for the lock. A thread that holds it must not ask again.
    pub fn lock(&self) -> Transaction<'_> {
        let header = self.header();
        header.lock.lock();
        // SAFETY: these bytes follow the words within the mapping, and the lock makes them ours alone
        // until the transaction gives it back.
        unsafe {
            let start = self.header.add(1).cast::<u64>().add(self.words).cast().as_ptr();
            Transaction::begin(header, slice::from_raw_parts_mut(start, self.guarded_size()))
        }
    }

    pub(crate) fn header(&self) -> &Header {
        // SAFETY: it lies within the mapping, and all of it may change behind a shared reference.
        unsafe { self.header.as_ref() }
    }

    fn lay_out(self, version: u32) -> io::Result<Self> {
        if self.words > self.size.saturating_sub(Self::OVERHEAD + 1) / size_of::<u64>()
            || self.size <= Self::OVERHEAD
        {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is too small"));
        }
        // The number of words is part of it, so no two processes can disagree about what is atomic.
        let (header, wanted) =
            (self.header(), (self.words as u64) << 24 ^ u64::from(version) << 1 | 1);
        for _ in 0..LAYOUT_PATIENCE_MS {
            match header.version.compare_exchange(0, BEGUN, Ordering::Acquire, Ordering::Acquire) {
                Ok(_) => break,
                Err(BEGUN) => thread::sleep(Duration::from_millis(1)),
                Err(found) if found == wanted => return Ok(self),
                Err(_) => return Err(io::Error::other("another version has laid it out")),
            }
        }
        for mutex in header.seats.iter().map(|seat| &seat.held).chain([&header.lock]) {
            // SAFETY: no process uses a region before its version is stored.
            unsafe { mutex.init() };
        }
        header.version.store(wanted, Ordering::Release);
        Ok(self)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.file.is_some() {
            // SAFETY: it is our mapping, and every transaction and seat keeps the region alive.
            unsafe { libc::munmap(self.header.as_ptr().cast(), self.size) };
        }
    }
}
